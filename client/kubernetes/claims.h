// Prepares and unprepares claims. A claim's record is written first and removed last, and its
// grants and its CDI file follow from it, so a crash at any step needs no undoing.
#pragma once

#include <condition_variable>

#include "client/kubernetes/api_server.h"
#include "client/kubernetes/claim_files.h"

namespace gpuadmit::kubernetes {

// Any thread may use it. A `name` is "NAMESPACE/NAME".
class Claims {
 public:
  // The right to work on one claim, for as long as it is kept.
  using Lock = std::shared_ptr<void>;

  Claims(const Options& options, const ApiServer& api, ClaimGrants& grants, std::stop_token stop);

  // Both wait for a daemon or an API server that is away.
  Result<ClaimRecord> prepare(const std::string& uid, const std::string& name,
                              Clock::time_point until);
  Status unprepare(const std::string& uid, Clock::time_point until);
  // How many of those calls have ended.
  [[nodiscard]] std::uint64_t changes() const { return changes_; }
  // How many have found no room, which a claim that the kubelet has forgotten may be taking.
  [[nodiscard]] std::uint64_t refusals() const { return refusals_; }

  Result<Lock> lock_claim(const std::string& uid, Clock::time_point until = {});
  // These need the claim's lock. The first gives nothing where no pod has the claim on this node.
  Result<std::optional<ClaimRecord>> look_up(const std::string& uid, const std::string& name);
  Result<Grants> establish(const ClaimRecord& record, Clock::time_point until,
                           const Grants& listed = {});
  Status discard(const std::string& uid);

  [[nodiscard]] const ClaimFiles& files() const { return files_; }

 private:
  Result<ClaimRecord> try_prepare(const std::string& uid, const std::string& name,
                                  Clock::time_point until);

  const Options& options_;
  const ApiServer& api_;
  ClaimGrants& grants_;
  const ClaimFiles files_;
  const std::stop_token stop_;
  std::atomic<std::uint64_t> changes_ = 0;
  std::atomic<std::uint64_t> refusals_ = 0;
  std::mutex mutex_;
  std::condition_variable_any unlocked_;
  std::set<std::string> locked_;
};

struct ClaimAddress {
  std::string collection;  // a path on the API server
  std::string name;
};
Result<ClaimAddress> address_of(const std::string& name);

}  // namespace gpuadmit::kubernetes
