#include "daemon/coordinator/event_log.h"

#include <algorithm>

#include "core/base/check.h"
#include "daemon/coordinator/messages.h"
#include "daemon/usage/holder_use.h"
#include "proto/convert.h"

namespace gpuadmit::daemon {
namespace {

constexpr std::size_t kUsesPerEvent = 8;
// While the disk is full, events are dropped once this many rows wait. State never is.
constexpr std::size_t kMostWaitingRows = 4096;

void add_largest(std::vector<Use> uses, v1::Event& event) {
  core::keep_largest(uses, kUsesPerEvent);
  for (const Use& use : uses) {
    *event.add_uses() = to_api(use);
  }
}

std::string demand_of(const core::Recall& recall) {
  return recall.keep_bytes == 0 ? "stop" : "shrink to " + format_size(recall.keep_bytes);
}

}  // namespace

v1::Event EventLog::about(const core::Grant& grant, v1::Event::Kind kind,
                          std::string_view what) const {
  v1::Event event;
  event.set_kind(kind);
  std::vector<std::string> ordinals;
  for (const core::GrantDevice& part : grant.devices) {
    event.add_device_uuids(part.device);
    ordinals.push_back(cat(ledger_.device(part.device)->record->device_ordinal));
  }
  const Use use = grant.use();
  *event.mutable_subject() = to_api(use);
  event.set_message(cat("grant ", use.grant_id, " of ", format_size(grant.bytes), " on GPU ",
                        join(ordinals, ","), " to ", describe(use), what));
  return event;
}

void EventLog::add_uses(v1::Event& event) const {
  std::vector<Use> uses;
  for (const std::string& id : event.device_uuids()) {
    if (const core::Device* device = ledger_.device(id)) {
      const std::vector<Use> some = core::Ledger::status(*device, kUsesPerEvent).uses;
      uses.insert(uses.end(), some.begin(), some.end());
    }
  }
  add_largest(std::move(uses), event);
}

void EventLog::append(v1::Event event, LogLevel level, std::optional<core::GrantId> retractable) {
  log(level, event.message());
  if (!store_.problem().empty() && store_.waiting() >= kMostWaitingRows) {
    return;
  }
  event.set_sequence(static_cast<std::uint64_t>(++last_event_));
  event.set_time_unix_ms(unix_ms(now()));
  store_.put({store::Table::kEvents, last_event_, event.SerializeAsString()});
  if (retractable) {
    retractable_.emplace_back(*retractable, last_event_);
  }
}

void EventLog::granted(const core::Grant& grant) {
  append(about(grant, v1::Event::GRANTED, ""), LogLevel::kDebug, grant.id);
}

void EventLog::changed(const core::Grant& grant, core::Change change) {
  switch (change) {
    case core::Change::kEnded:
      return ended(grant);
    case core::Change::kResized:
      return append(about(grant, v1::Event::RESIZED, " after a resize"), LogLevel::kDebug,
                    grant.id);
    case core::Change::kOverdue:
      return append(
          about(grant, v1::Event::OVERDUE, ": its lease has run out, but its holder lives"),
          LogLevel::kWarning);
    case core::Change::kGate:
      if (grant.state == core::GrantState::kTimedOut) {
        append(about(grant, v1::Event::GATE_TIMED_OUT,
                     " did not report ready in time; the gate moves on"),
               LogLevel::kWarning);
      }
      return;
    case core::Change::kLingers:
      return append(about(grant, v1::Event::LINGERING,
                          cat(": its holder has gone, and its bytes are kept for ",
                              format_duration(clamp_span(grant.request.linger_ms)))),
                    LogLevel::kDebug);
    case core::Change::kRecalled:
    case core::Change::kLate:
      return grant.late() ? late(grant) : recalled(grant);
    case core::Change::kRecallEnded:
      return append(about(grant, v1::Event::RECALL_ENDED, " is no longer recalled"),
                    LogLevel::kDebug);
    default:
      return;
  }
}

void EventLog::recalled(const core::Grant& grant) {
  const core::Recall& recall = grant.recall.value();
  const char* how = grant.must_end()  ? "recalled"
                    : recall.preempts ? "preempted"
                                      : "idle and recalled";
  const auto left = std::chrono::ceil<std::chrono::seconds>(recall.deadline - now());
  v1::Event event =
      about(grant, v1::Event::RECALLED,
            cat(" is ", how, " for ", describe(recall.waiter), ": it is to ", demand_of(recall),
                " within ", format_duration(std::max<Duration>(left, {}))));
  *event.mutable_waiter() = waiter_to_api(recall.waiter);
  append(std::move(event), LogLevel::kDebug);
}

void EventLog::late(const core::Grant& grant) {
  const core::Recall& recall = grant.recall.value();
  v1::Event event =
      about(grant, v1::Event::LATE,
            cat(" is late: it was to ", demand_of(recall), " for ", describe(recall.waiter)));
  *event.mutable_waiter() = waiter_to_api(recall.waiter);
  append(std::move(event), LogLevel::kWarning);
}

void EventLog::ended(const core::Grant& grant) {
  const core::EndCause& ending = grant.end_cause;
  // The peak is the holder's, so it goes with the last of its grants.
  std::optional<Bytes> peak;
  for (const core::GrantDevice& part : grant.devices) {
    if (usage::use_shown_in(ledger_, grant, part) == nullptr) {
      peak = std::max(peak.value_or(0), part.peak_bytes);
    }
  }
  v1::Event event = about(
      grant, v1::Event::ENDED,
      cat(" ended: ", ending_of(ending).message, peak ? "; peak use " + format_size(*peak) : ""));
  if (peak) {
    event.set_peak_bytes(*peak);
  }
  if (ending.reason == EndReason::kProcessExited || ending.reason == EndReason::kCgroupRemoved) {
    add_uses(event);
  }
  const bool revoked =
      ending.reason == EndReason::kDeviceFaulted || ending.reason == EndReason::kDeviceReset;
  append(std::move(event), revoked ? LogLevel::kWarning : LogLevel::kDebug,
         ending.reason == EndReason::kAbandoned ? std::optional(grant.id) : std::nullopt);
}

void EventLog::refused(const core::Request& request, const Refusal& refusal) {
  if (request.dry_run || request.min_bytes == 0 || refusal.reason == RefusalReason::kClosing) {
    return;
  }
  // Each user has at most one refusal a second recorded, so that polling cannot flood the history.
  std::erase_if(last_refusal_,
                [](const auto& last) { return now() - last.second >= std::chrono::seconds(1); });
  if (!last_refusal_.try_emplace(request.owner.uid, now()).second) {
    return;
  }
  const Use asker = core::use_of(request, request.min_bytes);
  v1::Event event;
  event.set_kind(v1::Event::REFUSED);
  event.set_message(cat("refused ", describe(asker), ": ", refusal.message));
  *event.mutable_subject() = waiter_to_api(asker);
  std::vector<Use> uses;
  for (const DeviceStatus& device : refusal.devices) {
    event.add_device_uuids(device.uuid);
    uses.insert(uses.end(), device.uses.begin(), device.uses.end());
  }
  add_largest(std::move(uses), event);
  append(std::move(event), LogLevel::kDebug);
}

void EventLog::noticed(const core::Device& device, const Use& use) {
  const bool overruns = use.kind == UseKind::kOverrun;
  const char* role = use.kind == UseKind::kOrphan ? "orphan " : "foreign process ";
  v1::Event event;
  event.set_kind(v1::Event::USE);
  event.add_device_uuids(device.id);
  *event.mutable_subject() = to_api(use);
  event.set_message(cat("GPU ", device.record->device_ordinal, ": ", overruns ? "" : role,
                        describe(use),
                        use.bytes == 0 ? " has gone" : cat(" uses ", format_size(use.bytes)),
                        overruns ? cat(" beyond grant ", use.grant_id) : ""));
  append(std::move(event), overruns ? LogLevel::kWarning : LogLevel::kDebug);
}

void EventLog::note(v1::Event::Kind kind, LogLevel level, const core::DeviceId& device,
                    const std::string& message) {
  v1::Event event;
  event.set_kind(kind);
  // Text that is not UTF-8 would make a row that cannot be parsed.
  event.set_message(printable(message));
  if (!device.empty()) {
    event.add_device_uuids(device);
  }
  if (kind == v1::Event::XID || level == LogLevel::kError) {
    add_uses(event);
  }
  append(std::move(event), level);
}

void EventLog::retract(core::GrantId id) {
  for (const auto& [grant, key] : retractable_) {
    if (grant == id) {
      store_.put({store::Table::kEvents, key});
    }
  }
}

void EventLog::end_batch() {
  retractable_.clear();
  trim(std::min<std::int64_t>(store::kRowsPerErasure, settings_.read()->most_events));
}

void EventLog::trim(std::int64_t least) {
  const std::int64_t newest_to_go = last_event_ - settings_.read()->most_events;
  if (store_.problem().empty() && newest_to_go - trimmed_at_ >= least) {
    store_.forget_events_up_to(trimmed_at_ = newest_to_go);
  }
}

}  // namespace gpuadmit::daemon
