// The published records, which any thread may read without waiting for the ledger.
#pragma once

#include <vector>

#include "core/device/record.h"
#include "core/device/selector.h"
#include "daemon/base/swappable.h"

namespace gpuadmit::daemon {

// Both lists have the same devices in the same order.
struct PublishedRecords {
  std::vector<core::DeviceName> names;
  std::vector<std::shared_ptr<const core::Record>> records;
};

using RecordBoard = Swappable<PublishedRecords>;

}  // namespace gpuadmit::daemon
