// The keeper's side of the limit: it owns the counter file, and hands it to each process.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <stop_token>

#include "client/limit/counter_file.h"
#include "gpuadmit/v1/types.pb.h"
#include "os/files.h"

namespace gpuadmit::cli {

class LimitServer {
 public:
  static Result<std::unique_ptr<LimitServer>> create(const v1::Grant& grant);
  ~LimitServer();

  // For limit::kVariable.
  [[nodiscard]] const std::string& variable() const { return variable_; }
  void set_limit(Bytes bytes);
  Bytes limit();
  bool attached();
  [[nodiscard]] std::uint64_t raises() const { return counters_->raises; }
  [[nodiscard]] Bytes refused() const { return counters_->refused.load().value_or(0); }
  [[nodiscard]] Bytes used_on(std::size_t gpu) const { return counters_->used_on(gpu); }

  // Until it is stopped. It calls `on_attached` once, which must not block.
  void serve(const std::stop_token& stop, const std::function<void()>& on_attached);

 private:
  void repair();
  void hand_over(int caller) const;

  os::Fd file_;
  os::Fd listener_;
  limit::CounterFile* counters_ = nullptr;
  std::string variable_;
  std::mutex mutex_;
  Bytes limit_ = 0;
  bool attached_ = false;
};

}  // namespace gpuadmit::cli
