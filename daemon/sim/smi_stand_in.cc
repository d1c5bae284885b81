// An nvidia-smi for the simulated machine: resets, and the two queries that the GPU check makes.
#include <cstdio>
#include <map>

#include "core/base/text.h"
#include "daemon/sim/machine.h"

namespace gpuadmit::sim {
namespace {

int reset(Machine& machine, const std::string& uuid) {
  for (const std::uint32_t index : machine.present()) {
    const Gpu& gpu = machine.state().gpus.at(index);
    if (gpu.uuid.str() != uuid) {
      continue;
    }
    while (machine.state().driver == Driver::kHung) {
      machine.wait_for_change(kForever);
    }
    if (machine.is_open(index) || gpu.reset_fails || gpu.lost) {
      std::printf("Simulated GPU %s could not be reset: %s\n", gpu.pci_address.str().c_str(),
                  machine.is_open(index) ? "In use by another client" : "Unknown Error");
      return 255;
    }
    machine.reinitialise(index);
    std::printf("Simulated GPU %s was reset.\n", gpu.pci_address.str().c_str());
    return 0;
  }
  std::puts("No devices were found");
  return 6;
}

int print_row(const std::map<std::string_view, std::string>& known, std::string_view fields) {
  std::vector<std::string> cells;
  for (const std::string_view field : split(fields, ",")) {
    const auto cell = known.find(field);
    if (cell == known.end()) {
      std::printf("Field %s is not simulated.\n", quote(field).c_str());
      return 2;
    }
    cells.push_back(cell->second);
  }
  std::puts(join(cells, ", ").c_str());
  return 0;
}

int query(Machine& machine, std::string_view fields, bool processes) {
  int status = 0;
  for (const std::uint32_t index : machine.present()) {
    const Gpu& gpu = machine.state().gpus.at(index);
    if (!processes) {
      status |=
          print_row({{"uuid", gpu.uuid.str()},
                     {"name", gpu.name.str()},
                     {"pci.bus_id", "0000" + gpu.pci_address.str()},
                     {"memory.total", gpu.nvml_total == 0 ? "[N/A]" : cat(gpu.nvml_total / kMiB)},
                     {"compute_cap", format_capability(gpu.capability)},
                     {"driver_version", machine.state().driver_version.str()}},
                    fields);
      continue;
    }
    for (const auto& [pid, context] : machine.contexts_on(index)) {
      status |= print_row({{"gpu_uuid", gpu.uuid.str()},
                           {"pid", cat(pid)},
                           {"used_memory", cat(context.bytes / kMiB)}},
                          fields);
    }
  }
  return status;
}

int run(const std::vector<std::string>& words) {
  Machine* machine = Machine::current();
  if (machine == nullptr) {
    std::puts("There is no simulated machine; run this through `gpuadmit-sim exec`.");
    return 9;
  }
  const std::scoped_lock lock(*machine);
  if (words.size() == 3 && words[0] == "--gpu-reset" && words[1] == "-i") {
    return reset(*machine, words[2]);
  }
  if (words.size() == 2 && words[1] == "--format=csv,noheader,nounits") {
    const std::vector<std::string_view> parts = split(words[0], "=");
    if (parts.size() == 2 && (parts[0] == "--query-gpu" || parts[0] == "--query-compute-apps")) {
      return query(*machine, parts[1], parts[0] != "--query-gpu");
    }
  }
  std::puts(
      "The simulated nvidia-smi knows `--gpu-reset -i UUID`, and --query-gpu=FIELDS or\n"
      "--query-compute-apps=FIELDS followed by --format=csv,noheader,nounits.");
  return 2;
}

}  // namespace
}  // namespace gpuadmit::sim

int main(int argc, char** argv) { return gpuadmit::sim::run({argv + 1, argv + argc}); }
