// One device's free figure, and the use that the driver attributes to no process.
//
// Under WSL2 that is all use. A holder's is then charged twice: it is missing from the free figure,
// and its grant looks as if it were still to be allocated.
#pragma once

#include "core/device/record.h"
#include "core/device/sample.h"

namespace gpuadmit::core {

class FreeMemory {
 public:
  // Takes a sample's figures.
  void read(const Record& record, const Sample& sample);
  // Then the holders' figures, by that sample. `unallocated` is nothing where there is no holder.
  void set_against(const Record& record, std::optional<Bytes> unallocated);
  void restore(Bytes without_holders) { without_holders_ = without_holders; }

  // The driver's figure.
  [[nodiscard]] Bytes reported() const { return reported_; }
  // What counts toward the holders' grants, because the config says so.
  [[nodiscard]] Bytes credited() const { return credited_; }
  // What the device rule goes by.
  [[nodiscard]] Bytes bytes() const { return reported_ + credited_; }
  // On a unified device, this is the host's own use.
  [[nodiscard]] Bytes unattributed() const { return unattributed_; }
  // The part that is known not to be the holders', because it was there before them.
  [[nodiscard]] Bytes without_holders() const { return without_holders_; }
  // The part that may be charged twice, or 0 where it is little.
  [[nodiscard]] Bytes doubtful() const;

 private:
  Bytes reported_ = 0;
  Bytes unattributed_ = 0;
  Bytes without_holders_ = kMaxBytes;  // until it is known, nothing counts as the holders'
  Bytes perhaps_holders_ = 0;
  Bytes credited_ = 0;
};

}  // namespace gpuadmit::core
