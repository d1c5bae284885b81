#include "client/requests.h"

#include "core/base/check.h"
#include "proto/convert.h"
#include "proto/fields.h"

// clang-format off
#define GPUADMIT_REQUEST_FIELDS(X, OPTIONAL) \
  X(bytes) X(gpu_count) X(priority) X(label) X(request_id) X(adopt) X(lease_only) X(processes) \
  X(streams) X(pack) X(gate) OPTIONAL(max_bytes) OPTIONAL(pid)
// clang-format on

namespace gpuadmit::detail {
namespace {

Result<std::uint64_t> ms_of(std::string_view field, Duration duration) {
  if (duration < Duration::zero()) {
    return invalid(field, ": must not be negative");
  }
  return static_cast<std::uint64_t>(duration.count());
}

}  // namespace

Result<v1::AcquireRequest> to_api(const AcquireRequest& in) {
  v1::AcquireRequest out;
  GPUADMIT_REQUEST_FIELDS(GPUADMIT_SET, GPUADMIT_SET_IF)
  out.mutable_devices()->Add(in.devices.begin(), in.devices.end());
  if (in.min_capability) {
    out.set_min_capability(format_capability(*in.min_capability));
  }
  GPUADMIT_ASSIGN(const std::uint64_t wait, ms_of("wait", in.wait));
  out.set_wait_ms(wait);
  if (in.ttl) {
    GPUADMIT_ASSIGN(const std::uint64_t ttl, ms_of("ttl", *in.ttl));
    out.set_ttl_ms(ttl);
  }
  if (in.gate_timeout) {
    GPUADMIT_ASSIGN(const std::uint64_t timeout, ms_of("gate_timeout", *in.gate_timeout));
    out.set_gate_timeout_ms(timeout);
  }
  return out;
}

Ending ending_of(const v1::Refusal& refusal) {
  return refusal.has_ending() ? from_api(refusal.ending()) : Ending{.message = refusal.message()};
}

Failure refused(const v1::Refusal& refusal) {
  const std::string& arithmetic = refusal.arithmetic();
  Failure refused(failure(ErrorCode::kRefused, "refused: ", refusal.message(),
                          arithmetic.empty() ? "" : "\n",
                          arithmetic.substr(0, arithmetic.size() - 1)));
  refused.refusal = from_api(refusal);
  return refused;
}

}  // namespace gpuadmit::detail
