// The published records, which any thread may read without waiting for the ledger.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "core/device/record.h"
#include "core/device/selector.h"

namespace gpuadmit::daemon {

class RecordBoard {
 public:
  struct Records {
    // The same devices in the same order.
    std::vector<core::DeviceName> names;
    std::vector<std::shared_ptr<const core::Record>> records;
  };

  void publish(Records records) {
    auto shared = std::make_shared<const Records>(std::move(records));
    const std::scoped_lock lock(mutex_);
    records_ = std::move(shared);
  }
  [[nodiscard]] std::shared_ptr<const Records> read() const {
    const std::scoped_lock lock(mutex_);
    return records_;
  }

 private:
  mutable std::mutex mutex_;
  std::shared_ptr<const Records> records_ = std::make_shared<const Records>();
};

}  // namespace gpuadmit::daemon
