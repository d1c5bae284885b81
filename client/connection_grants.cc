// The calls that last: acquiring a grant, growing it, renewing its lease and watching it.
#include <unistd.h>

#include <atomic>
#include <random>
#include <thread>

#include "client/call_try.h"
#include "client/requests.h"
#include "os/sleep.h"
#include "proto/convert.h"

namespace gpuadmit::detail {
namespace {

constexpr Duration kWithdrawalLimit = std::chrono::seconds(2);

// What is left of a call's wait, for each of its tries.
class Wait {
 public:
  explicit Wait(std::uint64_t ms) : length_(clamp_span(ms)) {}

  // Above 0 if the call waits at all, so that it is still told that its wait is over.
  [[nodiscard]] Duration left() const {
    return std::max(std::chrono::ceil<Duration>(end_ - Clock::now()),
                    std::min(length_, Duration(1)));
  }
  [[nodiscard]] std::uint64_t left_ms() const { return static_cast<std::uint64_t>(left().count()); }

 private:
  Duration length_;
  Clock::time_point end_ = Clock::now() + length_;
};

v1::Refusal ended_at_gate(const v1::Grant& grant, const v1::Ending& ending) {
  v1::Refusal refusal;
  refusal.set_reason(v1::Refusal::GRANT_ENDED);
  *refusal.mutable_ending() = ending;
  refusal.set_message(cat("grant ", grant.id(), " ended at the start gate: ", ending.message()));
  return refusal;
}

}  // namespace

std::string random_request_id() {
  // Forked children inherit the prefix and the count, so the pid is part of the id.
  static const std::string prefix = [] {
    std::random_device random;
    std::string digits(20, '0');
    for (char& digit : digits) {
      digit = "0123456789abcdefghjkmnpqrstvwxyz"[random() % 32];
    }
    return digits;
  }();
  static std::atomic<std::uint64_t> count{0};
  return cat(prefix, "-", getpid(), "-", ++count);
}

Result<v1::AcquireResponse> Connection::acquire(v1::AcquireRequest request,
                                                const std::stop_token& stop,
                                                bool wait_covers_gate) {
  if (stop.stop_requested()) {
    return cancelled();
  }
  const bool id_is_ours = request.request_id().empty();
  if (id_is_ours && !request.dry_run()) {
    request.set_request_id(random_request_id());
  }
  const Wait wait(request.wait_ms());
  v1::AcquireResponse response;
  v1::ReleaseRequest withdrawal;
  withdrawal.set_request_id(request.request_id());
  std::stop_source hanging_up;
  // The daemon may be away for the rest of the wait.
  CallOptions options{hanging_up.get_token(), std::max(restart_wait_, wait.left())};
  bool was_sent = false;
  const auto try_once = [&](CallTry& attempt) {
    request.set_wait_ms(wait.left_ms());
    attempt.limit(Duration(request.wait_ms()));
    was_sent = true;
    const auto answered = attempt.stubs.admission.Acquire(&attempt.context, request, &response);
    options.restart_wait = std::max(restart_wait_, wait.left());
    return attempt.outcome(answered, response);
  };
  // Inside the daemon, a withdrawal can overtake a request that was cancelled on its way in, which
  // is then granted to nobody. So the call stays open, and is withdrawn until it is answered.
  const auto withdraw = [&, is_real = !request.dry_run()](const std::stop_token& answered) {
    const auto limit = Clock::now() + kWithdrawalLimit;
    const CallOptions once{.restart_wait = Duration::zero(), .answer_limit = kWithdrawalLimit};
    while (is_real && call(withdrawal, once) && Clock::now() < limit &&
           os::sleep_for(kFirstRetry, answered)) {
    }
    hanging_up.request_stop();
  };
  Status status = [&] {
    std::jthread withdrawer;
    const std::stop_callback on_stop(stop, [&] { withdrawer = std::jthread(withdraw); });
    return retry(options, try_once);
  }();
  if (stop.stop_requested()) {
    status = cancelled();
  }
  if (status && response.grant().has_pid() &&
      !(request.cgroup().empty() && request.pods().empty())) {
    status = failure(ErrorCode::kFailedPrecondition,
                     "the daemon is too old to bind a grant to a cgroup or a pod; upgrade it");
  }
  if (status && response.grant().gate() == v1::Grant::WAITING && !request.dry_run()) {
    status = pass_gate(response, wait_covers_gate ? wait.left() : kForever, stop);
  }
  const bool gives_up = stop.stop_requested() || response.has_grant();
  if (!status && was_sent && !request.dry_run() &&
      (gives_up || status.error().code == ErrorCode::kNoDaemon)) {
    // The grant may have been on its way.
    const CallOptions briefly{.restart_wait = kWithdrawalLimit, .answer_limit = kWithdrawalLimit};
    const bool withdrawn = gives_up && call(withdrawal, briefly);
    // A caller with an id of its own may repeat it, and a late release would end that grant.
    if (!withdrawn && id_is_ours) {
      release_eventually(withdrawal);
    }
  }
  GPUADMIT_TRY(status);
  return response;
}

Status Connection::pass_gate(v1::AcquireResponse& response, Duration limit,
                             const std::stop_token& stop) {
  const v1::Grant granted = response.grant();
  std::jthread renewer;
  if (granted.has_ttl_ms()) {
    renewer = std::jthread([&](const std::stop_token& done) { keep_renewing(granted, done); });
  }
  std::stop_source giving_up;
  const std::stop_callback on_stop(stop, [&] { giving_up.request_stop(); });
  const std::jthread timer([&](const std::stop_token& done) {
    os::sleep_for(limit, done);
    giving_up.request_stop();
  });
  const auto latest = watch(granted.id(), giving_up.get_token(), [](const v1::Grant& now) {
    return now.gate() != v1::Grant::WAITING || now.has_recall();
  });
  if (!latest) {
    const bool elapsed = giving_up.stop_requested() && !stop.stop_requested();
    return elapsed ? Status(Done{}) : latest.error();
  }
  if (latest->has_ending()) {
    *response.mutable_refusal() = ended_at_gate(granted, latest->ending());
  } else {
    *response.mutable_grant() = *latest;
    response.mutable_grant()->set_bound_to_caller(granted.bound_to_caller());
  }
  return Done{};
}

Status Connection::yield_at_gate(v1::AcquireResponse& response) {
  if (const v1::Grant grant = response.grant();
      grant.has_recall() && grant.gate() == v1::Grant::WAITING) {
    GPUADMIT_TRY(release(grant.id()));
    v1::Ending ending;
    ending.set_reason(v1::Ending::RELEASED);
    ending.set_message("it was recalled for " + describe(from_api(grant.recall().waiter())));
    *response.mutable_refusal() = ended_at_gate(grant, ending);
    response.mutable_refusal()->set_waiting_can_help(true);
  }
  return Done{};
}

Result<v1::ResizeResponse> Connection::call(v1::ResizeRequest request, const CallOptions& options) {
  const Wait wait(request.wait_ms());
  const Duration restart_wait = options.restart_wait.value_or(restart_wait_);
  CallOptions waiting{options.stop, std::max(restart_wait, wait.left()), options.answer_limit};
  v1::ResizeResponse response;
  GPUADMIT_TRY(retry(waiting, [&](CallTry& attempt) {
    request.set_wait_ms(wait.left_ms());
    attempt.limit(Duration(request.wait_ms()));
    const auto answered = attempt.stubs.admission.Resize(&attempt.context, request, &response);
    waiting.restart_wait = std::max(restart_wait, wait.left());
    return attempt.outcome(answered, response);
  }));
  return response;
}

Result<v1::ReleaseResponse> Connection::release(const std::string& grant_id,
                                                const CallOptions& options, bool may_linger,
                                                bool failed) {
  v1::ReleaseRequest request;
  request.set_linger(may_linger);
  request.set_failed(failed);
  request.set_grant_id(grant_id);
  auto response = call(request, options);
  if (!response && response.error().code == ErrorCode::kNoDaemon) {
    // The grant would otherwise stay until its process exits.
    release_eventually(request);
  }
  return response;
}

std::optional<Ending> Connection::keep_renewing(const v1::Grant& grant,
                                                const std::stop_token& stop) {
  v1::RenewRequest request;
  request.set_grant_id(grant.id());
  // A repeated request id can return a grant whose lease is nearly over.
  for (Duration left(grant.expires_in_ms());
       os::sleep_for(std::max(left / 3, Duration(1)), stop);) {
    const auto response = call(request, {stop, kForever});
    if (response && response->has_refusal()) {
      return ending_of(response->refusal());
    }
    if (!response && response.error().code == ErrorCode::kNotFound) {
      return Ending{.message = response.error().message};
    }
    left = Duration((response ? response->grant() : grant).ttl_ms());
  }
  return std::nullopt;
}

void Connection::release_eventually(const v1::ReleaseRequest& request) const {
  std::thread([socket = socket_, request] {
    Connection connection(socket, kForever);
    connection.has_connected_ = true;
    std::ignore = connection.call(request, {.answer_limit = kForever});
  }).detach();
}

Result<v1::Grant> Connection::watch(const std::string& grant_id, const std::stop_token& stop,
                                    const std::function<bool(const v1::Grant&)>& until) {
  v1::WatchGrantResponse response;
  v1::WatchGrantRequest request;
  request.set_grant_id(grant_id);
  const auto read_stream = [&](CallTry& attempt) -> Status {
    const auto reader = attempt.stubs.admission.WatchGrant(&attempt.context, request);
    while (reader->Read(&response)) {
      if ((until && until(response.grant())) || response.grant().has_ending()) {
        attempt.context.TryCancel();
        std::ignore = reader->Finish();
        return Done{};
      }
    }
    return attempt.outcome(reader->Finish());
  };
  while (true) {
    const Status status = retry({stop, kForever}, read_stream);
    if (status || status.error().code != ErrorCode::kLimitReached) {
      return status ? Result<v1::Grant>(response.grant()) : status.error();
    }
    // The daemon has its limit of calls, and may have room for this one later.
    if (!os::sleep_for(std::chrono::seconds(1), stop)) {
      return cancelled();
    }
  }
}

}  // namespace gpuadmit::detail
