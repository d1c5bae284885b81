#include "daemon/coordinator/relay.h"

#include "core/base/check.h"
#include "daemon/coordinator/messages.h"
#include "proto/convert.h"

namespace gpuadmit::daemon {

core::CallId Relay::expect(Reply reply) {
  const core::CallId call_id{++last_call_id_};
  replies_.emplace(call_id, std::move(reply));
  return call_id;
}

Relay::Reply Relay::take(core::CallId call_id, std::optional<RefusalReason> refusal) {
  auto reply = replies_.extract(call_id);
  invariant(!reply.empty(), "a call is answered once");
  if (meter != nullptr) {
    meter->answered(refusal, now() - reply.mapped().call->began);
  }
  return std::move(reply.mapped());
}

void Relay::granted(core::CallId call_id, const core::Grant& grant, bool only_witness) {
  const Reply reply = take(call_id, std::nullopt);
  v1::Grant& out = *reply.grant();
  fill(ledger_, grant, out);
  const auto& caller = reply.call->caller().process;
  out.set_bound_to_caller(caller && caller->id == grant.request.process);
  outbox_.send(reply.call, Done{}, only_witness ? std::optional(grant.id) : std::nullopt);
}

void Relay::refused(core::CallId call_id, const core::Request& request, const Refusal& refusal) {
  const Reply reply = take(call_id, refusal.reason);
  *reply.refusal() = to_api(refusal);
  journal_.refused(request, refusal);
  outbox_.send(reply.call, Done{});
}

Status Relay::store(const core::Grant& grant, bool is_new) {
  return journal_.store_grant(grant, is_new);
}

void Relay::noticed(const core::Device& device, const Use& use) { journal_.noticed(device, use); }

void Relay::changed(const core::Grant& grant, core::Change change) {
  journal_.changed(grant, change);
  // News whose watchers have gone is kept current too, for one that comes before it is told.
  if (change != core::Change::kPeak && (watchers_.contains(grant.id) || news_.contains(grant.id))) {
    fill(ledger_, grant, news_[grant.id] = {});
  }
}

void Relay::watch(core::GrantId id, const CallPtr& call) {
  v1::Grant& first = greetings_.emplace_back(call, v1::Grant()).second;
  if (const core::Grant* grant = ledger_.grant(id)) {
    fill(ledger_, *grant, first);
    call->on_cancel = [this, place = watchers_.emplace(id, call)] { watchers_.erase(place); };
  } else {
    fill_ended(ledger_, id, first);
  }
}

void Relay::tell_watchers() {
  for (const auto& [call, grant] : std::exchange(greetings_, {})) {
    call->push(grant);
  }
  for (const auto& [id, grant] : std::exchange(news_, {})) {
    const auto [first, last] = watchers_.equal_range(id);
    for (auto watcher = first; watcher != last; ++watcher) {
      watcher->second->push(grant);
      if (grant.has_ending()) {
        outbox_.send(watcher->second, Done{});
      }
    }
    if (grant.has_ending()) {
      watchers_.erase(first, last);
    }
  }
}

void Relay::fail_watchers(const Error& error) {
  for (const auto& [id, call] : std::exchange(watchers_, {})) {
    outbox_.send(call, error);
  }
}

}  // namespace gpuadmit::daemon
