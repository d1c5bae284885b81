#include "core/schedule/explanation.h"

#include "core/base/check.h"
#include "core/schedule/blockers.h"
#include "core/schedule/device_notes.h"

namespace gpuadmit::core {
namespace {

constexpr std::size_t kUsesPerRefusal = 16;
constexpr std::size_t kGrantsInWords = 3;

std::string size_of(const Demand& demand) {
  return cat(
      format_size(demand.min_bytes),
      demand.request.gpu_count > 1 ? cat(" on each of ", demand.request.gpu_count, " GPUs") : "");
}

std::string never_fits(const Devices& devices, const Request& request) {
  std::vector<const Record*> usable;
  for (const auto& device : devices) {
    if (device->suits(request) && device->record->installed() &&
        (request.processes <= 1 || !device->account.is_always_exclusive())) {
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

std::string no_free_attempt(const Devices& devices, const Demand& demand) {
  const auto is_full = [&](const auto& device) {
    return device->suits(demand.request) && device->attempts >= device->record->max_active_attempts;
  };
  return std::ranges::any_of(devices, is_full)
             ? "every GPU that could serve has its max_active_attempts of grants"
             : "too few of the GPUs that could serve can take another process";
}

std::string over_quota(const Snapshot& snapshot, const Demand& demand) {
  const Owner& owner = demand.request.owner;
  const QuotaRoom room = snapshot.quota_room(demand);
  const Quota* quota = room.quota;
  if (quota == nullptr || room.has_too_many_grants) {
    return cat(owner.user, " has the limit of ", snapshot.limits.grants_per_user, " grants");
  }
  Bytes context = 0;
  for (const auto& device : snapshot.devices) {
    const Record& record = *device->record;
    if (!device->could_ever_serve(demand.request)) {
      continue;
    }
    if (!quota->allows(*device, demand.slots)) {
      return cat("with a quota smaller than GPU ", record.device_ordinal, ", ", owner.user,
                 " may have half of its ", record.max_active_attempts, " attempts and of its ",
                 record.stream_pool_size, " streams");
    }
    context = std::max(context, record.resource_profile.terms.driver_fixed_bytes);
  }
  const bool contexts_count = demand.min_bytes < context || demand.claim.processes > 1;
  return cat(size_of(demand), " is over the quota of ", owner.user, ", who holds ",
             format_size(quota->used()), " of ", format_size(quota->limit()),
             quota->used_by_strangers() > 0
                 ? cat(", ", format_size(quota->used_by_strangers()), " of it without a grant")
                 : "",
             contexts_count
                 ? cat("; on each GPU a holder counts as at least ", format_size(context),
                       ", and each further CUDA context as that much more")
                 : "");
}

WaiterAhead waiter_ahead(const Snapshot& snapshot, const Waiter& waiter, Instant now) {
  WaiterAhead ahead{
      .waiter = use_of(waiter.request, waiter.request.min_bytes),
  };
  if (waiter.plan) {
    for (const Yield& yield : waiter.plan->yields) {
      if (const Grant* grant = snapshot.grants.find(yield.grant)) {
        ahead.blocking_grants.push_back(grant->use());
      }
    }
  } else {
    ahead.steps_aside_in = steps_aside_in(waiter, snapshot.limits, now);
    for (const Grant* grant : blocking_grants(snapshot, waiter)) {
      ahead.blocking_grants.push_back(grant->use());
    }
  }
  keep_largest(ahead.blocking_grants, kUsesPerRefusal);
  return ahead;
}

std::string in_words(const std::vector<Use>& grants) {
  std::vector<std::string> names;
  for (const Use& use : grants) {
    if (names.size() == kGrantsInWords) {
      names.emplace_back("others");
      break;
    }
    names.push_back(cat("grant ", use.grant_id, " to ", describe(use)));
  }
  return join(names, ", ");
}

std::string in_words(const WaiterAhead& ahead, const Demand& its_demand) {
  const std::string wants = cat(describe(ahead.waiter), " wants ", size_of(its_demand));
  const std::string blockers = in_words(ahead.blocking_grants);
  if (its_demand.plan != nullptr) {
    return cat(wants, ", which is kept for it", blockers.empty() ? "" : " while it recalls ",
               blockers);
  }
  return cat(wants, blockers.empty() ? "" : ", is blocked by ", blockers, ", and ",
             ahead.steps_aside_in ? cat("steps aside in ", format_duration(*ahead.steps_aside_in))
                                  : "never steps aside");
}

// Tells a waiter that gives up how much longer it would have had to wait.
std::string still_to_yield(const Snapshot& snapshot, const Demand& demand, Instant now) {
  std::vector<Use> grants;
  Instant last = now;
  for (const Yield& yield : demand.plan != nullptr ? demand.plan->yields : std::vector<Yield>()) {
    if (const Grant* grant = snapshot.grants.find(yield.grant); grant != nullptr && grant->recall) {
      grants.push_back(grant->use());
      last = std::max(last, grant->recall->deadline);
    }
  }
  return grants.empty() ? ""
                        : cat("; it had recalled ", in_words(grants), ", with ",
                              format_duration(std::chrono::ceil<std::chrono::seconds>(last - now)),
                              " of grace left");
}

std::string missed_predecessor(const Snapshot& snapshot, const Demand& demand) {
  for (const Grant* grant : snapshot.grants.yielding().lingering(demand.request.label)) {
    if (demand.growing == nullptr && demand.request.owner.may_act_for(grant->request.owner) &&
        predecessor_of(snapshot, demand) == nullptr) {
      return cat("; grant ", format_grant_id(grant->id), " lingers with this label, but a ",
                 "successor may ask for no more than that had");
    }
  }
  return "";
}

std::string headline(const Snapshot& snapshot, const Queue& queue, const Demand& demand,
                     RefusalReason reason) {
  const Request& request = demand.request;
  switch (reason) {
    case RefusalReason::kNeverFits:
      return never_fits(snapshot.devices, request);
    case RefusalReason::kNoFreeAttempt:
      return no_free_attempt(snapshot.devices, demand);
    case RefusalReason::kNoFreeStreams:
      return cat("too few of the stream pool are free for ", request.streams, " more");
    case RefusalReason::kQueuedAhead:
      if (demand.growing != nullptr && demand.growing->recall) {
        return "it is recalled";
      }
      return cat(size_of(demand), " would delay a request that waits ahead of it");
    case RefusalReason::kQueueFull:
      return cat("the queue is full: ", queue.all().size(), " wait (the limit is ",
                 snapshot.limits.waiters, "), ", queue.count_of(request.owner.uid),
                 " of them yours (", snapshot.limits.waiters_per_user, ")");
    case RefusalReason::kDeviceUnavailable:
      return snapshot.devices.empty() ? "the driver has shown no GPU yet"
                                      : "too few of the GPUs that could serve are granting";
    case RefusalReason::kQuota:
      return over_quota(snapshot, demand);
    case RefusalReason::kWouldDeadlock:
      return cat(size_of(demand), " could fit only once the grant of the `gpuadmit run` around it ",
                 "had ended, and that waits for this command");
    default:
      return cat(size_of(demand), " does not fit now");
  }
}

}  // namespace

DetailedRefusal explain(const Snapshot& snapshot, const Queue& queue, const Waiter& waiter,
                        const Decision& decision, Instant now) {
  const Demand demand = snapshot.demand_of(waiter);
  DetailedRefusal refusal{{decision.reason, decision.waiting_can_help, decision.detail}};
  std::string& message = refusal.message;
  message = message.empty() ? headline(snapshot, queue, demand, decision.reason) : message;
  if (decision.ahead != nullptr) {
    refusal.waiter_ahead = waiter_ahead(snapshot, *decision.ahead, now);
    message += ": " + in_words(*refusal.waiter_ahead, snapshot.demand_of(*decision.ahead));
  } else if (decision.needs_sample) {
    message += ": the sample that could show enough memory free has not come";
  } else if (decision.waiting_can_help && waits_for_itself(snapshot, waiter)) {
    message += ": only the end of your own process's grants, or its parents', can make room";
  }
  message += still_to_yield(snapshot, demand, now) + missed_predecessor(snapshot, demand) +
             device_notes(snapshot.devices, demand, decision.reason);
  if (waiter.grows) {
    message = cat("grant ", format_grant_id(*waiter.grows), " cannot grow to ",
                  format_size(waiter.request.min_bytes), ": ", message);
  }
  for (const auto& device : snapshot.devices) {
    if (device->suits(waiter.request)) {
      refusal.devices.push_back(device->status(demand.claim, kUsesPerRefusal));
    }
  }
  return refusal;
}

void add_would_recall(const GrantTable& grants, const std::vector<Yield>& yields,
                      DetailedRefusal& refusal) {
  for (const Yield& yield : yields) {
    refusal.would_recall.emplace_back(grants.find(yield.grant)->use()).bytes -= yield.keep_bytes;
  }
  keep_largest(refusal.would_recall, kUsesPerRefusal);
  if (!yields.empty()) {
    refusal.message += "; waiting would recall " + in_words(refusal.would_recall);
  }
}

Refusal ended_refusal(const GrantTable& grants, const RequestLog& log, GrantId id) {
  Refusal refusal{RefusalReason::kGrantEnded, false,
                  cat("grant ", format_grant_id(id), " has ended")};
  if (const EndedGrant* known = log.ended(id)) {
    refusal.ending = ending_of(known->ending);
  } else if (grants.find(id) != nullptr) {
    refusal.ending = ending_of({EndReason::kProcessExited, "its bytes linger for a successor"});
  }
  if (refusal.ending) {
    refusal.message += ": " + refusal.ending->message;
  }
  return refusal;
}

Refusal closing_refusal() {
  return {RefusalReason::kClosing, true, "the daemon is stopping; ask again when it is back"};
}

Decision unstorable(const Error& error) {
  return {.reason = RefusalReason::kDeviceUnavailable,
          .detail = cat("nothing is granted while the state cannot be stored: ", error.message)};
}

Decision deadlock_with(const Grant& other) {
  return {.reason = RefusalReason::kWouldDeadlock,
          .waiting_can_help = false,
          .detail = cat(in_words({other.use()}),
                        " waits to grow too, and neither can until the other has ended")};
}

std::optional<Duration> steps_aside_in(const Waiter& waiter, const Limits& limits, Instant now) {
  const Instant end = waiter.hold.end(limits.hold);
  return end == kNever ? std::nullopt
                       : std::optional(std::chrono::ceil<Duration>(std::max(end, now) - now));
}

}  // namespace gpuadmit::core
