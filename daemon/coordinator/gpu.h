// One GPU or MIG instance: what is stored of it, and what is known only while the daemon runs.
#pragma once

#include <list>

#include "core/base/text.h"
#include "core/device/capacity.h"
#include "daemon/base/loop.h"
#include "daemon/probe/last_sample.h"
#include "daemon/store/device_rows.h"

namespace gpuadmit::daemon {

struct Gpu : store::DeviceState {
  // Kept by Discovery and the DeviceRegistry.
  std::optional<core::Record> draft;                 // the next record, without its generations
  std::optional<core::DiscoveredDevice> discovered;  // from which that was made
  Gpu* parent = nullptr;                             // of a MIG instance
  bool has_left = false;                             // it is retired once it has no grant
  bool record_unstored = false;  // it needs a new record, which could not be stored
  store::DeviceState saved;
  Instant saved_at;
  std::uint64_t saved_revision = 0;  // of its account's attributions
  Bytes saved_use_without_holders = kMaxBytes;

  // Kept by the Sampler.
  bool open = false;                  // the serving probe has it, at nvml_index
  bool awaits_first_reading = false;  // from the serving probe
  std::string problem;                // why it has no recent sample
  std::optional<Instant> sampled_at;  // while its last sample is recent enough to grant on
  std::optional<Instant> asked_at;    // while a sample is under way
  std::uint64_t asked_serial = 0;     // the ledger's number for that sample
  std::uint64_t wanted_round = 0;
  std::uint64_t asked_round = 0;
  std::uint64_t answered_round = 0;
  probe::LastSample last_sample;

  // Kept by the HealthMonitor.
  std::string failure;     // why its last reading failed
  std::string reset_sign;  // why its generation last rose
  bool held_open = false;  // a probe has had it open since its last reading
  std::optional<Instant> observed_at;
  std::optional<std::uint32_t> doubtful_xid;  // the next reading decides whether it was fatal
  std::map<std::uint32_t, std::set<std::uint32_t>> stray_xids;  // by the id of a GPU instance
  std::map<std::uint32_t, Instant> xids_logged;

  [[nodiscard]] std::string title() const {
    return record ? cat("GPU ", record->device_ordinal) : id;
  }
  // From its next record, or else its last. It must have one of them.
  [[nodiscard]] const core::DeviceFacts& facts() const {
    return draft ? draft->facts : record->facts;
  }
  [[nodiscard]] bool has_record_of(std::uint64_t backend_generation) const {
    return record && record->backend_health_generation == backend_generation;
  }
  // With an empty `why`, its last sample goes on serving until it is too old.
  void close(const std::string& why) {
    open = held_open = awaits_first_reading = false;
    asked_at.reset();
    if (!why.empty()) {
      problem = why;
      sampled_at.reset();
    }
  }
};

// A list, since instances point to their parents.
using Gpus = std::list<Gpu>;

}  // namespace gpuadmit::daemon
