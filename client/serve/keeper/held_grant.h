// A keeper's grant while the engine runs: it offers it, shrinks it for sleep and grows it to wake.
#pragma once

#include <condition_variable>

#include "client/cli/console.h"
#include "client/client.h"
#include "client/serve/settings/orders.pb.h"

namespace gpuadmit::serve {

class HeldGrant {
 public:
  using SendReport = std::function<void(const Report&)>;

  // `request` is the one that got the grant. `stop` ends every wait.
  HeldGrant(cli::Console& console, const Start& start, AcquireRequest request, v1::Grant grant,
            bool is_enforced, std::stop_token stop, SendReport send);

  // On the thread that watches, with each state of the grant.
  void follow(const v1::Grant& now);

  // The rest is for one other thread. After a failure the engine must be stopped.
  Status start();
  void offer(const Order::Offer& offer);
  void say_busy();
  Status sleep(Bytes likely_kept);
  Status wake(const std::stop_token& giving_up);

 private:
  [[nodiscard]] detail::CallOptions without_limit() const { return {stop_, kForever}; }
  void set_idle(v1::SetIdleRequest request);
  Result<v1::ResizeResponse> resize(Bytes bytes, Duration wait, const std::stop_token& stop);
  Status shrink();
  Result<Bytes> measure_use();
  Result<bool> fits_elsewhere();
  void await_limit(Bytes bytes);

  cli::Console& console_;
  const Start& start_;
  const AcquireRequest request_;
  const v1::Grant grant_;
  const bool is_enforced_;
  const std::stop_token stop_;
  const SendReport send_;
  Bytes kept_ = 0;

  std::string recall_;  // tells the recall last reported from a new one: its count and its waiter
  std::mutex mutex_;
  std::condition_variable_any changed_;
  Bytes limit_ = 0;
};

// "grant 3-17, 20.0 GiB on GPU 0"
Report granted_report(const v1::Grant& grant);

}  // namespace gpuadmit::serve
