// An episode's random host: its GPUs and its limits.
#include "core/device/capacity.h"
#include "tests/core/simulation/episode.h"

namespace gpuadmit::simulation {
namespace {

const core::ClassCatalog& classes() {
  static const core::ClassCatalog catalog = *core::ClassCatalog::build(
      {}, {{"discrete", "",
            "memory = {driver_fixed_bytes = '1GiB', driver_budget_per_mille = 16, unified = false, "
            "util_ceiling = 0.99}"},
           {"unified", "",
            "memory = {driver_fixed_bytes = '640MiB', driver_budget_per_mille = 21, unified = "
            "true, util_ceiling = 0.85}"}});
  return catalog;
}

}  // namespace

std::vector<core::Record> Episode::make_gpus() {
  std::vector<core::Record> records;
  const std::uint32_t count = 1 + few(audit::Machine::kMostGpus);
  for (std::uint32_t ordinal = 0; ordinal < count; ++ordinal) {
    const Bytes total = one_in(2) ? 80 * kGiB : 16 * kGiB + below(100 * kGiB);
    const core::DiscoveredDevice device{
        .ordinal = ordinal,
        .cuda_total_bytes = total,
        .host_total_bytes = total,
        .facts = {.compute_capability = Capability{8 + few(2), 0}, .integrated = one_in(4)}};
    const core::DeviceSettings settings{
        .ownership = {one_in(4) ? std::optional(total / 2) : std::nullopt},
        .backend_reserve_bytes = one_in(4) ? below(2 * kGiB) : 0,
        .max_active_attempts = 2 + few(8),
        .stream_pool_size = 4 + few(12)};
    records.push_back(*core::make_record(device, settings, classes()));
    machine_.add_gpu(total);
  }
  return records;
}

audit::Bounds Episode::make_bounds() {
  return {1 + below(8), one_in(4) ? below(8 * kGiB) : 20 * kGiB + below(100 * kGiB),
          one_in(4) ? 0 : some_time(4000)};
}

}  // namespace gpuadmit::simulation
