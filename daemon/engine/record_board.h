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
  struct Sheet {
    // The same devices in the same order.
    std::vector<core::DeviceName> names;
    std::vector<std::shared_ptr<const core::Record>> records;
  };

  void publish(Sheet sheet) {
    auto shared = std::make_shared<const Sheet>(std::move(sheet));
    const std::scoped_lock lock(mutex_);
    sheet_ = std::move(shared);
  }
  [[nodiscard]] std::shared_ptr<const Sheet> read() const {
    const std::scoped_lock lock(mutex_);
    return sheet_;
  }

 private:
  mutable std::mutex mutex_;
  std::shared_ptr<const Sheet> sheet_ = std::make_shared<const Sheet>();
};

}  // namespace gpuadmit::daemon
