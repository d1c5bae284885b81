// The threads that follow one grant while its command runs: they watch it, serve its limit and
// report what that counts, and leave the start gate.
#pragma once

#include <atomic>
#include <thread>

#include "client/cli/console.h"
#include "client/cli/run/limit_server.h"

namespace gpuadmit::cli {

// Of a grant's last state, or of the error that has ended its watch.
bool has_lost_its_gpu(const Result<v1::Grant>& last);
std::string why_ended(const Result<v1::Grant>& last);

class Monitor {
 public:
  // Called on the thread that watches. The limit has been set by then.
  struct Observer {
    std::function<void(const v1::Grant&)> changed;
    std::function<void(const Result<v1::Grant>&)> ended;
    // If this is set, it is called once, on any thread: when the command has reported ready or its
    // URL answers. For one that has neither a URL nor the gate, that is at its start.
    std::function<void()> ready;
  };

  // `limit` is null where the grant is not enforced.
  Monitor(Console& console, v1::Grant grant, std::unique_ptr<LimitServer> limit, Observer observer);
  Monitor(const Monitor&) = delete;
  Monitor& operator=(const Monitor&) = delete;
  ~Monitor() { finished_.request_stop(); }

  // Call it once the command runs.
  void start(const std::string& ready_url);
  // Tells the threads to end, and does not wait for them. If the limit has refused an allocation,
  // it tells the daemon, so that the next `--mem auto` is larger.
  void finish();

  [[nodiscard]] const LimitServer* limit() const { return limit_.get(); }

 private:
  void watch();
  void report_limit(v1::ReportLimitRequest request, const detail::CallOptions& options);
  void report_limit(v1::ReportLimitRequest request = {});
  void report_allocations();
  void await_readiness(const std::string& ready_url);
  void become_ready();

  Console& console_;
  const v1::Grant grant_;
  std::unique_ptr<LimitServer> limit_;
  const Observer observer_;
  std::mutex reporting_;
  std::stop_source finished_;
  std::atomic<bool> holds_gate_ = true;
  std::atomic<bool> awaits_ready_ = observer_.ready != nullptr;
  std::vector<std::jthread> threads_;
};

}  // namespace gpuadmit::cli
