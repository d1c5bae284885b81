#include "client/connection.h"

#include <grpcpp/client_context.h>
#include <grpcpp/create_channel_posix.h>
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <random>
#include <thread>

#include "core/check.h"
#include "gpuadmit/v1/admission.grpc.pb.h"
#include "gpuadmit/v1/devices.grpc.pb.h"
#include "os/paths.h"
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

bool sleep_for(Duration duration, const std::stop_token& stop) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any().wait_for(lock, stop, duration, [] { return false; });
  return !stop.stop_requested();
}

std::string random_request_id() {
  // A forked child cannot make calls, so it does not matter that it would repeat these.
  static const std::string prefix = [] {
    std::random_device random;
    std::string digits(20, '0');
    for (char& digit : digits) {
      digit = "0123456789abcdefghjkmnpqrstvwxyz"[random() % 32];
    }
    return digits;
  }();
  static std::atomic<std::uint64_t> count{0};
  return cat(prefix, "-", ++count);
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
};

Connection::Connection(const std::string& socket, Duration patience)
    : socket_(os::absolute(os::find_socket(socket))), patience_(patience) {}

// gRPC is handed a socket that is already connected. Its own connecting hides the cause of a
// failure, and backs off for seconds.
Result<std::shared_ptr<Connection::Stubs>> Connection::connect() {
  if (const pid_t owner = grpc_process; owner != 0 && owner != getpid()) {
    return failure(ErrorCode::kFailedPrecondition,
                   "gRPC cannot be used in a forked child once its ",
                   "parent has used it; exec first, or acquire only in the children");
  }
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
    stubs_ = std::make_shared<Stubs>(Stubs{{channel}, {channel}});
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
    if (!sleep_for(pause, options.stop)) {
      return cancelled();
    }
  }
}

#define GPUADMIT_DEFINE(service, Method)                                                          \
  Result<v1::Method##Response> Connection::call(const v1::Method##Request& request,               \
                                                const CallOptions& options) {                     \
    v1::Method##Response response;                                                                \
    GPUADMIT_TRY(persist(options, [&](Attempt& attempt) {                                         \
      attempt.limit({});                                                                          \
      return attempt.outcome(attempt.stubs.service.Method(&attempt.context, request, &response)); \
    }));                                                                                          \
    return response;                                                                              \
  }
GPUADMIT_PLAIN_METHODS(GPUADMIT_DEFINE)

Result<v1::AcquireResponse> Connection::acquire(v1::AcquireRequest request,
                                                const std::stop_token& stop) {
  if (!is_utf8(request.label()) || !is_utf8(request.request_id()) ||
      !std::all_of(request.devices().begin(), request.devices().end(), is_utf8)) {
    return invalid("label, request_id and devices must be UTF-8");
  }
  if (request.request_id().empty() && !request.dry_run()) {
    request.set_request_id(random_request_id());
  }
  const Duration wait(std::min(request.wait_ms(), static_cast<std::uint64_t>(kForever.count())));
  const auto deadline = Clock::now() + wait;
  v1::AcquireResponse response;
  Status status = persist({stop, std::max(patience_, wait)}, [&](Attempt& attempt) -> Status {
    if (wait > Duration::zero()) {
      const auto left = std::max(std::chrono::ceil<Duration>(deadline - Clock::now()), Duration(1));
      request.set_wait_ms(static_cast<std::uint64_t>(left.count()));
    }
    attempt.limit(Duration(request.wait_ms()));
    GPUADMIT_TRY(
        attempt.outcome(attempt.stubs.admission.Acquire(&attempt.context, request, &response)));
    if (response.refusal().reason() == v1::Refusal::CLOSING) {
      return failure(ErrorCode::kNoDaemon, "the daemon at ", printable(socket_), " has stopped");
    }
    return Done{};
  });
  if (status && response.grant().gate() == v1::Grant::WAITING && !request.dry_run()) {
    status = pass_gate(response, stop);
  }
  if (!status && (stop.stop_requested() || response.has_grant()) && !request.dry_run()) {
    // The grant may have been on its way.
    v1::ReleaseRequest withdrawal;
    withdrawal.set_request_id(request.request_id());
    std::ignore =
        call(withdrawal, {.patience = kWithdrawalLimit, .answer_limit = kWithdrawalLimit});
  }
  GPUADMIT_TRY(status);
  return response;
}

Status Connection::pass_gate(v1::AcquireResponse& response, const std::stop_token& stop) {
  const std::string id = response.grant().id();
  const Duration ttl(response.grant().ttl_ms());
  std::jthread renewer;
  if (ttl > Duration::zero()) {
    renewer = std::jthread([&](const std::stop_token& done) { keep_renewing(id, ttl, done); });
  }
  return watch(id, stop, [&](const v1::Grant& grant) {
    if (grant.has_ending()) {
      v1::Refusal& refusal = *response.mutable_refusal();
      refusal.set_reason(v1::Refusal::GRANT_ENDED);
      refusal.set_message(
          cat("grant ", id, " ended at the start gate: ", grant.ending().message()));
    } else {
      response.mutable_grant()->set_gate(grant.gate());
      response.mutable_grant()->set_bytes(grant.bytes());
    }
    return grant.gate() == v1::Grant::WAITING;
  });
}

std::optional<std::string> Connection::keep_renewing(const std::string& grant_id, Duration ttl,
                                                     const std::stop_token& stop) {
  v1::RenewRequest request;
  request.set_grant_id(grant_id);
  while (sleep_for(std::max(ttl / 3, Duration(1)), stop)) {
    if (const auto response = call(request, {stop, kForever});
        response && response->has_refusal()) {
      return response->refusal().message();
    }
  }
  return std::nullopt;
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
    if (!sleep_for(std::chrono::seconds(1), stop)) {
      return cancelled();
    }
  }
}

}  // namespace gpuadmit::detail
