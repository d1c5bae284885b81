// A program that is linked to the driver. Each mode prints its figures on one line.
//
//   fill              the bytes that it got, and the totals of CUDA and NVML
//   threads           the same, from eight threads at once
//   quiet             "quiet", if an allocation and its free make no system call
//   time              the nanoseconds of that pair, and of a trivial system call
//   steps             "started", and "ok" or "no" for each size on its input
//   kills ROUNDS      its children's allocations and refusals, and then as fill
#include <cuda.h>
#include <linux/seccomp.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <iostream>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "daemon/probe/nvml_api.h"

namespace {

constexpr std::size_t kMiB = std::size_t{1} << 20;
constexpr std::size_t kGiB = 1024 * kMiB;
constexpr std::size_t kContext = 527 * kMiB;

void require(bool holds, const char* what) {
  if (!holds) {
    std::fprintf(stderr, "FAILED: %s\n", what);
    _exit(1);
  }
}

nvmlDevice_t start() {
  CUcontext context = nullptr;
  nvmlDevice_t device = nullptr;
  require(cuInit(0) == 0 && cuDevicePrimaryCtxRetain(&context, 0) == 0 &&
              cuCtxSetCurrent(context) == 0 && nvmlInit_v2() == 0 &&
              nvmlDeviceGetHandleByIndex_v2(0, &device) == 0,
          "the driver starts");
  return device;
}

void in_threads(std::size_t count, const auto& work) {
  CUcontext context = nullptr;
  cuCtxGetCurrent(&context);
  std::vector<std::jthread> threads(count);
  for (std::jthread& thread : threads) {
    thread = std::jthread([context, &work] {
      cuCtxSetCurrent(context);
      work();
    });
  }
}

void fill(std::size_t threads) {
  nvmlDevice_t device = start();
  std::atomic<std::size_t> got = 0;
  in_threads(threads, [&] {
    for (CUdeviceptr address = 0; cuMemAlloc(&address, 2 * kMiB) == CUDA_SUCCESS;) {
      got += 2 * kMiB;
    }
  });
  std::size_t total = 0;
  nvmlMemory_t memory{};
  require(cuDeviceTotalMem(&total, 0) == 0 && nvmlDeviceGetMemoryInfo(device, &memory) == 0,
          "the totals are told");
  std::printf("%zu %zu %llu\n", got.load(), total, memory.total);
}

void take_steps() {
  std::cout << "started" << std::endl;
  CUcontext context = nullptr;
  const bool has_context =
      cuInit(0) == 0 && cuDevicePrimaryCtxRetain(&context, 0) == 0 && cuCtxSetCurrent(context) == 0;
  CUdeviceptr address = 0;
  for (std::size_t bytes = 0; std::cin >> bytes;) {
    std::cout << (has_context && cuMemAlloc(&address, bytes) == 0 ? "ok" : "no") << std::endl;
  }
}

// Beside another small allocation, the stand-in makes no system call for this.
void allocate_and_free() {
  CUdeviceptr address = 0;
  require(cuMemAlloc(&address, 512) == 0 && cuMemFree(address) == 0, "a pair succeeds");
}

void warm_up() {
  start();
  std::thread([] {}).join();  // libc's locks cost less in a process that never had a thread
  for (int i = 0; i < 1001; ++i) {
    CUdeviceptr kept = 0;
    require(cuMemAlloc(&kept, 512) == 0, "it allocates");
    allocate_and_free();
  }
}

// From here on the kernel kills it for any system call but read, write and exit.
void be_quiet() {
  warm_up();
  require(prctl(PR_SET_SECCOMP, SECCOMP_MODE_STRICT) == 0, "seccomp is at hand");
  for (int i = 0; i < 10000; ++i) {
    allocate_and_free();
  }
  syscall(SYS_exit, write(STDOUT_FILENO, "quiet\n", 6) == 6 ? 0 : 1);
}

double nanoseconds_of(void (*work)()) {
  constexpr int kTimes = 200'000;
  const auto began = std::chrono::steady_clock::now();
  for (int i = 0; i < kTimes; ++i) {
    work();
  }
  return std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - began)
             .count() /
         kTimes;
}

// The limit leaves NVML's list of processes as it is.
std::size_t really_allocated(nvmlDevice_t device) {
  std::array<nvmlProcessInfo_v2_t, 32> processes{};
  auto count = static_cast<unsigned>(processes.size());
  require(nvmlDeviceGetComputeRunningProcesses_v2(device, &count, processes.data()) == 0,
          "the processes are listed");
  std::size_t sum = 0;
  for (unsigned i = 0; i < count; ++i) {
    sum += processes.at(i).usedGpuMemory - kContext;
  }
  return sum;
}

struct Tally {
  std::atomic<std::uint64_t> allocations;
  std::atomic<std::uint64_t> refusals;
};

// In each of three ways.
void churn(nvmlDevice_t device, std::size_t limit, Tally& tally) {
  std::mt19937_64 random(static_cast<std::uint64_t>(gettid()));
  const CUmemAllocationProp on_gpu{.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                   .location = {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
  std::array<CUdeviceptr, 3> held{};
  while (true) {
    const std::size_t way = random() % held.size();
    const std::size_t bytes = (1 + random() % 4) * kGiB;
    CUdeviceptr& key = held.at(way);
    if (key != 0) {
      require((way == 0   ? cuMemFree(key)
               : way == 1 ? cuMemRelease(key)
                          : cuMemFreeAsync(key, nullptr)) == 0,
              "it frees");
      key = 0;
      continue;
    }
    const CUresult result = way == 0   ? cuMemAlloc(&key, bytes)
                            : way == 1 ? cuMemCreate(&key, bytes, &on_gpu, 0)
                                       : cuMemAllocAsync(&key, bytes, nullptr);
    require(result == CUDA_SUCCESS || result == CUDA_ERROR_OUT_OF_MEMORY, "only memory runs out");
    require(result != CUDA_SUCCESS || really_allocated(device) <= limit, "the limit holds");
    ++(result == CUDA_SUCCESS ? tally.allocations : tally.refusals);
  }
}

void kill_in_rounds(int rounds) {
  const std::size_t limit = std::stoull(std::getenv("GPUADMIT_BYTES"));
  auto& tally = *static_cast<Tally*>(
      mmap(nullptr, sizeof(Tally), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
  const auto spawn = [&] {
    const pid_t child = fork();
    if (child == 0) {
      nvmlDevice_t device = start();
      in_threads(2, [&] { churn(device, limit, tally); });
    }
    return child;
  };
  const auto end = [](pid_t child) {
    int status = 0;
    require(kill(child, SIGKILL) == 0 && waitpid(child, &status, 0) == child &&
                WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL,
            "a child lives until it is killed");
  };
  std::array<pid_t, 8> children{};
  std::ranges::generate(children, spawn);
  std::mt19937_64 random(1);
  for (int round = 0; round < rounds; ++round) {
    // If the others hung, this would never end.
    for (const std::uint64_t before = tally.allocations; tally.allocations == before;) {
      usleep(100);
    }
    usleep(static_cast<useconds_t>(random() % 2000));
    pid_t& victim = children.at(random() % children.size());
    end(victim);
    victim = spawn();
  }
  std::ranges::for_each(children, end);
  std::printf("%lu %lu ", tally.allocations.load(), tally.refusals.load());
  fill(1);
}

}  // namespace

int main(int argc, char** argv) {
  const std::string mode = argc > 1 ? argv[1] : "";
  if (mode == "quiet") {
    be_quiet();
  } else if (mode == "time") {
    warm_up();
    std::printf("%f %f\n", nanoseconds_of(allocate_and_free),
                nanoseconds_of([] { syscall(SYS_getppid); }));
  } else if (mode == "steps") {
    take_steps();
  } else if (mode == "kills") {
    kill_in_rounds(std::stoi(argv[2]));
  } else {
    fill(mode == "threads" ? 8 : 1);
  }
}
