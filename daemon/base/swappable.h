// An immutable value that one thread may replace while others read it.
#pragma once

#include <memory>
#include <mutex>

namespace gpuadmit::daemon {

template <class Value>
class Swappable {
 public:
  explicit Swappable(Value value = {}) { swap(std::move(value)); }

  // The result stays whole and unchanged for as long as the reader keeps it.
  [[nodiscard]] std::shared_ptr<const Value> read() const {
    const std::scoped_lock lock(mutex_);
    return value_;
  }
  void swap(Value value) {
    auto next = std::make_shared<const Value>(std::move(value));
    const std::scoped_lock lock(mutex_);
    value_.swap(next);
  }

 private:
  mutable std::mutex mutex_;
  std::shared_ptr<const Value> value_;
};

}  // namespace gpuadmit::daemon
