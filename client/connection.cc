#include "client/connection.h"

#include <grpcpp/client_context.h>
#include <grpcpp/create_channel_posix.h>
#include <unistd.h>

#include <atomic>
#include <random>
#include <thread>

#include "core/check.h"
#include "gpuadmit/v1/admission.grpc.pb.h"
#include "gpuadmit/v1/devices.grpc.pb.h"
#include "os/paths.h"
#include "os/sleep.h"
#include "os/unix_socket.h"
#include "proto/codes.h"

namespace gpuadmit::detail {
namespace {

using Clock = std::chrono::steady_clock;

constexpr Duration kWithdrawalLimit = std::chrono::seconds(2);
constexpr Duration kFirstRetry{2};
constexpr Duration kSlowestRetry{100};

// The process in which gRPC has started its threads.
std::atomic<pid_t> grpc_process{0};

Error cancelled() { return failure(ErrorCode::kCancelled, "the call was cancelled"); }

}  // namespace

Status check_not_forked() {
  if (const pid_t owner = grpc_process; owner != 0 && owner != getpid()) {
    return failure(ErrorCode::kFailedPrecondition,
                   "gRPC cannot be used in a forked child once its ",
                   "parent has used it; exec first, or acquire only in the children");
  }
  return Done{};
}

std::string random_request_id() {
  // The children of a process that found no daemon share its prefix and its count.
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

struct Connection::Stubs {
  v1::Admission::Stub admission;
  v1::Devices::Stub devices;
};

struct Connection::Attempt {
  Stubs& stubs;
  const std::string& socket;
  const CallOptions& options;
  grpc::ClientContext context;
  bool timed_out = false;

  void limit(Duration wait) {
    if (wait < kForever / 2) {
      context.set_deadline(std::chrono::system_clock::now() + wait + options.answer_limit);
    }
  }
  Status outcome(const grpc::Status& status) {
    if (status.ok()) {
      return Done{};
    }
    timed_out = status.error_code() == grpc::DEADLINE_EXCEEDED;
    // Our own cancelling is noticed before this. Any other comes from a daemon that stops.
    if (timed_out || status.error_code() == grpc::UNAVAILABLE ||
        status.error_code() == grpc::CANCELLED) {
      return failure(ErrorCode::kNoDaemon, "the daemon at ", printable(socket), " does not answer");
    }
    return failure(error_code(status.error_code()), printable(status.error_message()));
  }
  template <class Response>
  Status outcome(const grpc::Status& status, const Response& response) {
    if constexpr (requires { response.refusal(); }) {
      if (status.ok() && response.refusal().reason() == v1::Refusal::CLOSING) {
        return failure(ErrorCode::kNoDaemon, "the daemon at ", printable(socket), " has stopped");
      }
    }
    return outcome(status);
  }
};

Connection::Connection(const std::string& socket, Duration patience)
    : socket_(os::absolute(os::find_socket(socket))), patience_(patience) {}

// gRPC is handed a socket that is already connected. Its own connecting hides the cause of a
// failure, and backs off for seconds.
Result<std::shared_ptr<Connection::Stubs>> Connection::connect() {
  GPUADMIT_TRY(check_not_forked());
  const std::scoped_lock lock(mutex_);
  if (!stubs_) {
    GPUADMIT_TRY(os::check_socket_path(socket_));
    auto fd = os::connect_to(socket_);
    if (!fd) {
      return failure(ErrorCode::kNoDaemon, "no daemon at ", fd.error().message,
                     "; start gpuadmitd, or name its socket with --socket or GPUADMIT_SOCKET");
    }
    grpc_process = getpid();
    grpc::ChannelArguments arguments;
    arguments.SetString(GRPC_ARG_DEFAULT_AUTHORITY, "localhost");
    arguments.SetInt(GRPC_ARG_HTTP2_BDP_PROBE, 0);
    arguments.SetMaxReceiveMessageSize(64 * kMiB);
    const auto channel =
        grpc::CreateCustomInsecureChannelFromFd("gpuadmitd", fd->release(), arguments);
    // In a forked child, closing would shut the parent's socket and wait for absent threads.
    stubs_.reset(new Stubs{{channel}, {channel}}, [](const Stubs* stubs) {
      if (check_not_forked()) {
        delete stubs;
      }
    });
    has_connected_ = true;
  }
  return stubs_;
}

Status Connection::persist(const CallOptions& options,
                           const std::function<Status(Attempt&)>& try_once) {
  std::optional<Clock::time_point> away_since;
  for (Duration pause = kFirstRetry;; pause = std::min(2 * pause, kSlowestRetry)) {
    const auto stubs = connect();
    Status status = stubs ? Status(Done{}) : stubs.error();
    if (stubs) {
      Attempt attempt{**stubs, socket_, options};
      const auto began = Clock::now();
      const std::stop_callback on_stop(options.stop, [&] { attempt.context.TryCancel(); });
      status = try_once(attempt);
      if (status || attempt.timed_out) {
        return status;
      }
      if (Clock::now() - began > std::chrono::seconds(1)) {
        away_since.reset();  // it was back for a while, so this is a new absence
      }
    }
    if (options.stop.stop_requested()) {
      return cancelled();
    }
    if (status.error().code != ErrorCode::kNoDaemon) {
      return status;
    }
    away_since = away_since.value_or(Clock::now());
    {
      const std::scoped_lock lock(mutex_);
      if (stubs && stubs_ == *stubs) {
        stubs_.reset();
      }
      if (!has_connected_ || Clock::now() - *away_since >= options.patience.value_or(patience_)) {
        return status;
      }
    }
    if (!os::sleep_for(pause, options.stop)) {
      return cancelled();
    }
  }
}

#define GPUADMIT_DEFINE(service, Method)                                                         \
  Result<v1::Method##Response> Connection::call(const v1::Method##Request& request,              \
                                                const CallOptions& options) {                    \
    v1::Method##Response response;                                                               \
    GPUADMIT_TRY(persist(options, [&](Attempt& attempt) {                                        \
      attempt.limit({});                                                                         \
      return attempt.outcome(attempt.stubs.service.Method(&attempt.context, request, &response), \
                             response);                                                          \
    }));                                                                                         \
    return response;                                                                             \
  }
GPUADMIT_PLAIN_METHODS(GPUADMIT_DEFINE)

Result<v1::AcquireResponse> Connection::acquire(v1::AcquireRequest request,
                                                const std::stop_token& stop) {
  if (!is_utf8(request.label()) || !is_utf8(request.request_id()) ||
      !std::all_of(request.devices().begin(), request.devices().end(), is_utf8)) {
    return invalid("label, request_id and devices must be UTF-8");
  }
  if (stop.stop_requested()) {
    return cancelled();
  }
  const bool id_is_ours = request.request_id().empty();
  if (id_is_ours && !request.dry_run()) {
    request.set_request_id(random_request_id());
  }
  const Duration wait(std::min(request.wait_ms(), static_cast<std::uint64_t>(kForever.count())));
  const auto deadline = Clock::now() + wait;
  v1::AcquireResponse response;
  const auto left = [&] {
    return std::max(std::chrono::ceil<Duration>(deadline - Clock::now()), Duration(1));
  };
  v1::ReleaseRequest withdrawal;
  withdrawal.set_request_id(request.request_id());
  std::stop_source hanging_up;
  // The daemon may be away for the rest of the wait.
  CallOptions options{hanging_up.get_token(), std::max(patience_, wait)};
  bool was_sent = false;
  const auto try_once = [&](Attempt& attempt) {
    if (wait > Duration::zero()) {
      request.set_wait_ms(static_cast<std::uint64_t>(left().count()));
    }
    attempt.limit(Duration(request.wait_ms()));
    was_sent = true;
    const auto answered = attempt.stubs.admission.Acquire(&attempt.context, request, &response);
    options.patience = std::max(patience_, left());
    return attempt.outcome(answered, response);
  };
  // Inside the daemon, a withdrawal can overtake a request that was cancelled on its way in, which
  // is then granted to nobody. So the call stays open, and is withdrawn until it is answered.
  const auto withdraw = [&, is_real = !request.dry_run()](const std::stop_token& answered) {
    const auto limit = Clock::now() + kWithdrawalLimit;
    const CallOptions once{.patience = Duration::zero(), .answer_limit = kWithdrawalLimit};
    while (is_real && call(withdrawal, once) && Clock::now() < limit &&
           os::sleep_for(kFirstRetry, answered)) {
    }
    hanging_up.request_stop();
  };
  Status status = [&] {
    std::jthread withdrawer;
    const std::stop_callback on_stop(stop, [&] { withdrawer = std::jthread(withdraw); });
    return persist(options, try_once);
  }();
  if (stop.stop_requested()) {
    status = cancelled();
  }
  if (status && response.grant().gate() == v1::Grant::WAITING && !request.dry_run()) {
    status = pass_gate(response, stop);
  }
  const bool gives_up = stop.stop_requested() || response.has_grant();
  if (!status && was_sent && !request.dry_run() &&
      (gives_up || status.error().code == ErrorCode::kNoDaemon)) {
    // The grant may have been on its way.
    const CallOptions briefly{.patience = kWithdrawalLimit, .answer_limit = kWithdrawalLimit};
    const bool withdrawn = gives_up && call(withdrawal, briefly);
    // A caller with an id of its own may repeat it, and a late release would end that grant.
    if (!withdrawn && id_is_ours) {
      release_eventually(withdrawal);
    }
  }
  GPUADMIT_TRY(status);
  return response;
}

Status Connection::pass_gate(v1::AcquireResponse& response, const std::stop_token& stop) {
  const std::string id = response.grant().id();
  std::jthread renewer;
  if (response.grant().has_ttl_ms()) {
    renewer = std::jthread([this, grant = response.grant()](const std::stop_token& done) {
      keep_renewing(grant, done);
    });
  }
  return watch(id, stop, [&](const v1::Grant& grant) {
    if (grant.has_ending()) {
      v1::Refusal& refusal = *response.mutable_refusal();
      refusal.set_reason(v1::Refusal::GRANT_ENDED);
      *refusal.mutable_ending() = grant.ending();
      refusal.set_message(
          cat("grant ", id, " ended at the start gate: ", grant.ending().message()));
    } else {
      response.mutable_grant()->set_gate(grant.gate());
      response.mutable_grant()->set_bytes(grant.bytes());
      if (grant.has_expires_in_ms()) {
        response.mutable_grant()->set_expires_in_ms(grant.expires_in_ms());
      }
    }
    return grant.gate() == v1::Grant::WAITING;
  });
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

Status Connection::watch(const std::string& grant_id, const std::stop_token& stop,
                         const std::function<bool(const v1::Grant&)>& on_change) {
  v1::WatchGrantRequest request;
  request.set_grant_id(grant_id);
  const auto read_stream = [&](Attempt& attempt) -> Status {
    const auto reader = attempt.stubs.admission.WatchGrant(&attempt.context, request);
    for (v1::WatchGrantResponse response; reader->Read(&response);) {
      if (!on_change(response.grant()) || response.grant().has_ending()) {
        attempt.context.TryCancel();
        std::ignore = reader->Finish();
        return Done{};
      }
    }
    return attempt.outcome(reader->Finish());
  };
  while (true) {
    Status status = persist({stop, kForever}, read_stream);
    if (status || status.error().code != ErrorCode::kLimitReached) {
      return status;
    }
    // Where there is no room for a watcher now, there may be later.
    if (!os::sleep_for(std::chrono::seconds(1), stop)) {
      return cancelled();
    }
  }
}

}  // namespace gpuadmit::detail
