#include "core/schedule/device_notes.h"

#include "core/base/text.h"

namespace gpuadmit::core {
namespace {

using Note = std::string (*)(const Device&, const Demand&, RefusalReason);

std::string title_of(const Device& device) { return cat("GPU ", device.record->device_ordinal); }

std::string on_mig(const Device& device, const Demand& demand, RefusalReason /*reason*/) {
  const std::vector<DeviceId>& named = demand.request.devices;
  const bool is_named = std::ranges::count(named, device.id) > 0;
  const DeviceFacts& facts = device.record->facts;
  if (facts.mig_instance && demand.request.gpu_count > 1 && (named.empty() || is_named)) {
    return "MIG instances do not count, since a process can use one only alone";
  }
  return is_named && facts.mig_mode.value_or(false)
             ? title_of(device) + " is in MIG mode, so name one of its instances"
             : "";
}

std::string on_users(const Device& device, const Demand& demand, RefusalReason /*reason*/) {
  const Request& request = demand.request;
  const bool is_wanted =
      request.devices.empty() || std::ranges::count(request.devices, device.id) > 0;
  return is_wanted && !device.users.include(request.owner)
             ? cat(title_of(device), " is only for ", printable(join(device.users.names, ", ")))
             : "";
}

std::string on_compute_mode(const Device& device, const Demand& demand, RefusalReason /*reason*/) {
  if (!device.suits(demand.request)) {
    return "";
  }
  if (device.record->facts.compute_mode == ComputeMode::kProhibited) {
    return cat("the compute mode of ", title_of(device), " is prohibited");
  }
  return device.account.has_context_for(demand.claim, View::kAfterSample)
             ? ""
             : title_of(device) + " is in exclusive-process mode, which allows one CUDA context";
}

std::string on_unattributed(const Device& device, const Demand& demand, RefusalReason reason) {
  if (reason != RefusalReason::kInsufficientMemory || !device.open() ||
      !device.suits(demand.request)) {
    return "";
  }
  const FreeMemory& free = device.account.free();
  const bool is_shared = device.record->shares_host_memory();
  // status() is costly, and most devices have nothing to say.
  if ((!is_shared && free.doubtful() == 0) || !device.status(demand.claim, 0).limited_by_free) {
    return "";
  }
  if (is_shared) {
    return cat("the host's own programs use ", format_size(free.unattributed()),
               " of the memory of ", title_of(device));
  }
  return cat("the driver attributes ", format_size(free.doubtful()), " of ", title_of(device),
             " to no process, as under WSL2, so it is charged twice if it is the holders': ",
             "see count_unattributed in the config");
}

}  // namespace

std::string device_notes(const Devices& devices, const Demand& demand, RefusalReason reason) {
  std::string notes;
  for (const Note note_on : {on_mig, on_users, on_compute_mode, on_unattributed}) {
    for (const auto& device : devices) {
      if (const std::string note = note_on(*device, demand, reason); !note.empty()) {
        notes += "; " + note;
        break;
      }
    }
  }
  return notes;
}

}  // namespace gpuadmit::core
