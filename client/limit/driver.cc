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
std::atomic<bool> has_cuda, has_nvml;
std::atomic<Dlsym> found_dlsym;

bool is_nvml(const char* name) { return std::strncmp(name, "nvml", 4) == 0; }

// All are found at once, so that none is looked up later under one of our locks. The library is
// the program's choice, so it is never loaded here, only kept from being unloaded.
void find_functions(bool of_nvml) {
  std::atomic<bool>& is_done = of_nvml ? has_nvml : has_cuda;
  if (is_done || &dlvsym == nullptr) {
    return;
  }
  void* library = dlopen(of_nvml ? "libnvidia-ml.so.1" : "libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  for (std::size_t i = 0; library != nullptr && i < kNames.size(); ++i) {
    if (is_nvml(kNames[i]) == of_nvml) {
      functions[i] = libc_dlsym()(library, kNames[i]);
    }
  }
  if (library != nullptr) {
    is_done = true;
  }
  dlerror();
}

}  // namespace

const char* name_of(Function function) { return kNames[static_cast<std::size_t>(function)]; }

void* driver_function(Function function) {
  const std::atomic<void*>& found = functions[static_cast<std::size_t>(function)];
  if (found == nullptr) {
    find_functions(is_nvml(name_of(function)));
  }
  return found;
}

Dlsym libc_dlsym() {
  if (found_dlsym == nullptr) {
    found_dlsym = reinterpret_cast<Dlsym>(dlvsym(RTLD_NEXT, "dlsym", GPUADMIT_FIRST_GLIBC));
  }
  return found_dlsym;
}

}  // namespace gpuadmit::limit
