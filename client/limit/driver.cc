#include "client/limit/driver.h"

#include <dlfcn.h>

#include <array>
#include <atomic>
#include <cstring>

// musl has none. Its programs never reach the dlsym hook, and must still be able to start.
#pragma weak dlvsym

namespace gpuadmit::limit {
namespace {

#define GPUADMIT_NAME(name) #name,
constexpr std::array kNames = {GPUADMIT_HOOKS(GPUADMIT_NAME) GPUADMIT_HELPERS(GPUADMIT_NAME)};
#undef GPUADMIT_NAME

// Threads that race here store the same values. A lock could deadlock with the loader's.
std::array<std::atomic<void*>, kNames.size()> functions;
std::atomic<void*> cuda, nvml;  // our handles, which keep those functions loaded
std::atomic<Dlsym> found_dlsym;

bool is_nvml(const char* name) { return std::strncmp(name, "nvml", 4) == 0; }

// All are found at once, so that none is looked up later under one of our locks.
void* find_function(Function function, int how) {
  const std::atomic<void*>& found = functions[static_cast<std::size_t>(function)];
  if (found != nullptr) {
    return found;
  }
  const bool of_nvml = is_nvml(name_of(function));
  std::atomic<void*>& kept = of_nvml ? nvml : cuda;
  if (kept == nullptr && &dlvsym != nullptr) {
    void* library = dlopen(of_nvml ? "libnvidia-ml.so.1" : "libcuda.so.1", RTLD_LAZY | how);
    for (std::size_t i = 0; library != nullptr && i < kNames.size(); ++i) {
      if (is_nvml(kNames[i]) == of_nvml) {
        functions[i] = libc_dlsym()(library, kNames[i]);
      }
    }
    void* none = nullptr;
    kept.compare_exchange_strong(none, library);
    dlerror();
  }
  return found;
}

}  // namespace

const char* name_of(Function function) { return kNames[static_cast<std::size_t>(function)]; }

void* driver_function(Function function) { return find_function(function, RTLD_NOLOAD); }

// One that only we have loaded must never be unloaded under another thread.
void* load_driver_function(Function function) {
  void* found = driver_function(function);
  return found != nullptr ? found : find_function(function, RTLD_NODELETE);
}

void close_cuda() {
  for (std::size_t i = 0; i < kNames.size(); ++i) {
    if (!is_nvml(kNames[i])) {
      functions[i] = nullptr;
    }
  }
  if (void* library = cuda.exchange(nullptr)) {
    dlclose(library);
  }
}

Dlsym libc_dlsym() {
  if (found_dlsym == nullptr) {
    found_dlsym = reinterpret_cast<Dlsym>(dlvsym(RTLD_NEXT, "dlsym", GPUADMIT_FIRST_GLIBC));
  }
  return found_dlsym;
}

}  // namespace gpuadmit::limit
