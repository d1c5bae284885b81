// gpuadmit drain, resume, detach, attach and reload.
#include <algorithm>

#include "client/cli/commands.h"
#include "client/cli/console.h"
#include "client/cli/phrases.h"
#include "core/base/check.h"

namespace gpuadmit::cli {
namespace {

template <class Request>
Result<int> change_one(Request request, const Arguments& arguments, Console& console) {
  request.set_device(arguments.device);
  GPUADMIT_ASSIGN(const auto response, console.daemon.call(request));
  console.show(response, state_of(response.device()) + "\n");
  return kDone;
}

template <class Request>
Result<int> change_all(const Request& request, Console& console) {
  GPUADMIT_ASSIGN(const auto response, console.daemon.call(request));
  std::string text;
  for (const v1::DeviceStatus& device : response.devices()) {
    text += state_of(device) + "\n";
  }
  console.show(response, text);
  return kDone;
}

}  // namespace

Result<int> drain(const Arguments& arguments, Console& console) {
  return change_one(v1::DrainRequest(), arguments, console);
}

Result<int> resume(const Arguments& arguments, Console& console) {
  v1::ResumeRequest request;
  request.set_clear_fault(arguments.clear_fault);
  return change_one(request, arguments, console);
}

Result<int> detach(const Arguments& /*arguments*/, Console& console) {
  return change_all(v1::DetachRequest(), console);
}

Result<int> attach(const Arguments& arguments, Console& console) {
  if (!std::ranges::all_of(arguments.was_reset, is_utf8)) {
    return invalid("--was-reset: must be UTF-8 text");
  }
  v1::AttachRequest request;
  request.mutable_was_reset()->Add(arguments.was_reset.begin(), arguments.was_reset.end());
  return change_all(request, console);
}

Result<int> reload(const Arguments& /*arguments*/, Console& console) {
  GPUADMIT_ASSIGN(const auto response, console.daemon.call(v1::ReloadRequest()));
  std::string text = response.config_file().empty()
                         ? "there is no config file, so the defaults apply\n"
                         : cat("reloaded ", printable(response.config_file()), "\n");
  for (const std::string& change : response.awaiting_restart()) {
    text += cat("waits for a restart of the daemon: ", printable(change), "\n");
  }
  for (const std::string& warning : response.warnings()) {
    text += cat("warning: ", printable(warning), "\n");
  }
  console.show(response, text);
  return kDone;
}

}  // namespace gpuadmit::cli
