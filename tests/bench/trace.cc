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

Figures replay_jobs(std::istream& lines, const std::string& hold) {
  const std::vector<Job> jobs = read_jobs(lines);
  Rig rig;
  core::Limits limits = rig.ledger.limits();
  limits.hold = hold == "forever" ? kForever : limits.hold;
  rig.ledger.set_limits(limits);
  const Bytes whole = rig.ledger.devices()[0]->record->resource_profile.grantable_bytes + kGiB;

  std::multimap<core::Instant, core::GrantId> endings;
  std::vector<double> waits;  // of the jobs that are not best effort
  Figures figures = {{"jobs", static_cast<double>(jobs.size())}, {"served", 0}};
  rig.on_grant = [&](const core::Grant& grant) {
    const Job& job = jobs[grant.request.process.value().pid - 1];
    endings.emplace(rig.now + job.length, grant.id);
    ++figures["served"];
    if (job.priority >= 0) {
      waits.push_back(Hours(rig.now - job.arrival).count());
    }
  };
  for (auto next = jobs.begin(); next != jobs.end() || !endings.empty();) {
    rig.now = std::min({next == jobs.end() ? core::kNever : next->arrival,
                        endings.empty() ? core::kNever : endings.begin()->first,
                        rig.ledger.next_deadline()});
    for (; !endings.empty() && endings.begin()->first <= rig.now; endings.erase(endings.begin())) {
      rig.ledger.end(endings.begin()->second, {});
    }
    rig.sample();
    for (; next != jobs.end() && next->arrival <= rig.now; ++next) {
      const Bytes bytes = std::max(whole * next->thousandths / 1000, kGiB + kMiB) - kGiB;
      core::Request request = rig.request(bytes);
      request.gpu_count = next->gpus;
      request.priority = next->priority;
      rig.acquire(std::move(request), kForever);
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
