#include "client/cli/run/limit_server.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "client/connection.h"
#include "core/base/check.h"
#include "core/device/selector.h"
#include "os/procfs.h"
#include "os/unix_socket.h"

namespace gpuadmit::cli {
namespace {

constexpr int kRepairIntervalMs = 1000;

// It has no name that a cleaner could remove. Sealed, it cannot be cut short either, which would
// kill every process that has it mapped.
Result<os::Fd> make_file() {
  os::Fd file(memfd_create("gpuadmit-limit", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!file || ftruncate(file.get(), sizeof(limit::CounterFile)) != 0 ||
      fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    return os::system_error("cannot make the counter file");
  }
  return file;
}

// The command may have become another user, as in a container's entry point.
bool may_have_file(const ucred& peer) {
  if (peer.uid == geteuid()) {
    return true;
  }
  const auto process = os::read_stat(static_cast<std::uint32_t>(peer.pid));
  return process &&
         std::ranges::count(os::ancestors_of(*process), static_cast<std::uint32_t>(getpid()),
                            &core::ProcessId::pid) > 0;
}

}  // namespace

Result<std::unique_ptr<LimitServer>> LimitServer::create(const v1::Grant& grant) {
  auto server = std::make_unique<LimitServer>();
  const std::string name = "gpuadmit-limit-" + detail::random_request_id();
  GPUADMIT_ASSIGN(server->file_, make_file());
  // It is within reach of sandboxes that have their own files, users and pids.
  GPUADMIT_ASSIGN(server->listener_, os::listen_on_abstract(name));
  void* mapped = mmap(nullptr, sizeof(limit::CounterFile), PROT_READ | PROT_WRITE, MAP_SHARED,
                      server->file_.get(), 0);
  if (mapped == MAP_FAILED) {
    return os::system_error("cannot map the counter file");
  }
  server->counters_ = static_cast<limit::CounterFile*>(mapped);
  server->counters_->slots_end.store(0);
  server->counters_->refused.store(0);
  server->variable_ = cat(grant.id(), ",", name, ",/proc/", os::read_link("/proc/self"), "/fd/",
                          server->file_.get());
  std::size_t gpu = 0;
  for (const v1::GrantDevice& device : grant.devices()) {
    if (gpu == limit::kMostGpus || !core::is_uuid(device.uuid())) {
      return invalid("a limit covers at most ", limit::kMostGpus,
                     " GPUs, and only those that have a UUID, so not GPU ", device.device_ordinal(),
                     "; use --no-enforce");
    }
    server->variable_ += "," + device.uuid();
    for (limit::Cell& used : server->counters_->used.at(gpu++)) {
      used.store(0);
    }
  }
  server->set_limit(grant.bytes());
  return server;
}

LimitServer::~LimitServer() {
  if (counters_ != nullptr) {
    munmap(counters_, sizeof(limit::CounterFile));
  }
}

void LimitServer::set_limit(Bytes bytes) {
  {
    const std::scoped_lock lock(mutex_);
    limit_ = bytes;
  }
  repair();
}

Bytes LimitServer::limit() {
  const std::scoped_lock lock(mutex_);
  return limit_;
}

bool LimitServer::attached() {
  const std::scoped_lock lock(mutex_);
  return attached_ = attached_ || counters_->attached.load() == 1;
}

// The command's processes can write to the file, so what they must not change is written again.
void LimitServer::repair() {
  const std::scoped_lock lock(mutex_);
  counters_->identity.store(limit::identity_of(variable_));
  counters_->limit.store(limit_);
}

// The file is opened anew for each, since locks belong to an open file description.
void LimitServer::hand_over(int caller) const {
  const Result<ucred> peer = os::peer_of(caller);
  if (!peer || !may_have_file(*peer)) {
    return;
  }
  const os::Fd copy(open(cat("/proc/self/fd/", file_.get()).c_str(), O_RDWR | O_CLOEXEC));
  const int fd = copy.get();
  char byte = 0;
  iovec data{&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(fd))> control{};
  const msghdr message{.msg_iov = &data,
                       .msg_iovlen = 1,
                       .msg_control = control.data(),
                       .msg_controllen = control.size()};
  cmsghdr* rights = CMSG_FIRSTHDR(&message);
  *rights = {.cmsg_len = CMSG_LEN(sizeof(fd)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
  std::memcpy(CMSG_DATA(rights), &fd, sizeof(fd));
  sendmsg(caller, &message, MSG_NOSIGNAL | MSG_DONTWAIT);
}

void LimitServer::serve(const std::stop_token& stop, const std::function<void()>& on_attached) {
  const std::stop_callback wake(stop, [this] { shutdown(listener_.get(), SHUT_RDWR); });
  for (bool has_told = false; !stop.stop_requested();) {
    pollfd calls{listener_.get(), POLLIN};
    poll(&calls, 1, kRepairIntervalMs);
    const os::Fd caller(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC));
    repair();
    if (caller) {
      hand_over(caller.get());
    }
    if (!has_told && attached()) {
      has_told = true;
      on_attached();
    }
  }
}

}  // namespace gpuadmit::cli
