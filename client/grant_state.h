// What a Grant shares with the threads that renew and watch it.
#pragma once

#include <unistd.h>

#include <thread>

#include "client/client.h"
#include "client/connection.h"
#include "client/requests.h"
#include "core/base/check.h"

namespace gpuadmit::detail {

struct GrantState : std::enable_shared_from_this<GrantState> {
  GrantState(std::shared_ptr<Connection> shared, const v1::Grant& grant)
      : connection(std::move(shared)),
        id(grant.id()),
        bytes(grant.bytes()),
        budget(new Budget(grant.bytes())) {
    for (const v1::GrantDevice& device : grant.devices()) {
      devices.push_back({device.uuid(), device.device_ordinal(), device.lane(),
                         device.device_health_generation(), device.visible_bytes()});
    }
  }
  GrantState(const GrantState&) = delete;
  GrantState& operator=(const GrantState&) = delete;
  ~GrantState() { budget->abandon(bytes); }

  // Call with the mutex held. The thread keeps this alive, so a callback may destroy the Grant.
  void in_background(std::function<void(const std::stop_token&)> work) {
    threads.emplace_back(
        [self = shared_from_this(), work = std::move(work)] { work(self->stop.get_token()); });
  }

  void revoke(const Ending& why) {
    const std::scoped_lock lock(mutex);
    if (std::exchange(ended, true)) {
      return;
    }
    budget->close();
    revocation = why;
    if (!callbacks.empty()) {
      in_background([why, waiting = std::exchange(callbacks, {})](const std::stop_token&) {
        for (const auto& callback : waiting) {
          callback(why);
        }
      });
    }
  }

  template <class Change>
  Result<Done, Failure> change(Change request) {
    request.set_grant_id(id);
    const auto response = connection->call(request);
    if (response && response->refusal().reason() == v1::Refusal::GRANT_ENDED) {
      revoke(ending_of(response->refusal()));
    }
    return granted(response);
  }

  // After this no callback runs, and no lease is renewed.
  void stop_threads() {
    std::unique_lock lock(mutex);
    if (!std::exchange(ended, true)) {
      budget->close();
    }
    std::vector<std::thread> running = std::exchange(threads, {});
    lock.unlock();
    stop.request_stop();
    for (std::thread& thread : running) {
      thread.get_id() == std::this_thread::get_id() ? thread.detach() : thread.join();
    }
  }

  Status release(const CallOptions& options) {
    stop_threads();
    if (!released) {
      GPUADMIT_TRY(connection->release(id, options));
      released = true;
    }
    return Done{};
  }

  const std::shared_ptr<Connection> connection;
  const pid_t process = getpid();
  const std::string id;
  std::vector<GrantDevice> devices;
  std::atomic<Bytes> bytes;
  Budget* const budget;
  std::atomic<bool> released{false};
  std::stop_source stop;
  std::mutex resizing;

  std::mutex mutex;  // for the rest
  bool ended = false;
  bool watched = false;
  std::optional<Ending> revocation;
  std::vector<std::function<void(const Ending&)>> callbacks;
  std::vector<std::thread> threads;
};

}  // namespace gpuadmit::detail
