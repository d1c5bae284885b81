#include "daemon/rpc/connections.h"

#include <fcntl.h>
#include <grpcpp/grpcpp.h>
#include <sys/stat.h>

#include <cstring>
#include <future>
#include <random>

#include "daemon/process/descriptors.h"
#include "daemon/rpc/socket_relay.h"
#include "os/unix_socket.h"

namespace gpuadmit::daemon {
namespace {

constexpr int kMostRejected = 64;
constexpr Duration kReuseDelay = std::chrono::seconds(1);
constexpr Duration kRejectedLifetime = std::chrono::seconds(1);
constexpr Duration kRetryDelay{50};

ino_t inode_of(int fd) {
  struct stat about {};
  return fstat(fd, &about) == 0 && S_ISSOCK(about.st_mode) ? about.st_ino : 0;
}

// With few descriptors, one user must still be unable to take them all.
SharedLimit within(SharedLimit limit, int numbers) {
  const auto most = static_cast<std::uint32_t>(std::max(2, numbers / 2));
  return {std::min(limit.total, most), std::min(limit.per_user, most / 2)};
}

// It is random so that no other process can take it first, and so that it is never used twice.
std::string relay_name_for(int number) {
  std::random_device random;
  return cat("gpuadmitd-", random(), "-", random(), "-", number);
}

}  // namespace

// Up to 1.62, gRPC calls a peer "fd:N". Later releases give its address, which takes a relay.
// The lower half of the descriptor numbers stays for pidfds, the probe and the store.
Connections::Connections(const CurrentSettings& settings)
    : settings_(settings),
      needs_relay_(strverscmp(grpc::Version().c_str(), "1.63") >= 0),
      first_number_(descriptor_limit() / 2),
      number_count_(first_number_ / (needs_relay_ ? 3 : 1)) {}

void Connections::start(os::Fd listener, std::function<void(int)> adopt) {
  listener_ = std::move(listener);
  adopt_ = std::move(adopt);
  loop_.post([this] { listen(); });
}

void Connections::stop_accepting() {
  const auto stopped = std::make_shared<std::promise<void>>();
  loop_.post([this, stopped] {
    watch_.reset();
    retry_timer_.reset();
    stopped->set_value();
  });
  stopped->get_future().wait();
}

void Connections::hang_up() {
  loop_.post([this] {
    for (const auto& [number, connection] : connections_) {
      if (inode_of(number) == connection.inode) {
        shutdown(number, SHUT_RDWR);
      }
    }
  });
}

void Connections::listen() {
  if (os::Fd copy{fcntl(listener_.get(), F_DUPFD_CLOEXEC, 0)}) {
    watch_ = loop_.watch(std::move(copy), [this] { accept_one(); });
  } else {
    retry_timer_->wake_by(now() + kRetryDelay);
  }
}

// A copy of the socket with the next number that may be used.
os::Fd Connections::renumber(const os::Fd& socket) {
  for (int tried = 0; tried < number_count_; ++tried) {
    const int number = first_number_ + next_offset_;
    next_offset_ = (next_offset_ + 1) % number_count_;
    if (!connections_.contains(number)) {
      if (os::Fd copy(fcntl(socket.get(), F_DUPFD_CLOEXEC, number)); copy.get() == number) {
        return copy;
      }
    }
  }
  return {};
}

void Connections::accept_one() {
  // A connection stays in the backlog while there is no descriptor for it.
  const bool has_number = std::ssize(connections_) < number_count_;
  const os::Fd accepted(
      has_number ? accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC) : -1);
  if (!accepted) {
    if (!has_number || (errno != EAGAIN && errno != ECONNABORTED && errno != EINTR)) {
      watch_.reset();
      retry_timer_->wake_by(now() + kRetryDelay);
      sweep();
    }
    return;
  }
  // A flood is dropped before /proc is read, so that the backlog moves. Root's is not, because only
  // /proc tells an admin from root in a container.
  const auto peer = os::peer_of(accepted.get());
  const std::uint32_t uid = peer ? peer->uid : 0;
  const auto own = numbers_by_uid_.find(uid);
  const bool floods = own != numbers_by_uid_.end() && own->second >= number_count_ / 2;
  if (floods && uid != 0) {
    return;
  }
  auto caller = identify_peer(accepted.get(), settings_.read()->admin_gid);
  if (os::Fd socket = caller && (!floods || caller->admin) ? renumber(accepted) : os::Fd()) {
    admit(std::move(socket), *std::move(caller));
  }
}

void Connections::admit(os::Fd socket, Caller caller) {
  Connection connection;
  if (needs_relay_) {
    connection.relay_name = relay_name_for(socket.get());
    connection.relay =
        insert_relay(loop_, socket, connection.relay_name, first_number_ + number_count_);
    if (!connection.relay) {
      return;
    }
  }
  const SharedLimit most = within(settings_.read()->connections, number_count_);
  Status counted = limit_.take(caller, most);
  // A sweep takes a system call for each connection, so a flood may not cause one each time.
  if (!counted && now() - swept_at_ > connections_.size() * std::chrono::microseconds(10)) {
    sweep();
    counted = limit_.take(caller, most);
  }
  if (!counted) {
    if (rejected_count_ >= std::min(kMostRejected, number_count_ / 4)) {
      return;
    }
    ++rejected_count_;
    connection.rejection = counted.error();
  }
  ++numbers_by_uid_[caller.owner.uid];
  connection.caller = std::make_shared<const Caller>(std::move(caller));
  connection.inode = inode_of(socket.get());
  {
    const std::scoped_lock lock(mutex_);
    connections_[socket.get()] = std::move(connection);
  }
  adopt_(socket.release());
  sweep_timer_->wake_by(now() + kRejectedLifetime);
}

// Notes which connections gRPC has closed, frees their numbers in time, and cuts the rejected ones.
void Connections::sweep() {
  swept_at_ = now();
  for (auto entry = connections_.begin(); entry != connections_.end();) {
    auto& [number, connection] = *entry;
    const bool is_open = !connection.closed && inode_of(number) == connection.inode;
    if (is_open && connection.rejection && swept_at_ - connection.opened >= kRejectedLifetime) {
      shutdown(number, SHUT_RDWR);
    }
    if (!is_open && !connection.closed) {
      connection.closed = swept_at_;
      if (connection.rejection) {
        --rejected_count_;
      } else {
        limit_.give_back(*connection.caller);
      }
    }
    if (connection.closed && swept_at_ - *connection.closed >= kReuseDelay) {
      if (const std::uint32_t uid = connection.caller->owner.uid; --numbers_by_uid_[uid] == 0) {
        numbers_by_uid_.erase(uid);
      }
      const std::scoped_lock lock(mutex_);
      entry = connections_.erase(entry);
      continue;
    }
    if (!is_open || connection.rejection) {
      sweep_timer_->wake_by(swept_at_ + kReuseDelay);
    }
    ++entry;
  }
}

Result<std::shared_ptr<const Caller>> Connections::caller(std::string_view peer) const {
  const auto number = parse_integer<int>(peer.substr(peer.find_last_of(":-") + 1));
  const std::scoped_lock lock(mutex_);
  const auto found = connections_.find(number.value_or(-1));
  // A client chooses its own address, so one that merely ends in the number is not enough.
  if (found == connections_.end() ||
      (!peer.starts_with("fd:") && peer != "unix-abstract:" + found->second.relay_name)) {
    return failure(ErrorCode::kCancelled, "the connection has closed");
  }
  if (const auto& why = found->second.rejection) {
    return *why;
  }
  const std::shared_ptr<const Caller>& caller = found->second.caller;
  // A reload may have changed the admin_group since it connected.
  if (caller->is_admin_under(settings_.read()->admin_gid) != caller->admin) {
    return std::make_shared<const Caller>(Caller{caller->owner, !caller->admin, caller->process});
  }
  return caller;
}

}  // namespace gpuadmit::daemon
