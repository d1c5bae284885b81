// Accepts connections on a thread of its own, and remembers who is on each.
//
// gRPC tells a handler only its connection's descriptor number, and never says when it closes one.
// So that a late call can never get the identity of the next connection with its number, numbers
// are handed out in rotation, and each rests for a while after it has been seen closed.
#pragma once

#include <sys/types.h>

#include <map>
#include <thread>

#include "daemon/base/loop.h"
#include "daemon/process/caller.h"
#include "daemon/rpc/tally.h"

namespace gpuadmit::daemon {

class Connections {
 public:
  explicit Connections(const Settings& settings);
  ~Connections() { stop(); }

  // `adopt` is given each new descriptor, and owns it from then on.
  void start(os::Fd listener, std::function<void(int)> adopt);
  void stop();
  // Cuts every connection that is still open. Only after stop().
  void hang_up() const;

  // From any thread. `peer` is gRPC's "fd:N". An error says why the connection is not served.
  Result<std::shared_ptr<const Caller>> caller(std::string_view peer) const;

 private:
  struct Connection {
    std::shared_ptr<const Caller> caller;
    ino_t inode = 0;
    // It is kept only long enough to be told why it is not served.
    std::optional<Error> turned_away;
    Instant since;
    std::optional<Instant> closed;
  };

  void listen();
  void accept_one();
  os::Fd renumber(const os::Fd& socket);
  void admit(os::Fd socket, Caller caller);
  void sweep();

  const std::optional<std::uint32_t> admin_gid_;
  const int end_number_;
  const int first_number_;
  int next_number_;
  Tally tally_;
  std::uint32_t turned_away_ = 0;
  // Open or resting. One user may have half, so that a client in a loop cannot rest them all.
  std::map<std::uint32_t, int> numbers_by_uid_;
  Instant swept_at_;

  Loop loop_;
  os::Fd listener_;
  std::function<void(int)> adopt_;
  std::unique_ptr<Loop::Watch> watch_;
  std::unique_ptr<Loop::Timer> pause_;
  std::unique_ptr<Loop::Timer> sweeper_;
  std::thread thread_;

  mutable std::mutex mutex_;  // for changes to connections_, and for reading it on other threads
  std::map<int, Connection> connections_;
};

}  // namespace gpuadmit::daemon
