// Keeps the grants and files of prepared claims as their records say: after a restart, a reset or a
// reboot, and as pods join a claim. The kubelet tells of none of those.
#pragma once

#include <future>

#include "client/kubernetes/claims.h"
#include "client/kubernetes/log.h"

namespace gpuadmit::kubernetes {

class Reconciler {
 public:
  Reconciler(const ApiServer& api, ClaimGrants& grants, Claims& claims);

  // One thread calls this every second. It calls nobody while nothing changes.
  void update(const v1::GetStatusResponse& status, Clock::time_point now);
  // The kubelet may have missed the end of a claim, so each is looked up. Any thread may call it.
  void recheck_all() { rechecks_all_ = true; }

 private:
  struct Tracked {
    FailureLog failures;
    bool needs_recheck = false;
    ClaimRecord record;
    Grants grants;                 // empty unless it has them all
    std::optional<Claim> watched;  // under mutex_
    bool may_have_ended = false;   // the same
    Clock::time_point counts_due_at;
    Duration count_interval{};
    std::jthread watch;
    std::future<void> waited;
    std::jthread waiter;  // in the host's queue, for the grants that it has lost
  };

  Status reconcile_all(Clock::time_point now);
  Status reconcile(const std::string& uid, const Grants& listed, Tracked& claim);
  // Asks the API server, and returns whether the claim has ended.
  Result<bool> recheck(const std::string& uid, Tracked& claim);
  void follow_pods(Tracked& claim);
  void wait_for_grants(Tracked& claim);
  Status update_limit(Tracked& claim);
  Status report_counts(const Tracked& claim);

  const ApiServer& api_;
  ClaimGrants& grants_;
  Claims& claims_;
  std::mutex mutex_;
  std::atomic<bool> has_news_ = false;
  std::atomic<bool> rechecks_all_ = true;
  std::string summary_;  // of the daemon's status
  std::uint64_t changes_ = 0;
  std::uint64_t refusals_ = 0;
  std::optional<Clock::time_point> retry_at_;
  Clock::time_point limits_due_at_;
  std::optional<Error> api_failure_;  // in this pass
  FailureLog failures_{"reconciling the claims"};
  std::map<std::string, Tracked> tracked_;
};

}  // namespace gpuadmit::kubernetes
