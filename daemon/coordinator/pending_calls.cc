#include "daemon/coordinator/pending_calls.h"

#include "core/base/check.h"
#include "daemon/coordinator/messages.h"

namespace gpuadmit::daemon {

core::CallId PendingCalls::add(Reply reply) {
  const core::CallId call_id{++last_call_id_};
  undecided_.emplace(call_id, std::move(reply));
  return call_id;
}

std::optional<PendingCalls::Reply> PendingCalls::take(core::CallId call_id) {
  auto reply = undecided_.extract(call_id);
  invariant(reply.empty() == (call_id == kNoCall), "a call is answered once");
  return reply.empty() ? std::nullopt : std::optional(std::move(reply.mapped()));
}

void PendingCalls::send(const Reply& reply, const core::DetailedRefusal* refusal,
                        Outbox::When when) {
  // A call that was cancelled while it waited for the commit has been finished already.
  if (reply.call->answered) {
    return;
  }
  if (refusal != nullptr) {
    fill(*refusal, *reply.refusal());
  }
  if (observer != nullptr) {
    observer->answered(refusal == nullptr ? std::nullopt : std::optional(refusal->reason),
                       now() - reply.call->began);
  }
  outbox_.send(reply.call, Done{}, when);
}

void PendingCalls::granted(core::CallId call_id, const core::Grant& grant,
                           bool abandon_if_unheard) {
  std::optional<Reply> reply = take(call_id);
  if (!reply) {
    return;
  }
  v1::Grant& out = *reply->grant() = {};
  fill(ledger_, grant, out);
  const auto& caller = reply->call->caller().process;
  out.set_bound_to_caller(caller && caller->id == grant.request.process);
  if (grant.request.dry_run) {
    send(*reply, nullptr, Outbox::When::kBeforeCommit);
  } else {
    granted_.push_back({call_id, *std::move(reply), grant.id, abandon_if_unheard});
  }
}

void PendingCalls::refused(core::CallId call_id, const core::DetailedRefusal& refusal) {
  if (const std::optional<Reply> reply = take(call_id)) {
    send(*reply, &refusal, Outbox::When::kBeforeCommit);
  }
}

std::vector<std::pair<core::Waiter::Call, Bytes>> PendingCalls::take_back(core::GrantId id) {
  std::vector<std::pair<core::Waiter::Call, Bytes>> calls;
  std::erase_if(granted_, [&](const Granted& one) {
    if (const Reply& reply = one.reply; one.id == id && !reply.call->answered) {
      calls.emplace_back(core::make_call(one.call_id, reply.wait, reply.call->began),
                         reply.grant()->bytes());
      undecided_.emplace(one.call_id, reply);
    }
    return one.id == id;
  });
  return calls;
}

// A caller that has gone may have asked again in the same batch. That repeat comes later in the
// list, and its grant is then not abandoned.
std::set<core::GrantId> PendingCalls::send_granted() {
  std::set<core::GrantId> abandoned;
  for (const Granted& one : granted_) {
    if (!one.reply.call->answered && !one.reply.call->cancelled()) {
      abandoned.erase(one.id);
    } else if (one.abandon_if_unheard) {
      abandoned.insert(one.id);
    }
    send(one.reply, nullptr, Outbox::When::kAfterCommit);
  }
  granted_.clear();
  return abandoned;
}

}  // namespace gpuadmit::daemon
