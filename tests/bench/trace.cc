// Plays jobs through the ledger, on their own clock.
#include "tests/bench/rig.h"

namespace gpuadmit::bench {
namespace {

using Hours = std::chrono::duration<double, std::ratio<3600>>;

struct Job {
  core::Instant arrival;
  Duration length{};
  std::uint32_t gpus = 0;
  Bytes thousandths = 0;  // of each GPU, with the job's context
  std::int32_t priority = 0;
};

std::vector<Job> read_jobs(std::istream& lines) {
  std::vector<Job> jobs;
  std::int64_t arrival = 0;
  std::int64_t length = 0;
  for (Job job; lines >> arrival >> length >> job.gpus >> job.thousandths >> job.priority;) {
    job.arrival = core::Instant(Duration(arrival));
    job.length = Duration(length);
    jobs.push_back(job);
  }
  require(lines.eof() && !jobs.empty(), "the jobs cannot be read");
  return jobs;
}

}  // namespace

Figures replay_jobs(std::istream& lines, const std::string& policy) {
  const std::vector<Job> jobs = read_jobs(lines);
  Rig rig;
  core::Limits limits = rig.ledger.limits();
  limits.hold = policy == "forever" ? kForever : limits.hold;
  rig.ledger.set_limits(limits);
  const Bytes whole = rig.ledger.devices()[0]->record->resource_profile.grantable_bytes + kGiB;
  const auto job_of = [&](const core::Grant& grant) -> const Job& {
    return jobs[grant.request.process.value().pid - 1];
  };

  // Each grant ends when its job is done, or a preempted one when its grace is over.
  std::set<std::pair<core::Instant, core::GrantId>> endings;
  std::vector<double> waits;  // of the jobs that are not best effort
  Figures figures = {{"jobs", static_cast<double>(jobs.size())},
                     {"served", 0},
                     {"preempted", 0},
                     {"lost", 0},
                     {"best_effort", 0}};
  rig.on_grant = [&](const core::Grant& grant) {
    const Job& job = job_of(grant);
    endings.emplace(rig.now + job.length, grant.id);
    if (job.priority >= 0) {
      waits.push_back(Hours(rig.now - job.arrival).count());
    }
  };
  const auto end = [&](const core::Grant& grant) {
    const Job& job = job_of(grant);
    const double gpu_hours = Hours(rig.now - grant.created).count() * job.gpus *
                             static_cast<double>(job.thousandths) / 1000;
    if (rig.now == grant.created + job.length) {
      ++figures["served"];
      figures["best_effort"] += job.priority < 0 ? gpu_hours : 0;
      rig.ledger.end(grant.id, {});
      return;
    }
    // It has no checkpoint, so it starts again from the beginning.
    ++figures["preempted"];
    figures["lost"] += gpu_hours;
    core::Request again = grant.request;
    again.requeues = core::format_grant_id(grant.id);
    again.request_id.clear();
    rig.acquire(std::move(again), kForever);
  };
  for (auto next = jobs.begin(); next != jobs.end() || !endings.empty();) {
    rig.now = std::min({next == jobs.end() ? core::kNever : next->arrival,
                        endings.empty() ? core::kNever : endings.begin()->first,
                        rig.ledger.next_deadline()});
    while (!endings.empty() && endings.begin()->first <= rig.now) {
      if (const core::Grant* grant =
              rig.ledger.grant(endings.extract(endings.begin()).value().second)) {
        end(*grant);
      }
    }
    rig.sample();
    for (; next != jobs.end() && next->arrival <= rig.now; ++next) {
      const Bytes bytes = std::max(whole * next->thousandths / 1000, kGiB + kMiB) - kGiB;
      core::Request request = rig.request(bytes);
      request.gpu_count = next->gpus;
      request.priority = next->priority;
      request.preemptible = policy == "preemptible" && next->priority < 0;
      rig.acquire(std::move(request), kForever);
    }
    for (const core::GrantId id : std::exchange(rig.recalled, {})) {
      if (const core::Grant* grant = rig.ledger.grant(id); grant != nullptr && grant->recall) {
        endings.emplace(grant->recall->deadline, id);
      }
    }
  }
  figures["mean"] = figures["longest"] = figures["waited"] = 0;
  for (const double wait : waits) {
    figures["mean"] += wait / static_cast<double>(waits.size());
    figures["longest"] = std::max(figures["longest"], wait);
    figures["waited"] += wait > 0 ? 100 / static_cast<double>(waits.size()) : 0;
  }
  return figures;
}

}  // namespace gpuadmit::bench
