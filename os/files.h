// Descriptors and whole files.
#pragma once

#include <cerrno>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/base/units.h"

namespace gpuadmit::os {

class Fd {
 public:
  Fd() = default;
  explicit Fd(int fd) : fd_(fd) {}
  Fd(Fd&& other) noexcept : fd_(other.release()) {}
  Fd& operator=(Fd&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Fd();

  [[nodiscard]] int get() const { return fd_; }
  int release() { return std::exchange(fd_, -1); }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

// "WHAT: No such file or directory"
Error system_error(std::string_view what, int number = errno);

Result<std::string> read_file(const std::string& path, Bytes most = kMiB);
Status write_all(int fd, std::string_view data);
// Replaces the file in one step, and returns once that is on the disk.
Status write_durably(const std::string& path, std::string_view data);
Status rename_durably(const std::string& from, const std::string& to);
Status make_directories(const std::string& path);
bool exists(const std::string& path);
bool same_file(const std::string& a, const std::string& b);
bool is_directory(const std::string& path);
// The names in a directory, sorted.
Result<std::vector<std::string>> list_directory(const std::string& path);
// Empty where it is not a link that can be read.
std::string read_link(const std::string& path);
std::string parent_of(const std::string& path);
std::string absolute(const std::string& path);
// Takes an exclusive lock that lasts as long as the descriptor. kFailedPrecondition if it is taken.
Result<Fd> lock_file(const std::string& path);

// Our own descriptors must not take the place of a standard stream that the caller closed. A child
// still finds it closed.
void occupy_closed_streams();

// The folder of the running program, from which its other files are found.
std::string program_directory();
// Empty where it is not set.
std::string environment_variable(const char* name);

}  // namespace gpuadmit::os
