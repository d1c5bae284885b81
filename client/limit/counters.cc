#include "client/limit/counters.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <tuple>

#include "client/limit/environment.h"

namespace gpuadmit::limit {
namespace {

// glibc exports no fstat() before 2.33.
bool describe(int fd, struct stat& about) { return syscall(SYS_fstat, fd, &about) == 0; }

// The keeper repairs the file's head, sends a descriptor, and looks at `attached`.
int connect_to_keeper(int flags) {
  sockaddr_un address{.sun_family = AF_UNIX};
  std::strncpy(address.sun_path + 1, environment().socket, sizeof(address.sun_path) - 2);
  const auto size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 +
                                           std::strlen(address.sun_path + 1));
  const int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | flags, 0);
  const timeval timeout{.tv_sec = 5};
  for (const int option : {SO_SNDTIMEO, SO_RCVTIMEO}) {
    setsockopt(fd, SOL_SOCKET, option, &timeout, sizeof(timeout));
  }
  std::ignore = TEMP_FAILURE_RETRY(connect(fd, reinterpret_cast<sockaddr*>(&address), size));
  return fd;
}

int receive_from_keeper() {
  const int keeper = connect_to_keeper(0);
  char byte = 0;
  iovec data{&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr message{.msg_iov = &data,
                 .msg_iovlen = 1,
                 .msg_control = control.data(),
                 .msg_controllen = control.size()};
  int fd = -1;
  if (TEMP_FAILURE_RETRY(recvmsg(keeper, &message, MSG_CMSG_CLOEXEC)) == 1 &&
      CMSG_FIRSTHDR(&message) != nullptr) {
    std::memcpy(&fd, CMSG_DATA(CMSG_FIRSTHDR(&message)), sizeof(fd));
  }
  close(keeper);
  return fd;
}

// Closes `fd`, and returns a copy if it is this grant's file. The copy does not take the place of
// a closed standard stream, or the program would print into the counters.
int if_ours(int fd) {
  struct stat about {};
  std::array<Cell, 2> head{};
  const bool is_ours = describe(fd, about) && about.st_size == sizeof(CounterFile) &&
                       pread(fd, static_cast<void*>(&head), sizeof(head), 0) == sizeof(head) &&
                       head[0].load() == environment().identity && head[1].load();
  const int copy = is_ours ? fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1) : -1;
  close(fd);
  return copy;
}

// Each call gives an open file description of its own, and so locks of its own.
int open_file() {
  const int fd = if_ours(::open(environment().path, O_RDWR | O_CLOEXEC | O_NONBLOCK | O_NOCTTY));
  return fd >= 0 ? fd : if_ours(receive_from_keeper());
}

CounterFile* map(int fd) {
  void* mapped = mmap(nullptr, sizeof(CounterFile), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  if (mapped == MAP_FAILED) {
    return nullptr;
  }
  madvise(mapped, sizeof(CounterFile), MADV_DONTFORK);
  return static_cast<CounterFile*>(mapped);
}

bool set_lock(int fd, short type, std::size_t slot) {
  struct flock lock {
    .l_type = type, .l_whence = SEEK_SET, .l_start = static_cast<off_t>(slot), .l_len = 1
  };
  return fcntl(fd, F_OFD_SETLK, &lock) == 0;
}

}  // namespace

// The program may have closed it, and opened a file of its own under that number.
bool Counters::has_descriptor() const {
  struct stat now {};
  return describe(descriptor_, now) && now.st_dev == about_.st_dev && now.st_ino == about_.st_ino;
}

bool Counters::open() {
  if (file_ == nullptr) {
    descriptor_ = has_descriptor() ? descriptor_ : open_file();
    file_ = describe(descriptor_, about_) ? map(descriptor_) : nullptr;
  }
  return file_ != nullptr;
}

// The lock lasts as long as a mapping of its description. So it ends exactly when the process dies
// or execs, whatever descriptors the program closes or its children inherit.
bool Counters::take_slot() {
  if (slot_ < kSlots || !open()) {
    return slot_ < kSlots;
  }
  const int fd = open_file();
  std::size_t slot = 0;
  while (fd >= 0 && slot < kSlots && !set_lock(fd, F_WRLCK, slot)) {
    ++slot;
  }
  if (slot < kSlots && map(fd) != nullptr) {
    slot_ = slot;
    for (std::size_t gpu = 0; gpu < environment().gpu_count; ++gpu) {
      set(gpu, 0);
    }
    limit();
    file_->slots_end.raise(slot + 1);
    file_->attached.store(1);
    close(connect_to_keeper(SOCK_NONBLOCK));
  }
  close(fd);
  return slot_ < kSlots;
}

void Counters::abandon() {
  if (has_descriptor()) {
    close(descriptor_);
  }
  *this = {};
}

Bytes Counters::limit() { return limit_ = file_->limit.load().value_or(limit_); }

std::size_t Counters::slots_end() const {
  return std::min<std::size_t>(file_->slots_end.load().value_or(kSlots), kSlots);
}

Bytes Counters::used_by_others(std::size_t gpu) const {
  Bytes sum = 0;
  for (std::size_t slot = 0, end = slots_end(); slot < end; ++slot) {
    sum += slot == slot_ ? 0 : file_->used[gpu][slot].load().value_or(Cell::kMost);
  }
  return sum;
}

// The lock keeps a newcomer from taking the slot while it is cleared. It is a shared one, so that
// two who clear the same slot do not take each other for its owner.
void Counters::clear_dead_slots(std::size_t gpu) {
  if (!has_descriptor()) {
    descriptor_ = open_file();
  }
  for (std::size_t slot = 0, end = slots_end(); slot < end; ++slot) {
    if (Cell& used = file_->used[gpu][slot];
        used.load() != 0 && set_lock(descriptor_, F_RDLCK, slot)) {
      used.store(0);
      set_lock(descriptor_, F_UNLCK, slot);
    }
  }
}

// Of several processes that raise their counts at once, one increments `raises`, and the others
// see that and try again.
bool Counters::raise(std::size_t gpu, Bytes before, Bytes after) {
  while (true) {
    std::uint64_t raises = file_->raises;
    const bool fits = saturating_add(used_by_others(gpu), after) <= limit();
    if (fits) {
      set(gpu, after);
      if (file_->raises.compare_exchange_strong(raises, raises + 1)) {
        return true;
      }
    }
    set(gpu, before);
    if (!fits) {
      return false;
    }
  }
}

}  // namespace gpuadmit::limit
