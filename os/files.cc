#include "os/files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>

#include "core/base/check.h"

namespace gpuadmit::os {

namespace fs = std::filesystem;

Fd::~Fd() {
  if (fd_ >= 0) {
    close(fd_);
  }
}

Error system_error(std::string_view what, int number) {
  ErrorCode code = ErrorCode::kInternal;
  if (number == ENOENT || number == ESRCH) {
    code = ErrorCode::kNotFound;
  } else if (number == EACCES || number == EPERM) {
    code = ErrorCode::kPermissionDenied;
  } else if (number == EMFILE || number == ENFILE) {
    code = ErrorCode::kLimitReached;
  }
  return failure(code, printable(what), ": ", std::generic_category().message(number));
}

Result<std::string> read_file(const std::string& path, Bytes most) {
  const Fd file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file) {
    return system_error(path);
  }
  std::string text;
  std::array<char, 4096> block;
  while (const ssize_t count = TEMP_FAILURE_RETRY(read(file.get(), block.data(), block.size()))) {
    if (count < 0) {
      return system_error(path);
    }
    text.append(block.data(), static_cast<std::size_t>(count));
    if (text.size() > most) {
      return invalid(printable(path), ": is larger than ", format_size(most));
    }
  }
  return text;
}

Status write_all(int fd, std::string_view data) {
  while (!data.empty()) {
    const ssize_t count = TEMP_FAILURE_RETRY(write(fd, data.data(), data.size()));
    if (count < 0) {
      return system_error("write");
    }
    data.remove_prefix(static_cast<std::size_t>(count));
  }
  return Done{};
}

Status write_durably(const std::string& path, std::string_view data) {
  const std::string draft = path + ".new";
  const Fd file(open(draft.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC | O_NOFOLLOW, 0644));
  if (!file || !write_all(file.get(), data) || fsync(file.get()) != 0) {
    return system_error(draft);
  }
  return rename_durably(draft, path);
}

Status rename_durably(const std::string& from, const std::string& to) {
  const Fd directory(open(parent_of(to).c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!directory || rename(from.c_str(), to.c_str()) != 0 || fsync(directory.get()) != 0) {
    return system_error(to);
  }
  return Done{};
}

Status make_directories(const std::string& path) {
  std::error_code error;
  fs::create_directories(path, error);
  return error ? system_error(cat("cannot create ", path), error.value()) : Status(Done{});
}

bool exists(const std::string& path) { return access(path.c_str(), F_OK) == 0; }

bool same_file(const std::string& a, const std::string& b) {
  struct stat first {};
  struct stat second {};
  return stat(a.c_str(), &first) == 0 && stat(b.c_str(), &second) == 0 &&
         first.st_dev == second.st_dev && first.st_ino == second.st_ino;
}

bool is_directory(const std::string& path) {
  std::error_code ignored;
  return fs::is_directory(path, ignored);
}

Result<std::vector<std::string>> list_directory(const std::string& path) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(path, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  if (error) {
    return system_error(path, error.value());
  }
  std::ranges::sort(names);
  return names;
}

std::string read_link(const std::string& path) {
  std::error_code ignored;
  return fs::read_symlink(path, ignored);
}

std::string parent_of(const std::string& path) {
  const fs::path parent = fs::path(path).parent_path();
  return parent.empty() ? "." : parent;
}

std::string absolute(const std::string& path) {
  std::error_code error;
  const fs::path whole = fs::absolute(path, error);
  return error ? path : whole.lexically_normal().string();
}

Result<Fd> lock_file(const std::string& path) {
  // Private, or any user could take the lock and keep the daemon from starting.
  Fd file(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600));
  if (!file) {
    return system_error(path);
  }
  if (flock(file.get(), LOCK_EX | LOCK_NB) != 0) {
    return errno == EWOULDBLOCK ? failure(ErrorCode::kFailedPrecondition, path, " is locked")
                                : system_error(path);
  }
  return file;
}

void occupy_closed_streams() {
  for (Fd filler; (filler = Fd(open("/", O_PATH | O_CLOEXEC))) && filler.get() <= STDERR_FILENO;) {
    filler.release();
  }
}

std::string program_directory() { return parent_of(read_link("/proc/self/exe")); }

std::string environment_variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

}  // namespace gpuadmit::os
