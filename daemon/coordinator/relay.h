// Carries what the ledger decides to the journal, and to the calls that wait for it.
#pragma once

#include <map>
#include <set>
#include <unordered_map>

#include "daemon/coordinator/journal.h"
#include "daemon/coordinator/meter.h"
#include "daemon/coordinator/outbox.h"

namespace gpuadmit::daemon {

class Relay : public core::LedgerListener {
 public:
  // Where the answer to a call goes: one of the two is called.
  struct Reply {
    CallPtr call;
    std::function<v1::Grant*()> grant;
    std::function<v1::Refusal*()> refusal;
  };

  Relay(const core::Ledger& ledger, store::Store& store, Journal& journal, Outbox& outbox)
      : ledger_(ledger), store_(store), journal_(journal), outbox_(outbox) {}

  Meter* meter = nullptr;

  core::CallId expect(Reply reply);
  void forget(core::CallId call_id) { replies_.erase(call_id); }
  // The call is sent the grant as it is and after each change, and is finished when the grant ends.
  void watch(core::GrantId id, const CallPtr& call);
  // After the commit.
  void tell_watchers();
  void fail_watchers(const Error& error);
  std::set<core::DeviceId> take_wanted_samples() { return std::exchange(wanted_samples_, {}); }

 private:
  Status store(const core::Grant& grant, bool is_new) override;
  void changed(const core::Grant& grant, core::Change change) override;
  void forgotten(core::GrantId id) override { journal_.forgotten(id); }
  void queued(const core::Waiter& waiter) override { store_.put(store::row_of(waiter)); }
  void dequeued(const core::Waiter& waiter) override { store_.put(store::erasure_of(waiter)); }
  void noticed(const core::Device& device, const Use& use) override;
  void wants_sample(const core::Device& device) override { wanted_samples_.insert(device.id); }
  void granted(core::CallId call_id, const core::Grant& grant, bool only_witness) override;
  void refused(core::CallId call_id, const core::Request& request, const Refusal& refusal) override;
  Reply take(core::CallId call_id, std::optional<RefusalReason> refusal);

  const core::Ledger& ledger_;
  store::Store& store_;
  Journal& journal_;
  Outbox& outbox_;
  std::uint64_t last_call_id_ = 0;
  std::unordered_map<core::CallId, Reply> replies_;
  std::multimap<core::GrantId, CallPtr> watchers_;
  std::vector<std::pair<CallPtr, v1::Grant>> greetings_;  // for watchers that have just come
  std::map<core::GrantId, v1::Grant> news_;
  std::set<core::DeviceId> wanted_samples_;
};

}  // namespace gpuadmit::daemon
