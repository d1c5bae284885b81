// Somebody else's preloaded library, which finds what it wraps with RTLD_NEXT.
#include <dlfcn.h>
#include <unistd.h>

#include <cstdio>

extern "C" {

// It counts for 1000 more than it is.
pid_t getppid() noexcept {
  return reinterpret_cast<pid_t (*)()>(dlsym(RTLD_NEXT, "getppid"))() + 1000;
}

int cuMemAlloc_v2(void* address, std::size_t bytes) {
  std::fputs("interposed\n", stderr);
  return reinterpret_cast<decltype(&cuMemAlloc_v2)>(dlsym(RTLD_NEXT, "cuMemAlloc_v2"))(address,
                                                                                       bytes);
}
}
