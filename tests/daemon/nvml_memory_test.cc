// Memory that moves in the middle of a reading, which the stand-in driver cannot show. This program
// is its own driver, with one process on one GPU.
#include "daemon/probe/nvml_memory.h"

#include <gtest/gtest.h>

namespace gpuadmit::probe {
namespace {

constexpr Bytes kTotal = 80 * kGiB;

struct FakeGpu {
  Bytes used = 0;
  Bytes used_from_the_list_on = 0;
  int memory_calls = 0;
} fake_gpu;

class MemoryReading : public testing::Test {
 protected:
  // The process uses `before` at the first call, and `after` from the list on.
  Reading read(Bytes before, Bytes after) {
    fake_gpu = {before, after};
    Opened opened;
    opened.set_total_bytes(kTotal);
    nvmlDevice_t device = nullptr;
    Reading reading;
    read_memory(itself_, {&device, 1}, opened, false, last_uses_, reading);
    return reading;
  }

 private:
  os::Library itself_ = *os::Library::open(nullptr);
  LastUses last_uses_;
};

TEST_F(MemoryReading, CountsWhatIsAllocatedMeanwhile) {
  read(kGiB, kGiB);
  EXPECT_EQ(read(kGiB, 30 * kGiB).free_bytes(), 50 * kGiB);
}

TEST_F(MemoryReading, CountsWhatIsFreedMeanwhile) {
  read(30 * kGiB, 30 * kGiB);
  EXPECT_EQ(read(30 * kGiB, kGiB).free_bytes(), 50 * kGiB);
  EXPECT_EQ(read(kGiB, kGiB).free_bytes(), 79 * kGiB);
}

TEST_F(MemoryReading, CountsWhatIsFreedAndAllocatedAgainEachTime) {
  for (int time = 0; time < 3; ++time) {
    EXPECT_EQ(read(kGiB, 30 * kGiB).free_bytes(), 50 * kGiB);
  }
}

TEST_F(MemoryReading, AsksOnceWhereNothingHasChanged) {
  read(kGiB, kGiB);
  const Reading reading = read(kGiB, kGiB);
  EXPECT_EQ(fake_gpu.memory_calls, 1);
  EXPECT_EQ(reading.free_bytes(), 79 * kGiB);
  EXPECT_EQ(reading.listed(0).bytes(), kGiB);
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): the names are NVML's
extern "C" nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t /*device*/,
                                                   nvmlMemory_v2_t* memory) {
  ++fake_gpu.memory_calls;
  *memory = {.total = kTotal, .free = kTotal - fake_gpu.used};
  return NVML_SUCCESS;
}

extern "C" nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice_t /*device*/,
                                                                unsigned* infoCount,
                                                                nvmlProcessInfo_t* infos) {
  fake_gpu.used = fake_gpu.used_from_the_list_on;
  *infoCount = 1;
  *infos = {.pid = 7, .usedGpuMemory = fake_gpu.used};
  return NVML_SUCCESS;
}
// NOLINTEND(readability-identifier-naming)

}  // namespace gpuadmit::probe
