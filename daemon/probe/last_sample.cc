#include "daemon/probe/last_sample.h"

#include "core/base/check.h"
#include "daemon/probe/probe.pb.h"
#include "proto/fields.h"

namespace gpuadmit::probe {
namespace {

std::vector<core::GpuProcess> parse_processes(const std::string& serialized) {
  Processes processes;
  invariant(processes.ParseFromString(serialized), "the probe's list of processes can be read");
  std::vector<core::GpuProcess> all;
  for (const Process& process : processes.all()) {
    core::GpuProcess& out = all.emplace_back();
    out = {.id = {process.pids(0), process.start_ticks(0)},
           .bytes = process.bytes(),
           .user = process.user(),
           .name = process.name(),
           .cgroups = {process.cgroups().begin(), process.cgroups().end()},
           .graphics_only = process.graphics_only(),
           .uid = GPUADMIT_GET(process, uid)};
    for (int i = 1; i < process.pids_size(); ++i) {
      out.ancestors.push_back({process.pids(i), process.start_ticks(i)});
    }
  }
  return all;
}

}  // namespace

const core::Sample& LastSample::update(const Reading& reading, std::uint64_t serial) {
  if (reading.processes() != processes_) {
    processes_ = reading.processes();
    sample_.processes = parse_processes(processes_);
  }
  sample_.serial = serial;
  sample_.free_bytes = GPUADMIT_GET(reading, free_bytes);
  sample_.mps_serves = reading.mps_serves();
  sample_.active_pids.reset();
  if (reading.tells_activity()) {
    sample_.active_pids.emplace(reading.active_pids().begin(), reading.active_pids().end());
  }
  sample_.taken = std::chrono::steady_clock::now();
  return sample_;
}

}  // namespace gpuadmit::probe
