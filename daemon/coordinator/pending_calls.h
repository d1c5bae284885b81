// The Acquire and Resize calls that wait for the ledger's decision, or for their grant's commit.
#pragma once

#include <unordered_map>

#include "core/ledger.h"
#include "daemon/coordinator/decision_observer.h"
#include "daemon/coordinator/outbox.h"
#include "gpuadmit/v1/admission.pb.h"

namespace gpuadmit::daemon {

class PendingCalls {
 public:
  // Where the answer to a call goes. Filling one of the two clears the other.
  struct Reply {
    CallPtr call;
    std::function<v1::Grant*()> grant;
    std::function<v1::Refusal*()> refusal;
    Duration wait{};
  };
  // For a change that the daemon asks of the ledger itself, whose answer goes nowhere.
  static constexpr core::CallId kNoCall{};

  PendingCalls(const core::Ledger& ledger, Outbox& outbox) : ledger_(ledger), outbox_(outbox) {}

  DecisionObserver* observer = nullptr;

  core::CallId add(Reply reply);
  void forget(core::CallId call_id) { undecided_.erase(call_id); }
  // With `abandon_if_unheard`, nobody will know of the grant unless this answer arrives.
  void granted(core::CallId call_id, const core::Grant& grant, bool abandon_if_unheard);
  void refused(core::CallId call_id, const core::DetailedRefusal& refusal);

  // Makes the calls that were to be answered with this grant undecided again, because it could not
  // be stored. Each comes with the size that it was to be told.
  std::vector<std::pair<core::Waiter::Call, Bytes>> take_back(core::GrantId id);
  // Runs after the commit. Returns the grants of which nobody will hear, as their callers have
  // gone.
  std::set<core::GrantId> send_granted();

 private:
  struct Granted {
    core::CallId call_id{};
    Reply reply;
    core::GrantId id{};
    bool abandon_if_unheard = false;
  };

  std::optional<Reply> take(core::CallId call_id);
  void send(const Reply& reply, const core::DetailedRefusal* refusal, Outbox::When when);

  const core::Ledger& ledger_;
  Outbox& outbox_;
  std::uint64_t last_call_id_ = 0;
  std::unordered_map<core::CallId, Reply> undecided_;
  std::vector<Granted> granted_;
};

}  // namespace gpuadmit::daemon
