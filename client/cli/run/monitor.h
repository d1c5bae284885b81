// The threads that follow one grant while its command runs: they watch it, serve its limit, and
// leave the start gate.
#pragma once

#include <atomic>

#include "client/cli/arguments.h"
#include "client/cli/console.h"
#include "client/cli/run/eviction.h"
#include "client/cli/run/limit_server.h"

namespace gpuadmit::cli {

class Monitor {
 public:
  // `limit` is null where the grant is not enforced.
  Monitor(const Arguments& arguments, Console& console, ProcessTree& tree, v1::Grant grant,
          std::unique_ptr<LimitServer> limit);
  Monitor(const Monitor&) = delete;
  Monitor& operator=(const Monitor&) = delete;
  ~Monitor() { finish(); }

  // Call it once the command runs.
  void start(const std::string& ready_url);
  // Tells the threads to end, and does not wait for them.
  void finish();

  [[nodiscard]] const LimitServer* limit() const { return limit_.get(); }
  [[nodiscard]] Eviction& eviction() { return eviction_; }

 private:
  void watch();
  void report_limit();
  void await_readiness(const std::string& ready_url);

  const Arguments& arguments_;
  Console& console_;
  ProcessTree& tree_;
  const v1::Grant grant_;
  std::unique_ptr<LimitServer> limit_;
  Eviction eviction_{tree_};
  std::mutex reporting_;
  std::stop_source finished_;
  std::atomic<bool> holds_gate_ = true;
  std::vector<std::jthread> threads_;
};

}  // namespace gpuadmit::cli
