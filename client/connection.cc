#include "client/connection.h"

#include <grpcpp/create_channel_posix.h>
#include <unistd.h>

#include <atomic>

#include "client/call_try.h"
#include "os/paths.h"
#include "os/sleep.h"
#include "os/unix_socket.h"

namespace gpuadmit::detail {
namespace {

constexpr Duration kSlowestRetry{100};

// The process in which gRPC has started its threads.
std::atomic<pid_t> grpc_process{0};

}  // namespace

Status check_not_forked() {
  if (const pid_t owner = grpc_process; owner != 0 && owner != getpid()) {
    return failure(ErrorCode::kFailedPrecondition,
                   "gRPC cannot be used in a forked child once its ",
                   "parent has used it; exec first, or acquire only in the children");
  }
  return Done{};
}

Connection::Connection(const std::string& socket, Duration restart_wait)
    : socket_(os::absolute(os::find_socket(socket))), restart_wait_(restart_wait) {}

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

Status Connection::retry(const CallOptions& options,
                         const std::function<Status(CallTry&)>& try_once) {
  std::optional<Clock::time_point> away_since;
  for (Duration pause = kFirstRetry;; pause = std::min(2 * pause, kSlowestRetry)) {
    const auto stubs = connect();
    Status status = stubs ? Status(Done{}) : stubs.error();
    if (stubs) {
      CallTry attempt{**stubs, socket_, options};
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
      if (!has_connected_ ||
          Clock::now() - *away_since >= options.restart_wait.value_or(restart_wait_)) {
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
    GPUADMIT_TRY(retry(options, [&](CallTry& attempt) {                                          \
      attempt.limit({});                                                                         \
      return attempt.outcome(attempt.stubs.service.Method(&attempt.context, request, &response), \
                             response);                                                          \
    }));                                                                                         \
    return response;                                                                             \
  }
GPUADMIT_PLAIN_METHODS(GPUADMIT_DEFINE)

}  // namespace gpuadmit::detail
