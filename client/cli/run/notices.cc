#include "client/cli/run/notices.h"

#include "core/base/text.h"

namespace gpuadmit::cli {

void tell_of_refusal(const Console& console, const v1::AcquireResponse& response) {
  std::ignore = console.refuse(response, response.refusal());
  if (response.refusal().reason() == v1::Refusal::WOULD_DEADLOCK && !console.json) {
    say("Run the command without `gpuadmit run` to share the enclosing grant, lower\n"
        "either --mem, or give --wait if that grant will shrink or be released.");
  }
}

void Notices::update(const v1::Grant& grant, bool has_limit, bool limit_is_attached) {
  for (const v1::GrantDevice& device : grant.devices()) {
    if (has_limit && !limit_is_attached && device.used_bytes() > 0 &&
        !std::exchange(escaped_, true)) {
      say_in_passing(cat("gpuadmit: the command uses GPU ", device.device_ordinal(),
                         " without the limit of grant ", grant.id(),
                         ". Something that starts it, such as sudo or a container, has ",
                         "dropped LD_PRELOAD or hides the library"));
    }
    if (device.overrun_bytes() > 0 && std::exchange(overran_, grant.bytes()) != grant.bytes()) {
      say_in_passing(cat(
          "gpuadmit: the command overruns grant ", grant.id(), " of ", format_size(grant.bytes()),
          " by ", format_size(device.overrun_bytes()), " on GPU ", device.device_ordinal(),
          ", which can make its neighbours fail. Raise --mem, ",
          "declare its CUDA processes with --processes", has_limit ? "" : ", or use --enforce"));
    }
  }
}

}  // namespace gpuadmit::cli
