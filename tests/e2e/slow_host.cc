// Preloaded into the daemon, it holds up calls that can be slow on a real host. A call blocks while
// $GPUADMIT_TEST_HOLD/NAME exists, and says so by making NAME.held.
#include <dlfcn.h>
#include <fcntl.h>
#include <unistd.h>

#include <cstdlib>
#include <string>

namespace {

template <class Function>
Function* after_hold(const char* name, const char* symbol) {
  const char* folder = std::getenv("GPUADMIT_TEST_HOLD");
  const std::string gate = std::string(folder == nullptr ? "" : folder) + "/" + name;
  while (folder != nullptr && access(gate.c_str(), F_OK) == 0) {
    close(creat((gate + ".held").c_str(), 0644));
    usleep(2000);
  }
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, symbol));
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): libc's names are reserved
#pragma GCC visibility push(default)
extern "C" {

int fsync(int fd) { return after_hold<int(int)>("sync", "fsync")(fd); }

int fdatasync(int fd) { return after_hold<int(int)>("sync", "fdatasync")(fd); }

ssize_t pwrite64(int fd, const void* data, size_t size, off64_t offset) {
  using Function = ssize_t(int, const void*, size_t, off64_t);
  return after_hold<Function>("write", "pwrite64")(fd, data, size, offset);
}

// The scan of /proc that translates a pid from another PID namespace reads links.
ssize_t readlink(const char* path, char* buffer, size_t size) noexcept {
  using Function = ssize_t(const char*, char*, size_t);
  return after_hold<Function>("link", "readlink")(path, buffer, size);
}

}  // extern "C"
#pragma GCC visibility pop
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
