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

}  // namespace

Sampler::Sampler(Loop& loop, const CurrentSettings& settings, probe::Environment environment,
                 core::Ledger& ledger, DeviceRegistry& registry, HealthMonitor& health)
    : settings_(settings),
      ledger_(ledger),
      registry_(registry),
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
  registry_.update(inventory);
  first_round_ = want_all_samples();
  for (Gpu& gpu : registry_.all()) {
    health_.refresh(gpu);
  }
  bool one_is_closed = false;
  bool may_improve = false;
  for (const probe::Found& one : inventory) {
    one_is_closed = one_is_closed || !one.problem.empty();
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
                ". To try gpuadmit without a GPU, run: gpuadmitd --simulate 8xh100");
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
  if (const auto gpu = std::ranges::find(registry_.all(), id, &Gpu::id);
      gpu != registry_.all().end()) {
    gpu->wanted_round = ++round_;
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

void Sampler::send_samples() {
  std::vector<probe::Command> commands;
  for (Gpu& gpu : registry_.all()) {
    if (!gpu.open || gpu.asked_at || gpu.wanted_round <= gpu.asked_round) {
      continue;
    }
    gpu.asked_round = round_;
    gpu.asked_at = now();
    probe::Command& command = commands.emplace_back();
    command.set_index(gpu.nvml_index.value());
    command.set_sample(true);
    command.set_serial(gpu.record ? ledger_.begin_sample(gpu.id) : 0);
    command.set_unified(gpu.draft.value().shares_host_memory());
  }
  if (!commands.empty()) {
    supervisor_.sample(commands);
  }
}

Gpu* Sampler::open_gpu(std::uint32_t index) {
  const auto gpu = std::ranges::find_if(
      registry_.all(), [&](const Gpu& one) { return one.open && one.nvml_index == index; });
  return gpu == registry_.all().end() ? nullptr : &*gpu;
}

void Sampler::read(std::uint32_t index, const probe::Reading& reading) {
  Gpu* const gpu = open_gpu(index);
  if (gpu == nullptr || !gpu->asked_at) {
    return;
  }
  const bool succeeded = reading.failure().message().empty();
  // The figures of a late answer may be as old as the question, so nothing is granted on them.
  if (succeeded && is_overdue(*gpu)) {
    gpu->sampled_at.reset();
    gpu->problem = "its last sample came too late";
    want_sample(gpu->id);
  } else if (succeeded) {
    gpu->sampled_at = now();
  }
  gpu->asked_at.reset();
  mark_answered(*gpu);
  health_.observe(*gpu, reading);
  if (succeeded) {
    gpu->draft.value().facts.free_bytes = GPUADMIT_GET(reading, free_bytes);
    registry_.freeze_if_due(*gpu);
  }
  if (succeeded && gpu->record) {
    ledger_.apply_sample(gpu->id, probe::sample_of(reading));
  }
  health_.refresh(*gpu);
}

void Sampler::xid(std::uint32_t index, std::uint32_t number) {
  Gpu* gpu = open_gpu(index);
  // A GPU that hangs has been closed, but an Xid that explains the hang must still fault it.
  for (Gpu& closed : registry_.all()) {
    if (gpu == nullptr && closed.nvml_index == index && closed.draft && !closed.retired) {
      gpu = &closed;
    }
  }
  if (gpu != nullptr && health_.observe_xid(*gpu, number)) {
    want_sample(gpu->id);
  }
}

}  // namespace gpuadmit::daemon
