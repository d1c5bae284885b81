#include "daemon/coordinator/journal.h"

#include <algorithm>

#include "core/base/check.h"
#include "daemon/base/loop.h"
#include "daemon/coordinator/messages.h"
#include "proto/convert.h"

namespace gpuadmit::daemon {
namespace {

constexpr std::size_t kUsesPerEvent = 8;
// Old rows go in batches, which costs far less than one with each commit. The call that pays for
// a batch is slow, so they are large enough to stay out of the 99th percentile.
constexpr std::int64_t kBatch = 2048;
// While the disk is full, events are dropped once this many rows wait. State never is.
constexpr std::size_t kMostWaitingRows = 4096;

void keep_largest(std::vector<Use> uses, v1::Event& event) {
  std::ranges::stable_sort(uses, std::greater<>(), &Use::bytes);
  uses.resize(std::min(uses.size(), kUsesPerEvent));
  for (const Use& use : uses) {
    *event.add_uses() = to_api(use);
  }
}

}  // namespace

v1::Event Journal::about(const core::Grant& grant, v1::Event::Kind kind,
                         std::string_view what) const {
  v1::Event event;
  event.set_kind(kind);
  std::vector<std::string> ordinals;
  for (const core::GrantDevice& part : grant.devices) {
    event.add_device_uuids(part.device);
    ordinals.push_back(cat(ledger_.device(part.device)->record->device_ordinal));
  }
  const Use use = core::use_of(grant);
  *event.mutable_subject() = to_api(use);
  event.set_message(cat("grant ", use.grant_id, " of ", format_size(grant.bytes), " on GPU ",
                        join(ordinals, ","), " to ", describe(use), what));
  return event;
}

void Journal::add_uses(v1::Event& event) const {
  std::vector<Use> uses;
  for (const std::string& id : event.device_uuids()) {
    if (const core::Device* device = ledger_.device(id)) {
      const std::vector<Use> some = ledger_.status(*device, kUsesPerEvent).uses;
      uses.insert(uses.end(), some.begin(), some.end());
    }
  }
  keep_largest(std::move(uses), event);
}

store::Row Journal::next_row(v1::Event& event) const {
  event.set_sequence(static_cast<std::uint64_t>(last_event_ + 1));
  event.set_time_unix_ms(unix_ms(now()));
  return {store::Table::kEvents, last_event_ + 1, event.SerializeAsString()};
}

void Journal::append(v1::Event event, LogLevel level) {
  log(level, event.message());
  if (store_.problem().empty() || store_.waiting() < kMostWaitingRows) {
    store_.put(next_row(event));
    ++last_event_;
  }
}

Status Journal::store_grant(const core::Grant& grant, bool is_new) {
  std::vector<store::Row> rows;
  rows.push_back(store::row_of(grant));
  if (!is_new) {
    return commit_with(rows);
  }
  v1::Event event = about(grant, v1::Event::GRANTED, "");
  rows.push_back(next_row(event));
  GPUADMIT_TRY(commit_with(rows));
  ++last_event_;
  log_debug(event.message());
  return Done{};
}

void Journal::changed(const core::Grant& grant, core::Change change) {
  store_.put(store::row_of(grant));
  if (grant.ending) {
    ended(grant, *grant.ending);
  } else if (change == core::Change::kResized) {
    append(about(grant, v1::Event::RESIZED, " after a resize"), LogLevel::kDebug);
  } else if (change == core::Change::kOverdue) {
    append(about(grant, v1::Event::OVERDUE, ": its lease has run out, but its process lives"),
           LogLevel::kWarning);
  } else if (change == core::Change::kGate && grant.gate == core::Gate::kTimedOut) {
    append(
        about(grant, v1::Event::GATE_TIMED_OUT, " did not report ready in time; the gate moves on"),
        LogLevel::kWarning);
  }
}

void Journal::ended(const core::Grant& grant, const core::EndCause& ending) {
  const Bytes peak = std::ranges::max(grant.devices, {}, &core::GrantDevice::peak_bytes).peak_bytes;
  v1::Event event =
      about(grant, v1::Event::ENDED,
            cat(" ended: ", ending_of(ending).message, "; peak use ", format_size(peak)));
  event.set_peak_bytes(peak);
  if (ending.reason == EndReason::kProcessExited) {
    add_uses(event);
  }
  const bool revoked =
      ending.reason == EndReason::kDeviceFaulted || ending.reason == EndReason::kDeviceReset;
  append(std::move(event), revoked ? LogLevel::kWarning : LogLevel::kDebug);
}

void Journal::refused(const core::Request& request, const Refusal& refusal) {
  if (request.dry_run || request.min_bytes == 0 || refusal.reason == RefusalReason::kClosing) {
    return;
  }
  const auto [last, is_first] = last_refusal_.try_emplace(request.owner.uid, now());
  if (!is_first && now() - last->second < std::chrono::seconds(1)) {
    return;
  }
  last->second = now();
  const Use asker = core::use_of(core::Grant{.request = request, .bytes = request.min_bytes});
  v1::Event event;
  event.set_kind(v1::Event::REFUSED);
  event.set_message(cat("refused ", describe(asker), ": ", refusal.message));
  *event.mutable_subject() = to_api(asker);
  event.mutable_subject()->clear_kind();
  event.mutable_subject()->clear_grant_id();
  std::vector<Use> uses;
  for (const DeviceStatus& device : refusal.devices) {
    event.add_device_uuids(device.uuid);
    uses.insert(uses.end(), device.uses.begin(), device.uses.end());
  }
  keep_largest(std::move(uses), event);
  append(std::move(event), LogLevel::kDebug);
}

void Journal::noticed(const core::Device& device, const Use& use) {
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

void Journal::note(v1::Event::Kind kind, LogLevel level, const core::DeviceId& device,
                   const std::string& message) {
  v1::Event event;
  event.set_kind(kind);
  event.set_message(message);
  if (!device.empty()) {
    event.add_device_uuids(device);
  }
  if (kind == v1::Event::XID || level == LogLevel::kError) {
    add_uses(event);
  }
  append(std::move(event), level);
}

Status Journal::commit_with(const std::vector<store::Row>& extra) {
  const bool was_failing = !store_.problem().empty();
  Status committed = store_.commit(extra);
  if (!committed && !was_failing) {
    log_error(cat("nothing is granted until the state can be stored again: ", store_.problem()));
  } else if (was_failing && store_.problem().empty()) {
    log_info("the state can be stored again");
  }
  return committed;
}

void Journal::erase_forgotten() {
  for (const core::GrantId id : std::exchange(forgotten_, {})) {
    store_.put(store::erasure_of(id));
  }
}

void Journal::commit() {
  if (std::ssize(forgotten_) >= kBatch) {
    erase_forgotten();
  }
  // After a failure only tidy() and new grants retry, so that reads and releases stay quick.
  if (store_.waiting() == 0 || !store_.problem().empty() || !commit_with({})) {
    return;
  }
  if (last_event_ - trimmed_at_ >= std::min<std::int64_t>(kBatch, most_events_)) {
    trimmed_at_ = last_event_;
    store_.forget_events_up_to(last_event_ - most_events_);
  }
}

void Journal::tidy() {
  erase_forgotten();
  std::ignore = commit_with({});
  std::erase_if(last_refusal_,
                [](const auto& last) { return now() - last.second > std::chrono::seconds(1); });
}

}  // namespace gpuadmit::daemon
