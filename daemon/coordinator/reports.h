// The handlers that read the ledger.
#pragma once

#include "daemon/coordinator/outbox.h"
#include "daemon/coordinator/sampler.h"
#include "daemon/usage/recorder.h"

namespace gpuadmit::daemon {

// With `only`, it lists just that user's uses.
v1::DeviceStatus status_of(const core::Ledger& ledger, const core::Device& device,
                           const core::Owner* only = nullptr);

class Reports {
 public:
  Reports(const CurrentSettings& settings, bool simulated, const core::Ledger& ledger,
          const store::Store& store, const DeviceRegistry& registry, const HealthMonitor& health,
          Sampler& sampler, Outbox& outbox, const usage::Recorder& usage)
      : settings_(settings),
        simulated_(simulated),
        ledger_(ledger),
        store_(store),
        registry_(registry),
        health_(health),
        sampler_(sampler),
        outbox_(outbox),
        usage_(usage) {}

  Status get_status(const v1::GetStatusRequest& in, v1::GetStatusResponse& out,
                    const CallPtr& call);
  Status list_grants(const v1::ListGrantsRequest& in, v1::ListGrantsResponse& out,
                     const CallPtr& call);

  // All that is the same for every caller. With `only`, it lists just what is that user's.
  void fill_status(v1::GetStatusResponse& out, std::size_t most_users,
                   const core::Owner* only = nullptr) const;
  // One line, for systemd.
  [[nodiscard]] std::string summary() const;

 private:
  void fill_warnings(v1::GetStatusResponse& out) const;
  // `round` is the sampler's, of the fresh samples that the call asked for.
  void fill_for_caller(const v1::GetStatusRequest& in, const Caller& caller, std::uint64_t round,
                       v1::GetStatusResponse& out) const;
  Status fill_page(const v1::ListGrantsRequest& in, std::uint32_t uid,
                   v1::ListGrantsResponse& out) const;

  const CurrentSettings& settings_;
  const bool simulated_;
  const core::Ledger& ledger_;
  const store::Store& store_;
  const DeviceRegistry& registry_;
  const HealthMonitor& health_;
  Sampler& sampler_;
  Outbox& outbox_;
  const usage::Recorder& usage_;
};

}  // namespace gpuadmit::daemon
