// What a Grant shares with the threads that renew and watch it.
#pragma once

#include <unistd.h>

#include <list>
#include <thread>

#include "client/client.h"
#include "client/connection.h"
#include "client/requests.h"
#include "core/base/check.h"
#include "proto/convert.h"

namespace gpuadmit::detail {

struct GrantState : std::enable_shared_from_this<GrantState> {
  struct Worker {
    std::thread thread;
    std::shared_ptr<std::atomic<bool>> is_done;
  };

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

  // Renews the lease, if there is one, and watches a grant whose request lets it be recalled.
  void start_threads(const v1::Grant& grant) {
    const std::scoped_lock lock(mutex);
    if (grant.has_ttl_ms()) {
      in_background([this, grant](const std::stop_token& done) {
        if (const auto why = connection->keep_renewing(grant, done)) {
          revoke(*why);
        }
      });
    }
    if (grant.preemptible() || grant.has_max_time_ms() || grant.has_yield_when_idle_ms()) {
      watch();
    }
  }

  // Call with the mutex held. The thread keeps this alive, so a callback may destroy the Grant.
  void in_background(std::function<void(const std::stop_token&)> work) {
    // Each recall's callbacks get a thread, so those that have ended must not pile up.
    threads.remove_if([](Worker& one) {
      const bool is_done = *one.is_done;
      if (is_done) {
        one.thread.join();
      }
      return is_done;
    });
    const auto is_done = std::make_shared<std::atomic<bool>>(false);
    threads.push_back(
        {std::thread([self = shared_from_this(), work = std::move(work), is_done]() mutable {
           std::exchange(work, nullptr)(self->stop.get_token());
           *is_done = true;
         }),
         is_done});
  }

  // Call with the mutex held.
  template <class News>
  void call_back(std::vector<std::function<void(const News&)>> those, const News& news) {
    if (!those.empty()) {
      in_background([news, those = std::move(those)](const std::stop_token&) {
        for (const auto& callback : those) {
          callback(news);
        }
      });
    }
  }

  // Call with the mutex held.
  void watch() {
    if (ended || std::exchange(watched, true)) {
      return;
    }
    in_background([this](const std::stop_token& done) {
      const auto last = connection->watch(id, done, [this](const v1::Grant& now) {
        note_recall(now);
        return false;
      });
      revoke(last ? from_api(last->ending()) : Ending{.message = last.error().message});
    });
  }

  // The watch and the answers to calls overtake each other, and the count tells which is newer.
  void note_recall(const v1::Grant& grant) {
    const std::scoped_lock lock(mutex);
    if (ended || grant.has_ending() || grant.recall_count() < recall_count) {
      return;
    }
    const bool is_new = std::exchange(recall_count, grant.recall_count()) < grant.recall_count();
    if (const v1::Recall& asked = grant.recall(); !grant.has_recall()) {
      recall.reset();
    } else if (is_new) {
      Use waiter = from_api(asked.waiter());
      waiter.kind = UseKind::kGranted;
      recall = Recall{asked.keep_bytes(),
                      std::chrono::steady_clock::now() + clamp_span(asked.deadline_in_ms()),
                      std::move(waiter), asked.preempts()};
      call_back(recall_callbacks, *recall);
    }
  }

  void revoke(const Ending& why) {
    const std::scoped_lock lock(mutex);
    if (std::exchange(ended, true)) {
      return;
    }
    budget->close();
    revocation = why;
    call_back(std::exchange(revocation_callbacks, {}), why);
  }

  template <class Change>
  Result<Done, Failure> change(Change request, const CallOptions& options = {}) {
    request.set_grant_id(id);
    const auto response = connection->call(request, options);
    if (response && response->has_grant()) {
      note_recall(response->grant());
    }
    if (response && response->refusal().reason() == v1::Refusal::GRANT_ENDED) {
      revoke(ending_of(response->refusal()));
    }
    return granted(response);
  }

  // A resize to another size takes the place of a growth that waits.
  std::unique_lock<std::timed_mutex> lock_to_resize(Bytes to) {
    std::unique_lock turn(resizing, std::defer_lock);
    while (!turn.try_lock_for(std::chrono::milliseconds(2))) {
      const std::scoped_lock lock(mutex);
      if (growth && growth->first != to) {
        growth->second.request_stop();
      }
    }
    return turn;
  }

  Result<Done, Failure> grow(const v1::ResizeRequest& request, const std::stop_token& callers) {
    std::stop_source giving_up;
    const auto give_up = [&] { giving_up.request_stop(); };
    const std::stop_callback on_stop(callers, give_up);
    const std::stop_callback on_release(stop.get_token(), give_up);
    std::unique_lock lock(mutex);
    growth = {request.bytes(), giving_up};
    lock.unlock();
    auto done = change(request, {giving_up.get_token()});
    lock.lock();
    growth.reset();
    if (!done && done.error().code == ErrorCode::kCancelled && !callers.stop_requested() &&
        !ended) {
      v1::Refusal refusal;
      refusal.set_reason(v1::Refusal::WAIT_ELAPSED);
      refusal.set_waiting_can_help(true);
      refusal.set_message(cat("another resize of grant ", id, " took the place of this one"));
      return refused(refusal);
    }
    return done;
  }

  // After this no callback runs, and no lease is renewed.
  void stop_threads() {
    std::unique_lock lock(mutex);
    if (!std::exchange(ended, true)) {
      budget->close();
    }
    std::list<Worker> running = std::exchange(threads, {});
    // They are destroyed without the mutex, since what they have captured may use the Grant.
    const auto forgotten = std::exchange(recall_callbacks, {});
    lock.unlock();
    stop.request_stop();
    for (auto& [thread, is_done] : running) {
      thread.get_id() == std::this_thread::get_id() ? thread.detach() : thread.join();
    }
  }

  Status release(const CallOptions& options, bool may_linger) {
    stop_threads();
    if (!released) {
      GPUADMIT_TRY(connection->release(id, options, may_linger));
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
  std::timed_mutex resizing;

  std::mutex mutex;  // for the rest
  bool ended = false;
  bool watched = false;
  // The size that a waiting growth asks for, and how to end its wait.
  std::optional<std::pair<Bytes, std::stop_source>> growth;
  std::optional<Ending> revocation;
  std::vector<std::function<void(const Ending&)>> revocation_callbacks;
  std::optional<Recall> recall;
  std::uint64_t recall_count = 0;
  std::vector<std::function<void(const Recall&)>> recall_callbacks;
  std::list<Worker> threads;
};

}  // namespace gpuadmit::detail
