// Samples and health. fleet_discovery.cc decides which GPUs there are.
#include "daemon/coordinator/fleet.h"

#include <algorithm>

#include "core/base/check.h"
#include "proto/fields.h"

namespace gpuadmit::daemon {
namespace {

// An old energy figure can only miss a reset, never invent one, so it is stored seldom.
constexpr Duration kEnergySaveInterval = std::chrono::minutes(1);
constexpr const char* kDetached = "the daemon is detached from the driver";

}  // namespace

Fleet::Fleet(Loop& loop, const Settings& settings, probe::Environment environment,
             core::Ledger& ledger, store::Store& store, Journal& journal)
    : settings_(settings),
      ledger_(ledger),
      store_(store),
      journal_(journal),
      supervisor_(loop, std::move(environment), settings.sample_interval, *this) {}

void Fleet::restore(const store::State& stored, store::DaemonState daemon) {
  daemon_ = std::move(daemon);
  generations_ = stored.generations;
  last_record_ = stored.last_record;
  for (const store::DeviceState& device : stored.devices) {
    Slot& slot = slots_.emplace_back(Slot{device});
    slot.saved = device;
    if (!slot.retired) {
      ledger_.set_record(slot.id, slot.record, now());
    }
  }
  store_.put_durably(store::row_of(daemon_));
  save_generations();
}

void Fleet::start() {
  looked_ = detached();
  close_all(detached() ? kDetached : "waiting for the driver");
  if (!detached()) {
    supervisor_.start();
  }
}

void Fleet::stop() {
  supervisor_.stop();
  for (Slot& slot : slots_) {
    slot.open = false;
    slot.saved_at = {};
    save(slot);
  }
}

void Fleet::set_daemon_state(store::DaemonState daemon) {
  const bool was_detached = detached();
  daemon_ = std::move(daemon);
  store_.put_durably(store::row_of(daemon_));
  if (detached() != was_detached) {
    supervisor_.stop();
    driver_problem_.clear();
    start();
  }
}

// With an empty `problem` the last samples go on serving until they are too old.
void Fleet::close_all(const std::string& problem) {
  for (Slot& slot : slots_) {
    slot.open = slot.held_open = false;
    slot.asked_at.reset();
    if (!problem.empty()) {
      slot.problem = problem;
      slot.sampled_at.reset();
    }
    refresh(slot);
  }
}

void Fleet::lost_driver(const std::string& problem, probe::Loss loss) {
  if (loss == probe::Loss::kLibraryAbsent && slots_.empty() && !serving_) {
    reason_to_stop_ = failure(ErrorCode::kFailedPrecondition, problem,
                              ". To try gpuadmit without a GPU, run: gpuadmitd --simulate 8xh100");
  } else if (problem != driver_problem_) {
    log_warning(cat(problem, "; trying again"));
  }
  driver_problem_ = problem;
  looked_ = true;
  close_all(loss == probe::Loss::kProbeDied ? "" : problem);
}

void Fleet::tick() {
  supervisor_.tick();
  bool all_is_well = true;
  for (Slot& slot : slots_) {
    if (slot.has_left) {
      retire_if_idle(slot);
      save(slot);
    }
    const bool is_lost = !slot.open && slot.health.fault.has_value();
    if (!slot.retired && (is_lost || !slot.failure.empty())) {
      supervisor_.look_again();
    }
    all_is_well = all_is_well && (slot.retired || (slot.open && slot.failure.empty()));
  }
  if (all_is_well && driver_problem_.empty() && !slots_.empty() && retries_for_sources_ == 0) {
    supervisor_.all_is_well();
  }
  notice_silence();
  want_all_samples();
}

void Fleet::notice_silence() {
  const Instant oldest = now() - probe::kSilentIntervals * settings_.sample_interval;
  for (Slot& slot : slots_) {
    if (slot.sampled_at && *slot.sampled_at < oldest) {
      slot.sampled_at.reset();
      slot.problem = cat("no sample for ",
                         format_duration(probe::kSilentIntervals * settings_.sample_interval));
      refresh(slot);
    }
    // Neither the first answer nor a record waits for ever on a sample.
    if (slot.asked_at && slot.answered_round < slot.asked_round && is_overdue(*slot.asked_at)) {
      slot.answered_round = slot.asked_round;
      refresh(slot);
    }
  }
}

bool Fleet::is_overdue(Instant asked_at) const { return now() - asked_at > supervisor_.patience(); }

void Fleet::want_sample(const core::DeviceId& id) {
  if (const auto slot = std::ranges::find(slots_, id, &Slot::id); slot != slots_.end()) {
    slot->wanted_round = ++round_;
  }
}

std::uint64_t Fleet::want_all_samples() {
  ++round_;
  for (Slot& slot : slots_) {
    slot.wanted_round = round_;
  }
  return round_;
}

bool Fleet::sampled(std::uint64_t round, Duration patience) const {
  return std::ranges::all_of(slots_, [&](const Slot& slot) {
    return !slot.open || slot.answered_round >= round ||
           (slot.asked_at && now() - *slot.asked_at >= patience);
  });
}

void Fleet::send_samples() {
  std::vector<probe::Command> commands;
  for (Slot& slot : slots_) {
    if (!slot.open || slot.asked_at || slot.wanted_round <= slot.asked_round) {
      continue;
    }
    slot.asked_round = round_;
    slot.asked_at = now();
    probe::Command& command = commands.emplace_back();
    command.set_index(slot.nvml_index.value());
    command.set_sample(true);
    command.set_serial(ledger_.device(slot.id) == nullptr ? 0 : ledger_.begin_sample(slot.id));
    command.set_unified(slot.draft.value().shares_host_memory());
  }
  if (!commands.empty()) {
    supervisor_.sample(commands);
  }
}

Fleet::Slot* Fleet::open_slot(std::uint32_t index) {
  const auto slot = std::ranges::find_if(
      slots_, [&](const Slot& one) { return one.open && one.nvml_index == index; });
  return slot == slots_.end() ? nullptr : &*slot;
}

core::Incarnation Fleet::incarnation(const Slot& slot) const {
  const core::DeviceFacts& facts = slot.draft.value().facts;
  return {daemon_.boot_id, facts.driver_version.value_or(""), facts.mig_mode};
}

void Fleet::read(std::uint32_t index, const probe::Reading& reading) {
  Slot* const slot = open_slot(index);
  if (slot == nullptr || !slot->asked_at) {
    return;
  }
  const bool is_stale = is_overdue(*std::exchange(slot->asked_at, std::nullopt));
  slot->answered_round = slot->asked_round;
  slot->failure = reading.failure().message();
  const bool held_open = std::exchange(slot->held_open, slot->failure.empty());
  if (reading.failure().fault()) {
    slot->health.observe_driver_error(slot->failure);
  }
  if (slot->failure.empty()) {
    slot->reset_sign = slot->health
                           .observe({incarnation(*slot), GPUADMIT_GET(reading, recovery_action),
                                     GPUADMIT_GET(reading, energy_millijoules),
                                     reading.persistence_mode(), held_open})
                           .value_or(slot->reset_sign);
    slot->draft.value().facts.free_bytes = GPUADMIT_GET(reading, free_bytes);
    // Its figures may be as old as the question, so nothing is granted on them.
    slot->sampled_at = is_stale ? std::nullopt : std::optional(now());
    if (is_stale) {
      slot->problem = "its last sample came too late";
      want_sample(slot->id);
    }
    // Bad news goes before the sample and good news after it: each of them serves the queue.
    if (condition(*slot).health != Health::kHealthy) {
      apply_condition(*slot);
    }
    freeze_if_due(*slot);
    ledger_.apply_sample(slot->id, probe::sample_of(reading), now());
  }
  refresh(*slot);
}

void Fleet::xid(std::uint32_t index, std::uint32_t number) {
  Slot* slot = open_slot(index);
  // A GPU that hangs is closed, and the Xids that explain a hang are fatal.
  for (auto closed = slots_.begin(); slot == nullptr && closed != slots_.end(); ++closed) {
    slot = closed->nvml_index == index && closed->draft && !closed->retired ? &*closed : nullptr;
  }
  if (slot == nullptr) {
    return;
  }
  const bool fatal = settings_.xids.fatal.contains(number);
  const bool of_application = settings_.xids.application.contains(number);
  // A failing application can raise thousands a second.
  Instant& noted = slot->xids_noted[number];
  if (now() - noted >= std::chrono::seconds(1) || (fatal && !slot->health.fault)) {
    noted = now();
    journal_.note(v1::Event::XID, of_application ? LogLevel::kInfo : LogLevel::kWarning, slot->id,
                  cat(title(*slot), ": Xid ", number, fatal ? ", which is fatal" : "",
                      of_application ? ", which concerns one application" : ""));
  }
  if (fatal) {
    slot->reset_sign =
        slot->health.observe_fatal_xid(number, incarnation(*slot)).value_or(slot->reset_sign);
    refresh(*slot);
  }
  if (!of_application) {
    want_sample(slot->id);
  }
}

core::Condition Fleet::condition(const Slot& slot) const {
  if (slot.sampled_at) {
    return slot.health.condition("");
  }
  const std::string& failure = slot.failure.empty() ? driver_problem_ : slot.failure;
  const std::string problem = slot.problem.empty() ? "waiting for its first sample" : slot.problem;
  return slot.health.condition(failure.empty() || failure == problem ? problem
                                                                     : cat(problem, ": ", failure));
}

void Fleet::apply_condition(Slot& slot) {
  const core::Device* device = ledger_.device(slot.id);
  core::Condition next = condition(slot);
  if (device == nullptr || device->condition == next) {
    return;
  }
  const bool faulted = next.health == Health::kFaulted;
  if (next.health != device->condition.health && (serving_ || faulted)) {
    const auto level = next.health == Health::kUnknown ? LogLevel::kWarning : LogLevel::kInfo;
    journal_.note(
        v1::Event::HEALTH, faulted ? LogLevel::kError : level, slot.id,
        cat(title(slot), " is ",
            v1::DeviceStatus::Health_Name(static_cast<v1::DeviceStatus::Health>(next.health)),
            next.cause.empty() ? "" : ": ", next.cause));
  }
  ledger_.set_condition(slot.id, std::move(next), now());
}

void Fleet::refresh(Slot& slot) {
  if (!slot.retired) {
    freeze_if_due(slot);
    apply_condition(slot);
  }
  save(slot);
}

void Fleet::save(Slot& slot) {
  if (!slot.record) {
    return;
  }
  store::DeviceState& saved = slot.saved;
  const auto saved_energy =
      std::exchange(saved.health.energy_millijoules, slot.health.energy_millijoules);
  const bool matters = saved.health != slot.health || saved.record != slot.record ||
                       saved.retired != slot.retired || saved.nvml_index != slot.nvml_index;
  if (matters) {
    store_.put_durably(store::row_of(slot));
  } else if (slot.health.energy_millijoules < saved_energy ||
             now() - slot.saved_at > kEnergySaveInterval) {
    store_.put(store::row_of(slot));
  } else {
    return;
  }
  saved = static_cast<const store::DeviceState&>(slot);
  slot.saved_at = now();
}

void Fleet::save_generations() {
  generations_.backend = daemon_.backend_generation;
  for (const Slot& slot : slots_) {
    generations_.devices[slot.id] = slot.health.generation;
  }
  store_.put(generations_);
}

void Fleet::save_attributions() {
  for (const auto& device : ledger_.devices()) {
    Slot& slot = *std::ranges::find(slots_, device->id, &Slot::id);
    if (std::exchange(slot.saved_revision, device->account.revision()) !=
        device->account.revision()) {
      store_.put(store::row_of(slot.key, device->account.attributions()));
    }
  }
}

}  // namespace gpuadmit::daemon
