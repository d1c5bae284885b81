#include "core/device/device_status.h"

#include "core/base/text.h"

namespace gpuadmit {
namespace {

std::string row(std::string_view sign, Bytes bytes, std::string_view what) {
  const std::string size = format_size(bytes);
  return cat("    ", sign, std::string(size.size() < 9 ? 10 - size.size() : 1, ' '), size, "  ",
             what, "\n");
}

std::string charge(Bytes bytes, std::string_view what) {
  return bytes == 0 ? "" : row("-", bytes, what);
}

// The listed uses of one kind, then whatever of `total` they leave out.
std::string charges(const DeviceStatus& device, UseKind kind, Bytes total, std::string_view word) {
  std::string text;
  for (const Use& use : device.uses) {
    if (use.kind == kind && total > 0) {
      text += charge(use.bytes, cat(word, describe(use)));
      total = saturating_sub(total, use.bytes);
    }
  }
  return text + charge(total, cat(word, "others"));
}

std::string arithmetic(const DeviceStatus& device) {
  std::string text = cat(
      "  GPU ", device.device_ordinal, "  ", printable(device.model_name.value_or("unnamed")), "  ",
      format_size(device.grantable_bytes), " grantable (", format_size(device.capacity_bytes),
      " less the driver's ", format_size(device.driver_bytes), ")\n");
  if (!device.cause.empty()) {
    return text + cat("    grants nothing: ", printable(device.cause), "\n");
  }
  text += charges(device, UseKind::kGranted, device.granted_bytes, "granted   ");
  text += charges(device, UseKind::kOverrun, device.overrun_bytes, "overrun   ");
  text += charges(device, UseKind::kOrphan, device.orphan_bytes, "orphan    ");
  text += charges(device, UseKind::kForeign, device.foreign_bytes, "foreign   ");
  text += charge(device.held_back_bytes, "held back until the next sample");
  text += charge(device.context_bytes, "the driver's share for the holders' further CUDA contexts");
  text += charge(device.own_context_bytes, "the driver's share for your process's CUDA context");
  if (device.limited_by_free) {
    text += "    but less is really free:\n" + row(" ", device.free_bytes, "free");
    for (const Use& use : device.uses) {
      if (use.kind == UseKind::kForeign && device.foreign_bytes == 0) {
        text += cat("                 after ", format_size(use.bytes), " of ", describe(use), "\n");
      }
    }
    text += charge(device.unallocated_bytes, "granted and not yet allocated");
    text += charge(device.kept_free_bytes, "kept free (backend reserve and host floor)");
    const Bytes left =
        saturating_sub(device.free_bytes, device.unallocated_bytes + device.kept_free_bytes);
    text += charge(saturating_sub(left, device.available_bytes), "the driver's share for you");
  }
  text += row("=", device.available_bytes, "available");
  if (device.free_attempts == 0 || device.free_streams == 0) {
    text += cat("    ", device.free_attempts, " attempts and ", device.free_streams,
                " streams are free\n");
  }
  return text;
}

}  // namespace

std::string describe(const Use& use) {
  const std::string pid = use.pid == 0 ? "" : cat(use.user.empty() ? "" : ", ", "pid ", use.pid);
  const std::string whose = use.user.empty() && pid.empty() ? "" : cat(" (", use.user, pid, ")");
  return printable(cat(use.name.empty() ? "unnamed" : use.name, whose));
}

std::string describe(const std::vector<DeviceStatus>& devices) {
  std::string text;
  for (const DeviceStatus& device : devices) {
    text += arithmetic(device);
  }
  return text;
}

}  // namespace gpuadmit
