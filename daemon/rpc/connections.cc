#include "daemon/rpc/connections.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <algorithm>

#include "daemon/process/descriptors.h"
#include "os/unix_socket.h"

namespace gpuadmit::daemon {
namespace {

constexpr std::uint32_t kMostTurnedAway = 64;
constexpr Duration kRest = std::chrono::seconds(1);
constexpr Duration kPause{50};

ino_t inode_of(int fd) {
  struct stat about {};
  return fstat(fd, &about) == 0 && S_ISSOCK(about.st_mode) ? about.st_ino : 0;
}

// With few descriptors, one user must still be unable to take them all.
SharedLimit within(SharedLimit limit, int numbers) {
  const auto most = static_cast<std::uint32_t>(std::max(2, numbers / 2));
  return {std::min(limit.total, most), std::min(limit.per_user, most / 2)};
}

}  // namespace

// The lower half of the numbers stays for pidfds, the probe and the store.
Connections::Connections(const Settings& settings)
    : admin_gid_(settings.admin_gid),
      end_number_(descriptor_limit()),
      first_number_(end_number_ / 2),
      next_number_(first_number_),
      tally_("connections", within(settings.connections, end_number_ - first_number_)),
      pause_(loop_.timer([this] { listen(); })),
      sweeper_(loop_.timer([this] { sweep(); })) {}

void Connections::start(os::Fd listener, std::function<void(int)> adopt) {
  listener_ = std::move(listener);
  adopt_ = std::move(adopt);
  listen();
  thread_ = std::thread([this] { loop_.run(); });
}

void Connections::stop() {
  if (thread_.joinable()) {
    loop_.stop();
    thread_.join();
  }
}

void Connections::hang_up() const {
  for (const auto& [number, connection] : connections_) {
    if (inode_of(number) == connection.inode) {
      shutdown(number, SHUT_RDWR);
    }
  }
}

void Connections::listen() {
  if (os::Fd copy{fcntl(listener_.get(), F_DUPFD_CLOEXEC, 0)}) {
    watch_ = loop_.watch(std::move(copy), [this] { accept_one(); });
  } else {
    pause_->wake_by(now() + kPause);
  }
}

// A copy of the socket with the next number that is free and has rested.
os::Fd Connections::renumber(const os::Fd& socket) {
  for (int tried = first_number_; tried < end_number_; ++tried) {
    const int number = next_number_;
    next_number_ = number + 1 < end_number_ ? number + 1 : first_number_;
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
  const bool has_number = std::ssize(connections_) < end_number_ - first_number_;
  const os::Fd accepted(
      has_number ? accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC) : -1);
  if (!accepted) {
    if (!has_number || (errno != EAGAIN && errno != ECONNABORTED && errno != EINTR)) {
      watch_.reset();
      pause_->wake_by(now() + kPause);
      sweep();
    }
    return;
  }
  // A flood is dropped before /proc is read, so that the backlog moves. Only /proc tells whether
  // root's comes from a container.
  const auto peer = os::peer_of(accepted.get());
  const std::uint32_t uid = peer ? peer->uid : 0;
  const auto own = numbers_by_uid_.find(uid);
  const bool floods =
      own != numbers_by_uid_.end() && own->second >= (end_number_ - first_number_) / 2;
  if (floods && uid != 0) {
    return;
  }
  auto caller = identify_peer(accepted.get(), admin_gid_);
  if (os::Fd socket = caller && (!floods || caller->admin) ? renumber(accepted) : os::Fd()) {
    admit(std::move(socket), *std::move(caller));
  }
}

void Connections::admit(os::Fd socket, Caller caller) {
  Status counted = tally_.take(caller);
  // A sweep takes a system call for each connection, so a flood may not cause one each time.
  if (!counted && now() - swept_at_ > connections_.size() * std::chrono::microseconds(10)) {
    sweep();
    counted = tally_.take(caller);
  }
  const auto room = static_cast<std::uint32_t>(end_number_ - first_number_) / 4;
  if (!counted && turned_away_ >= std::min(kMostTurnedAway, room)) {
    return;
  }
  turned_away_ += counted ? 0U : 1U;
  ++numbers_by_uid_[caller.owner.uid];
  {
    const std::scoped_lock lock(mutex_);
    connections_[socket.get()] = {std::make_shared<const Caller>(std::move(caller)),
                                  inode_of(socket.get()),
                                  counted ? std::nullopt : std::optional(counted.error()), now()};
  }
  adopt_(socket.release());
  sweeper_->wake_by(now() + kRest);
}

void Connections::sweep() {
  swept_at_ = now();
  bool is_busy = false;
  for (auto entry = connections_.begin(); entry != connections_.end();) {
    auto& [number, connection] = *entry;
    const bool is_open = !connection.closed && inode_of(number) == connection.inode;
    if (is_open && connection.turned_away && swept_at_ - connection.since >= kRest) {
      shutdown(number, SHUT_RDWR);
    }
    if (!is_open && !connection.closed) {
      connection.closed = swept_at_;
      if (connection.turned_away) {
        --turned_away_;
      } else {
        tally_.give_back(*connection.caller);
      }
    }
    if (connection.closed && swept_at_ - *connection.closed >= kRest) {
      if (const std::uint32_t uid = connection.caller->owner.uid; --numbers_by_uid_[uid] == 0) {
        numbers_by_uid_.erase(uid);
      }
      const std::scoped_lock lock(mutex_);
      entry = connections_.erase(entry);
    } else {
      is_busy = is_busy || !is_open || connection.turned_away;
      ++entry;
    }
  }
  if (is_busy) {
    sweeper_->wake_by(swept_at_ + kRest);
  }
}

Result<std::shared_ptr<const Caller>> Connections::caller(std::string_view peer) const {
  const auto number = peer.starts_with("fd:") ? parse_integer<int>(peer.substr(3)) : std::nullopt;
  const std::scoped_lock lock(mutex_);
  const auto found = connections_.find(number.value_or(-1));
  if (found == connections_.end()) {
    return failure(ErrorCode::kCancelled, "the connection has closed");
  }
  if (const auto& why = found->second.turned_away) {
    return *why;
  }
  return found->second.caller;
}

}  // namespace gpuadmit::daemon
