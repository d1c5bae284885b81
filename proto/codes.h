// Error codes as gRPC status codes, and back.
#pragma once

#include <grpcpp/support/status_code_enum.h>

#include <array>
#include <utility>

#include "core/base/result.h"

namespace gpuadmit {

inline constexpr std::array<std::pair<ErrorCode, grpc::StatusCode>, 7> kStatusCodes = {{
    {ErrorCode::kInvalidArgument, grpc::INVALID_ARGUMENT},
    {ErrorCode::kNotFound, grpc::NOT_FOUND},
    {ErrorCode::kPermissionDenied, grpc::PERMISSION_DENIED},
    {ErrorCode::kFailedPrecondition, grpc::FAILED_PRECONDITION},
    {ErrorCode::kLimitReached, grpc::RESOURCE_EXHAUSTED},
    {ErrorCode::kNoDaemon, grpc::UNAVAILABLE},
    {ErrorCode::kCancelled, grpc::CANCELLED},
}};

constexpr grpc::StatusCode status_code(ErrorCode code) {
  for (const auto& [ours, theirs] : kStatusCodes) {
    if (ours == code) {
      return theirs;
    }
  }
  return grpc::INTERNAL;
}

constexpr ErrorCode error_code(grpc::StatusCode code) {
  for (const auto& [ours, theirs] : kStatusCodes) {
    if (theirs == code) {
      return ours;
    }
  }
  return ErrorCode::kInternal;
}

}  // namespace gpuadmit
