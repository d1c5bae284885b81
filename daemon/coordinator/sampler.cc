#include "daemon/coordinator/sampler.h"

#include <algorithm>

#include "core/base/check.h"
#include "proto/fields.h"

namespace gpuadmit::daemon {
namespace {

// Asking CUDA again costs a second of CPU on a real host, so one that stays broken is given up.
constexpr int kMostRetriesForSources = 8;

void mark_answered(Gpu& gpu) {
  gpu.answered_round = gpu.asked_round;
  gpu.awaits_first_reading = false;
}

bool should_have_free_figure(const Gpu& gpu) {
  return !gpu.facts().mig_mode.value_or(false) &&
         (gpu.draft.value().physical_total_bytes ||
          (gpu.record && gpu.record->physical_total_bytes));
}

probe::Reading failed_reading(const std::string& why) {
  probe::Reading reading;
  reading.mutable_failure()->set_message(why);
  return reading;
}

const probe::Reading* reading_of(const Gpu& instance, const probe::Reading& whole) {
  const auto found = std::ranges::find_if(whole.instances(), [&](const probe::Reading& one) {
    return std::ranges::count(one.uuids(), instance.id) > 0;
  });
  return found == whole.instances().end() ? nullptr : &*found;
}

}  // namespace

Sampler::Sampler(Loop& loop, const CurrentSettings& settings, probe::Environment environment,
                 core::Ledger& ledger, DeviceRegistry& registry, Discovery& discovery,
                 HealthMonitor& health)
    : settings_(settings),
      ledger_(ledger),
      registry_(registry),
      discovery_(discovery),
      health_(health),
      supervisor_(
          loop, std::move(environment), [&settings] { return settings.read()->sample_interval; },
          *this) {}

void Sampler::restart() {
  const bool detached = registry_.daemon_state().is_detached();
  supervisor_.stop();
  health_.driver_problem.clear();
  heard_driver_ = detached;
  close_all(detached ? "the daemon is detached from the driver" : "waiting for the driver");
  if (!detached) {
    supervisor_.start();
  }
}

void Sampler::stop() {
  supervisor_.stop();
  for (Gpu& gpu : registry_.all()) {
    gpu.close("");
    gpu.saved_at = {};
    registry_.save(gpu);
  }
}

void Sampler::close_all(const std::string& problem) {
  for (Gpu& gpu : registry_.all()) {
    gpu.close(problem);
    health_.refresh(gpu);
  }
}

void Sampler::found(const probe::Inventory& inventory) {
  if (!health_.driver_problem.empty() && !inventory.empty()) {
    log_info("the driver answers again");
  }
  health_.driver_problem = inventory.empty() ? "the driver shows no GPU" : "";
  heard_driver_ = true;
  discovery_.update(inventory);
  first_round_ = want_all_samples();
  for (Gpu& gpu : registry_.all()) {
    health_.refresh(gpu);
  }
  for (const probe::Found& one : inventory) {
    if (Gpu* gpu = registry_.find(one.id)) {
      health_.pass_on_stray_xids(*gpu, one.shows_all_instances);
    }
  }
  bool one_is_closed = false;
  bool may_improve = false;
  for (const probe::Found& one : inventory) {
    const Gpu* gpu = registry_.find(one.id);
    one_is_closed = one_is_closed || gpu == nullptr || !gpu->open;
    may_improve = may_improve || (one.problem.empty() && one.device.missing_may_return);
  }
  retries_for_sources_ = may_improve ? retries_for_sources_ + 1 : 0;
  if (one_is_closed || (may_improve && retries_for_sources_ <= kMostRetriesForSources)) {
    supervisor_.want_new_probe();
  }
}

void Sampler::lost_driver(const std::string& problem, probe::Loss loss) {
  if (loss == probe::Loss::kLibraryAbsent && registry_.all().empty() && !registry_.serving) {
    registry_.reason_not_to_start =
        failure(ErrorCode::kFailedPrecondition, problem,
                ". To try gpuadmit without a GPU, add --simulate 8xh100");
  } else if (problem != health_.driver_problem) {
    log_warning(cat(problem, "; trying again"));
  }
  health_.driver_problem = problem;
  heard_driver_ = true;
  close_all(loss == probe::Loss::kProbeDied ? "" : problem);
}

void Sampler::tick() {
  supervisor_.tick();
  bool all_answer = !registry_.all().empty() && health_.driver_problem.empty();
  for (Gpu& gpu : registry_.all()) {
    if (gpu.has_left) {
      registry_.retire_if_idle(gpu);
      registry_.save(gpu);
    }
    const bool is_lost = !gpu.open && gpu.health.fault.has_value();
    if (!gpu.retired && (is_lost || !gpu.failure.empty())) {
      supervisor_.want_new_probe();
    }
    all_answer = all_answer && (gpu.retired || (gpu.open && gpu.failure.empty()));
  }
  if (all_answer && retries_for_sources_ == 0) {
    supervisor_.reset_back_off();
  }
  expire_samples();
  want_all_samples();
}

void Sampler::expire_samples() {
  const Duration longest = probe::kSilentIntervals * settings_.read()->sample_interval;
  const Instant oldest = now() - longest;
  for (Gpu& gpu : registry_.all()) {
    if (gpu.sampled_at && *gpu.sampled_at < oldest) {
      gpu.sampled_at.reset();
      gpu.problem = cat("no sample for ", format_duration(longest));
      health_.refresh(gpu);
    }
    // A sample that hangs counts as answered, or the daemon's start would wait for it for ever.
    if (gpu.answered_round < gpu.asked_round && is_overdue(gpu)) {
      mark_answered(gpu);
      health_.refresh(gpu);
    }
  }
}

bool Sampler::is_overdue(const Gpu& gpu) const {
  return gpu.asked_at && now() - *gpu.asked_at > supervisor_.call_timeout();
}

void Sampler::want_sample(const core::DeviceId& id) {
  if (Gpu* gpu = registry_.find(id)) {
    (gpu->parent == nullptr ? gpu : gpu->parent)->wanted_round = ++round_;
  }
}

std::uint64_t Sampler::want_all_samples() {
  ++round_;
  for (Gpu& gpu : registry_.all()) {
    gpu.wanted_round = round_;
  }
  return round_;
}

bool Sampler::sampled(std::uint64_t round, Duration timeout) const {
  return std::ranges::all_of(registry_.all(), [&](const Gpu& gpu) {
    return !gpu.open || gpu.answered_round >= round ||
           (gpu.asked_at && now() - *gpu.asked_at >= timeout);
  });
}

bool Sampler::has_figures_of(const core::DeviceId& id, std::uint64_t round) const {
  const Gpu* gpu = registry_.find(id);
  return gpu->open && gpu->answered_round >= round && gpu->failure.empty() && gpu->sampled_at &&
         !is_overdue(*gpu);
}

void Sampler::send_samples() {
  std::vector<probe::Command> commands;
  for (Gpu& gpu : registry_.all()) {
    if (!gpu.open || gpu.parent != nullptr || gpu.asked_at || gpu.wanted_round <= gpu.asked_round) {
      continue;
    }
    for (Gpu* one : registry_.with_instances(gpu)) {
      if (one->open) {
        one->asked_round = round_;
        one->asked_at = now();
        one->asked_serial = one->record ? ledger_.begin_sample(one->id) : 0;
      }
    }
    probe::Command& command = commands.emplace_back();
    command.set_index(gpu.nvml_index.value());
    command.set_sample(true);
    command.set_unified(gpu.draft.value().shares_host_memory());
  }
  if (!commands.empty()) {
    supervisor_.sample(commands);
  }
}

Gpu* Sampler::open_gpu(std::uint32_t index) {
  const auto gpu = std::ranges::find_if(registry_.all(), [&](const Gpu& one) {
    return one.open && one.parent == nullptr && one.nvml_index == index;
  });
  return gpu == registry_.all().end() ? nullptr : &*gpu;
}

void Sampler::read(std::uint32_t index, const probe::Reading& reading) {
  Gpu* const gpu = open_gpu(index);
  if (gpu == nullptr || !gpu->asked_at) {
    return;
  }
  for (Gpu* one : registry_.with_instances(*gpu)) {
    if (one == gpu) {
      take_in(*one, reading);
    } else if (!one->asked_at) {
      continue;
    } else if (reading.has_failure()) {
      take_in(*one, failed_reading(reading.failure().message()));
    } else if (const probe::Reading* own = reading_of(*one, reading)) {
      take_in(*one, *own);
    } else {
      take_in(*one, failed_reading("the driver does not list it"));
    }
  }
  health_.refresh(*gpu);
}

void Sampler::take_in(Gpu& gpu, const probe::Reading& reading) {
  // The process lists alone would miss managed memory, and use of unknown size.
  if (!reading.has_failure() && !reading.has_free_bytes() && should_have_free_figure(gpu)) {
    probe::Reading failed = reading;
    failed.mutable_failure()->set_message("NVML gives no free figure");
    take_in(gpu, failed);
    return;
  }
  const bool succeeded = reading.failure().message().empty();
  // The figures of a late answer may be as old as the question, so nothing is granted on them.
  if (succeeded && is_overdue(gpu)) {
    gpu.sampled_at.reset();
    gpu.problem = "its last sample came too late";
    want_sample(gpu.id);
  } else if (succeeded) {
    gpu.sampled_at = now();
  } else if (reading.changed() || gpu.parent != nullptr) {
    // It may be gone, so its last sample serves no longer.
    gpu.sampled_at.reset();
    gpu.problem = reading.failure().message();
  }
  gpu.asked_at.reset();
  mark_answered(gpu);
  health_.observe(gpu, reading);
  if (succeeded) {
    gpu.draft.value().facts.free_bytes = GPUADMIT_GET(reading, free_bytes);
    registry_.freeze_if_due(gpu);
  }
  if (succeeded && gpu.record) {
    ledger_.apply_sample(gpu.id, gpu.last_sample.update(reading, gpu.asked_serial));
  }
}

void Sampler::xid(std::uint32_t index, const probe::Xid& xid) {
  Gpu* gpu = open_gpu(index);
  // A GPU that hangs has been closed, but an Xid that explains the hang must still fault it.
  for (Gpu& closed : registry_.all()) {
    if (gpu == nullptr && closed.nvml_index == index && closed.parent == nullptr && closed.draft &&
        !closed.retired) {
      gpu = &closed;
    }
  }
  if (gpu != nullptr && xid.has_gpu_instance_id() && gpu->facts().mig_mode.value_or(false)) {
    const std::vector<Gpu*> all = registry_.with_instances(*gpu);
    const auto named = std::find_if(all.begin() + 1, all.end(), [&](const Gpu* one) {
      return one->facts().mig_instance.value().gpu_instance_id == xid.gpu_instance_id();
    });
    if (named == all.end()) {
      health_.note_stray_xid(*gpu, xid.number(), xid.gpu_instance_id());
      return;
    }
    gpu = *named;
  }
  if (gpu != nullptr && health_.observe_xid(*gpu, xid.number())) {
    want_sample(gpu->id);
  }
}

}  // namespace gpuadmit::daemon
