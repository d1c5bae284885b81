// The stand-in libcuda.so.1: cuGetProcAddress, by which the CUDA runtime finds every function.
#include <dlfcn.h>

#include "core/base/text.h"
#include "daemon/sim/cuda_session.h"

namespace gpuadmit::sim {
namespace {

constexpr int kVersion = 13000;

// The version from which a name means its _v2.
int second_version_of(std::string_view name) {
  return name == "cuGetProcAddress" ? 12000 : name.starts_with("cuDevicePrimaryCtx") ? 11000 : 3020;
}

// As the real one, it gives its own pointers. A preloaded library could answer for dlsym.
void* own_function(const std::string& name) {
  static void* const self = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  static auto* const libc_dlsym = reinterpret_cast<decltype(&dlsym)>(
      dlvsym(dlopen("libc.so.6", RTLD_LAZY), "dlsym", "GLIBC_2.34"));
  return libc_dlsym(self, name.c_str());
}

}  // namespace

extern "C" {

CUresult cuDriverGetVersion(int* driverVersion) { return give(driverVersion, kVersion); }

CUresult cuGetProcAddress_v2(const char* symbol, void** pfn, int cudaVersion, cuuint64_t flags,
                             CUdriverProcAddressQueryResult* symbolStatus) {
  const bool per_thread = (flags & CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM) != 0;
  *pfn = nullptr;
  for (const char* version : {cudaVersion >= second_version_of(symbol) ? "_v2" : "", ""}) {
    for (const char* stream : {per_thread ? "_ptsz" : "", ""}) {
      *pfn = *pfn != nullptr ? *pfn : own_function(cat(symbol, version, stream));
    }
  }
  give(symbolStatus,
       *pfn != nullptr ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND);
  return CUDA_SUCCESS;
}

CUresult cuGetProcAddress(const char* symbol, void** pfn, int cudaVersion, cuuint64_t flags) {
  cuGetProcAddress_v2(symbol, pfn, cudaVersion, flags, nullptr);
  return *pfn != nullptr ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

}  // extern "C"

}  // namespace gpuadmit::sim
