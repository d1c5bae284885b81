#include "daemon/coordinator/sizes.h"

#include "core/base/check.h"
#include "core/schedule/resolve.h"

namespace gpuadmit::daemon {
namespace {

// The margin must not turn a job that has run into one that can never fit.
Bytes cut_to_fit(const core::Ledger& ledger, const core::Request& request, Bytes size) {
  if (const Result<Bytes> all = core::size_of_share(ledger.devices(), request, core::kWholeShare)) {
    size = std::min(size, *all);
  }
  const Bytes quota = ledger.limits().quota_of(request.owner.uid).value_or(kMaxBytes);
  Bytes contexts = 0;
  for (const auto& device : ledger.devices()) {
    contexts = std::max(contexts, device->record->context_bytes(request.processes));
  }
  const Bytes within_quota = saturating_sub(quota / request.gpu_count, contexts);
  // Where even the peak is above the quota, a refusal is better than a grant that is too small.
  return within_quota >= usage::without_margin(size) ? std::min(size, within_quota) : size;
}

Result<Bytes> learned_size(const core::Ledger& ledger, const usage::PeakHistory& peaks,
                           const core::Request& request) {
  // A job that is requeued goes on as it was, and a larger size would cost it its place.
  const Result<core::GrantId> old_id = core::parse_grant_id(request.requeues);
  if (const core::Grant* old = old_id ? ledger.grant(*old_id) : nullptr;
      old != nullptr && old->refused_bytes == 0) {
    return old->bytes;
  }
  if (const std::optional<Bytes> size = peaks.size_for(request.owner.uid, request.label)) {
    return cut_to_fit(ledger, request, *size);
  }
  if (request.min_bytes == 0) {
    return invalid("auto_size: ", request.owner.user, " has had no run with the label ",
                   quote(request.label), " that used a GPU; give a first size, such as auto:20GiB");
  }
  return request.min_bytes;
}

}  // namespace

Status resolve_size(const core::Ledger& ledger, const usage::PeakHistory& peaks,
                    core::Request& request) {
  if (request.auto_size) {
    GPUADMIT_ASSIGN(request.min_bytes, learned_size(ledger, peaks, request));
    request.max_bytes = request.min_bytes;
  } else if (request.share_ppm > 0) {
    GPUADMIT_ASSIGN(request.min_bytes,
                    core::size_of_share(ledger.devices(), request, request.share_ppm));
    if (request.max_bytes > 0 && request.max_bytes < request.min_bytes &&
        request.min_bytes < core::kMaxDeviceBytes) {
      return invalid("max_bytes: ", format_size(request.max_bytes),
                     " is less than the share, which is ", format_size(request.min_bytes));
    }
    request.max_bytes = std::max(request.max_bytes, request.min_bytes);
  }
  return Done{};
}

}  // namespace gpuadmit::daemon
