#include "core/account/free_memory.h"

namespace gpuadmit::core {
namespace {

// Every driver keeps a little for each process that it does not list as that process's.
constexpr Bytes kLeastDoubtful = 256 * kMiB;

}  // namespace

void FreeMemory::read(const Record& record, const Sample& sample) {
  Bytes unlisted = record.facts.visible_bytes;
  for (const GpuProcess& process : sample.processes) {
    unlisted = saturating_sub(unlisted, process.bytes);
  }
  reported_ = std::min(sample.free_bytes.value_or(unlisted), kMaxDeviceBytes);
  unattributed_ = saturating_sub(unlisted, reported_);
}

void FreeMemory::set_against(const Record& record, std::optional<Bytes> unallocated) {
  without_holders_ = unallocated ? std::min(without_holders_, unattributed_) : unattributed_;
  perhaps_holders_ = record.shares_host_memory()
                         ? 0
                         : std::min(unattributed_ - without_holders_, unallocated.value_or(0));
  credited_ = record.memory_ownership.count_unattributed ? perhaps_holders_ : 0;
}

Bytes FreeMemory::doubtful() const {
  return credited_ == 0 && perhaps_holders_ >= kLeastDoubtful ? perhaps_holders_ : 0;
}

}  // namespace gpuadmit::core
