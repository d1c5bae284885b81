// Decides when each GPU is sampled, and passes on what the probe reports. A GPU's MIG instances
// are sampled with it.
#pragma once

#include "daemon/coordinator/discovery.h"
#include "daemon/coordinator/health_monitor.h"
#include "daemon/probe/supervisor.h"

namespace gpuadmit::daemon {

class Sampler : private probe::ProbeListener {
 public:
  Sampler(Loop& loop, const CurrentSettings& settings, probe::Environment environment,
          core::Ledger& ledger, DeviceRegistry& registry, Discovery& discovery,
          HealthMonitor& health);

  // Replaces the probe with a new one, or with none while the daemon is detached.
  void restart();
  void stop();
  // Runs once each sample interval.
  void tick();
  // Lets devices whose last sample is too old go UNKNOWN.
  void expire_samples();

  // Wishes are numbered in rounds, and send_samples() asks for all that have gathered.
  void want_sample(const core::DeviceId& id);
  std::uint64_t want_all_samples();
  void send_samples();
  // Whether each open GPU has answered `round`, or has been asked at least `timeout` ago.
  [[nodiscard]] bool sampled(std::uint64_t round, Duration timeout = kForever) const;
  // Whether the device's figures are from that round or a later one.
  [[nodiscard]] bool has_figures_of(const core::DeviceId& id, std::uint64_t round) const;
  // Whether the driver has answered since restart(), and each GPU was read or found unreadable.
  [[nodiscard]] bool has_first_samples() const { return heard_driver_ && sampled(first_round_); }
  [[nodiscard]] std::vector<pid_t> probes() const { return supervisor_.alive(); }

 private:
  void found(const probe::Inventory& inventory) override;
  void lost_driver(const std::string& problem, probe::Loss loss) override;
  void read(std::uint32_t index, const probe::Reading& reading) override;
  void xid(std::uint32_t index, const probe::Xid& xid) override;
  [[nodiscard]] bool knows(const core::DeviceId& id) const override {
    return ledger_.device(id) != nullptr;
  }
  void suspects_lost_gpu() override { want_all_samples(); }

  Gpu* open_gpu(std::uint32_t index);
  void take_in(Gpu& gpu, const probe::Reading& reading);
  [[nodiscard]] bool is_overdue(const Gpu& gpu) const;
  void close_all(const std::string& problem);

  const CurrentSettings& settings_;
  core::Ledger& ledger_;
  DeviceRegistry& registry_;
  Discovery& discovery_;
  HealthMonitor& health_;
  probe::Supervisor supervisor_;
  std::uint64_t round_ = 0;
  std::uint64_t first_round_ = 0;  // of the serving probe
  bool heard_driver_ = false;
  int retries_for_sources_ = 0;
};

}  // namespace gpuadmit::daemon
