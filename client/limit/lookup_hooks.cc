// A program that links to the driver finds our exports first. These hooks cover the other two
// routes, dlsym and cuGetProcAddress. Both put a hook in the place of the driver's own pointer,
// since one name gives different functions by version and flags.
#include <dlfcn.h>

#include <array>
#include <cstring>

#include "client/limit/driver.h"

namespace gpuadmit::limit {
namespace {

#define GPUADMIT_ONE(name) 0,
constexpr std::size_t kHookCount = std::array{GPUADMIT_HOOKS(GPUADMIT_ONE)}.size();
#undef GPUADMIT_ONE

void* hook_for(Function function) {
#define GPUADMIT_CASE(name) \
  case Function::name:      \
    return reinterpret_cast<void*>(&::name);
  switch (function) {
    GPUADMIT_HOOKS(GPUADMIT_CASE)
    default:
      return nullptr;
  }
#undef GPUADMIT_CASE
}

// Function::kCount where there is none.
Function hooked(const auto& matches) {
  for (std::size_t i = 0; i < kHookCount; ++i) {
    if (matches(static_cast<Function>(i))) {
      return static_cast<Function>(i);
    }
  }
  return Function::kCount;
}

CUresult with_hook(CUresult result, void** found) {
  if (result == CUDA_SUCCESS && *found != nullptr) {
    void* hook = hook_for(hooked([&](Function one) { return driver_function(one) == *found; }));
    *found = hook == nullptr ? *found : hook;
  }
  return result;
}

// Whether the library that has this address is linked to one that has the function.
bool depends_on(const void* address, const char* name) {
  Dl_info about{};
  void* library =
      dladdr(address, &about) == 0 ? nullptr : dlopen(about.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
  const bool has_it = library != nullptr && libc_dlsym()(library, name) != nullptr;
  return library != nullptr && dlclose(library) == 0 && has_it;
}

// The lookup that decides comes last, so that dlerror() tells of that. A program that looks for
// the driver in its own process must not take our exports for it.
[[gnu::noinline]] void* look_up(void* library, Function function, const void* caller) {
  const char* name = name_of(function);
  void* hook = hook_for(function);
  const void* real = driver_function(function);
  void* found = libc_dlsym()(library, name);
  if (found == hook) {
    return (library == RTLD_DEFAULT && depends_on(caller, name)) ||
                   libc_dlsym()(RTLD_NEXT, name) != nullptr
               ? hook
               : nullptr;
  }
  return found != nullptr && found == real ? hook : found;
}

[[gnu::noinline]] Function named(const char* name) {
  return hooked([name](Function one) { return std::strcmp(name_of(one), name) == 0; });
}

}  // namespace

extern "C" {

// RTLD_NEXT and RTLD_DEFAULT depend on who calls, which glibc tells from the return address. So
// this must end in a tail call. It is exported only under glibc's versions, which musl passes over.
void* dlsym_hook(void* library, const char* name) {
  const Function function = library == RTLD_NEXT ? Function::kCount : named(name);
  return function == Function::kCount ? libc_dlsym()(library, name)
                                      : look_up(library, function, __builtin_return_address(0));
}
asm(".symver dlsym_hook, dlsym@" GPUADMIT_FIRST_GLIBC "\n.symver dlsym_hook, dlsym@GLIBC_2.34");

// A program that is built with AddressSanitizer would abort, since a library comes before that one.
const char* __asan_default_options() { return "verify_asan_link_order=0"; }

CUresult cuGetProcAddress(const char* symbol, void** pfn, int cudaVersion, cuuint64_t flags) {
  return with_hook(GPUADMIT_REAL(cuGetProcAddress)(symbol, pfn, cudaVersion, flags), pfn);
}

CUresult cuGetProcAddress_v2(const char* symbol, void** pfn, int cudaVersion, cuuint64_t flags,
                             CUdriverProcAddressQueryResult* symbolStatus) {
  return with_hook(
      GPUADMIT_REAL(cuGetProcAddress_v2)(symbol, pfn, cudaVersion, flags, symbolStatus), pfn);
}

}  // extern "C"

}  // namespace gpuadmit::limit
