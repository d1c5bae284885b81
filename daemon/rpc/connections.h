// Accepts connections on a thread of its own, and remembers who is on each.
//
// A call finds its caller by the descriptor number in gRPC's name for its peer, and gRPC never says
// when it closes a descriptor. So that an old call cannot get the identity of a new connection,
// numbers are handed out in rotation, and none is reused until a second after it was seen closed.
#pragma once

#include <sys/types.h>

#include <map>

#include "daemon/base/loop.h"
#include "daemon/process/caller.h"
#include "daemon/rpc/usage_limit.h"

namespace gpuadmit::daemon {

// Its methods may be called from any thread.
class Connections {
 public:
  explicit Connections(const CurrentSettings& settings);

  // `adopt` is given each new descriptor, and owns it from then on.
  void start(os::Fd listener, std::function<void(int)> adopt);
  // Once this has returned, `adopt` is not called again.
  void stop_accepting();
  // Cuts every connection that is still open.
  void hang_up();

  // `peer` is what gRPC calls the connection. An error says why the connection is not served.
  Result<std::shared_ptr<const Caller>> caller(std::string_view peer) const;

 private:
  struct Connection {
    std::shared_ptr<const Caller> caller;
    // With this, it is kept only long enough to be told why it is not served.
    std::optional<Error> rejection;
    Instant opened = now();
    std::optional<Instant> closed;
    ino_t inode = 0;
    std::string relay_name;
    std::unique_ptr<Loop::Watch> relay;
  };

  void listen();
  void accept_one();
  os::Fd renumber(const os::Fd& socket);
  void admit(os::Fd socket, Caller caller);
  void sweep();

  const CurrentSettings& settings_;
  const bool needs_relay_;
  // gRPC's descriptors get the numbers from first_number_ on, and the relays' those above them.
  const int first_number_;
  const int number_count_;
  int next_offset_ = 0;
  UsageLimit limit_{"connections"};
  int rejected_count_ = 0;
  // One user may have half of the numbers, open or closed, so that a client that reconnects in a
  // loop cannot make them all wait for reuse.
  std::map<std::uint32_t, int> numbers_by_uid_;
  Instant swept_at_;

  Loop loop_;
  os::Fd listener_;
  std::function<void(int)> adopt_;
  std::unique_ptr<Loop::Watch> watch_;
  std::unique_ptr<Loop::Timer> retry_timer_ = loop_.timer([this] { listen(); });
  std::unique_ptr<Loop::Timer> sweep_timer_ = loop_.timer([this] { sweep(); });

  mutable std::mutex mutex_;  // for changes to connections_, and for reading it on other threads
  std::map<int, Connection> connections_;
  LoopThread thread_{loop_};
};

}  // namespace gpuadmit::daemon
