// The words and the arithmetic of each refusal.
#include <algorithm>

#include "core/base/check.h"
#include "core/ledger.h"

namespace gpuadmit::core {
namespace {

constexpr std::size_t kUsesPerRefusal = 16;

std::string size_of(const Request& request) {
  return cat(format_size(request.min_bytes),
             request.gpu_count > 1 ? cat(" on each of ", request.gpu_count, " GPUs") : "");
}

std::string never_fits(const Devices& devices, const Request& request) {
  std::vector<const Record*> usable;
  for (const auto& device : devices) {
    if (device->suits(request) && device->record->installed()) {
      usable.push_back(device->record.get());
    }
  }
  if (usable.size() < request.gpu_count) {
    const auto& capability = request.min_capability;
    return cat("the request needs ", request.gpu_count, request.gpu_count == 1 ? " GPU" : " GPUs",
               capability ? cat(" of capability ", format_capability(*capability), " or more") : "",
               ", and ", usable.size(), " can be used");
  }
  std::ranges::sort(usable, std::greater<>(), &Record::stream_pool_size);
  if (const std::uint32_t pool = usable[request.gpu_count - 1]->stream_pool_size;
      request.streams > pool) {
    return cat(request.streams, " streams can never fit: the most is ", pool);
  }
  std::vector<Bytes> grantable;
  for (const Record* record : usable) {
    if (request.streams <= record->stream_pool_size) {
      grantable.push_back(record->resource_profile.grantable_bytes);
    }
  }
  std::ranges::sort(grantable, std::greater<>());
  return cat(format_exact_size(request.min_bytes),
             request.processes > 1 ? cat(" with ", request.processes, " CUDA contexts") : "",
             " can never fit: the most grantable",
             grantable.size() < usable.size() ? cat(" with ", request.streams, " streams") : "",
             " is ", format_exact_size(grantable[request.gpu_count - 1]));
}

}  // namespace

std::string Ledger::headline(const Request& request, const Verdict& verdict) const {
  if (!verdict.detail.empty()) {
    return verdict.detail;
  }
  const Quotas::Usage usage = quotas_.usage(request.owner.uid);
  switch (verdict.reason) {
    case RefusalReason::kNeverFits:
      return never_fits(devices_, request);
    case RefusalReason::kNoFreeAttempt:
      return "every GPU that could serve has its max_active_attempts of grants";
    case RefusalReason::kNoFreeStreams:
      return cat("too few of the stream pool are free for ", request.streams, " more");
    case RefusalReason::kQueuedAhead:
      return cat(size_of(request), " would delay a request that waits ahead of it");
    case RefusalReason::kQueueFull:
      return cat("the queue is full: ", queue_.size(), " wait (the limit is ", limits_.waiters,
                 "), ", usage.waiters, " of them yours (", limits_.waiters_per_user, ")");
    case RefusalReason::kDeviceUnavailable:
      return devices_.empty() ? "the driver has shown no GPU yet"
                              : "too few of the GPUs that could serve are granting";
    case RefusalReason::kQuota:
      if (usage.grants >= limits_.grants_per_user) {
        return cat(request.owner.user, " has the limit of ", limits_.grants_per_user, " grants");
      }
      return cat(size_of(request), " is over the quota of ", request.owner.user, ", who holds ",
                 format_size(usage.bytes), " of ", format_size(quotas_.quota(request.owner.uid)));
    default:
      return cat(size_of(request), " does not fit now");
  }
}

Refusal Ledger::explain(const Request& request, const Verdict& verdict) const {
  Refusal refusal{verdict.reason, verdict.waiting_can_help, headline(request, verdict)};
  const Claim claim{holder_of(request, GrantId{next_grant_}), request.processes, request.adopt};
  for (const auto& device : devices_) {
    if (device->suits(request)) {
      refusal.devices.push_back(device->status(claim, kUsesPerRefusal));
    }
  }
  return refusal;
}

Refusal Ledger::explain_growth(const Grant& grant, Bytes bytes, const Verdict& verdict) const {
  Request request = grant.request;
  request.min_bytes = verdict.reason == RefusalReason::kNeverFits ? bytes : bytes - grant.bytes;
  request.devices.clear();
  for (const GrantDevice& part : grant.devices) {
    request.devices.push_back(part.device);
  }
  Refusal refusal{verdict.reason, verdict.waiting_can_help,
                  cat("grant ", format_grant_id(grant.id), " cannot grow to ", format_size(bytes),
                      ": ", headline(request, verdict))};
  for (const DeviceId& id : request.devices) {
    refusal.devices.push_back(device(id)->status({holder_of(request, grant.id)}, kUsesPerRefusal));
  }
  return refusal;
}

Refusal Ledger::ended_refusal(GrantId id) const {
  Refusal refusal{RefusalReason::kGrantEnded, false,
                  cat("grant ", format_grant_id(id), " has ended")};
  if (const EndedGrant* known = ended(id)) {
    refusal.ending = ending_of(known->ending);
    refusal.message += ": " + refusal.ending->message;
  }
  return refusal;
}

Refusal Ledger::closing_refusal() {
  return {RefusalReason::kClosing, true, "the daemon is stopping; ask again when it is back"};
}

Verdict Ledger::unstorable(const Error& error) {
  return {.reason = RefusalReason::kDeviceUnavailable,
          .detail = cat("nothing is granted while the state cannot be stored: ", error.message)};
}

}  // namespace gpuadmit::core
