// One try of a call. Only the files of Connection include this, and with it gRPC.
#pragma once

#include <grpcpp/client_context.h>

#include "client/connection.h"
#include "core/base/check.h"
#include "gpuadmit/v1/admission.grpc.pb.h"
#include "gpuadmit/v1/devices.grpc.pb.h"
#include "proto/codes.h"

namespace gpuadmit::detail {

using Clock = std::chrono::steady_clock;

inline constexpr Duration kFirstRetry{2};

inline Error cancelled() { return failure(ErrorCode::kCancelled, "the call was cancelled"); }

struct Connection::Stubs {
  v1::Admission::Stub admission;
  v1::Devices::Stub devices;
};

struct Connection::CallTry {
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
    // Callers check their own stop token first, so CANCELLED here means that the daemon is
    // stopping.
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

}  // namespace gpuadmit::detail
