// Preloaded into the daemon, it holds up calls that can be slow on a real host. A call blocks while
// $GPUADMIT_TEST_HOLD/NAME exists, and says so by making NAME.held. The file "clock" there has the
// seconds by which the host's clock is off.
#include <dlfcn.h>
#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <cstdlib>
#include <fstream>
#include <string>
#include <tuple>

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

// The usage has a database of its own, and a name of its own for every kind of call.
const char* name_for(int fd, const char* otherwise) {
  std::array<char, 4096> path{};
  const std::string link = "/proc/self/fd/" + std::to_string(fd);
  std::ignore = readlinkat(AT_FDCWD, link.c_str(), path.data(), path.size() - 1);
  return std::string_view(path.data()).find("/usage.db") == std::string_view::npos ? otherwise
                                                                                   : "usage";
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): libc's names are reserved
#pragma GCC visibility push(default)
extern "C" {

int fsync(int fd) { return after_hold<int(int)>(name_for(fd, "sync"), "fsync")(fd); }

int fdatasync(int fd) { return after_hold<int(int)>(name_for(fd, "sync"), "fdatasync")(fd); }

ssize_t pwrite64(int fd, const void* data, size_t size, off64_t offset) {
  using Function = ssize_t(int, const void*, size_t, off64_t);
  return after_hold<Function>(name_for(fd, "write"), "pwrite64")(fd, data, size, offset);
}

// The scan of /proc that translates a pid from another PID namespace reads links.
ssize_t readlink(const char* path, char* buffer, size_t size) noexcept {
  using Function = ssize_t(const char*, char*, size_t);
  return after_hold<Function>("link", "readlink")(path, buffer, size);
}

}  // extern "C"

std::chrono::system_clock::time_point std::chrono::system_clock::now() noexcept {
  const char* folder = std::getenv("GPUADMIT_TEST_HOLD");
  std::int64_t shift = 0;
  std::ifstream(std::string(folder == nullptr ? "" : folder) + "/clock") >> shift;
  timespec time{};
  clock_gettime(CLOCK_REALTIME, &time);
  return time_point(seconds(time.tv_sec + shift) + nanoseconds(time.tv_nsec));
}
#pragma GCC visibility pop
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
