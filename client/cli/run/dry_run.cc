#include "client/cli/run/dry_run.h"

#include "client/cli/commands.h"
#include "client/cli/output.pb.h"
#include "client/cli/run/launcher.h"
#include "client/cli/run/notices.h"
#include "core/base/check.h"

namespace gpuadmit::cli {

Result<int> dry_run(const Arguments& arguments, Console& console) {
  Launcher launcher(arguments, console, {});
  const Result<v1::GetStatusResponse> status = console.fresh_status();
  GPUADMIT_TRY(launcher.check_command(status));
  GPUADMIT_TRY(launcher.make_request(status));
  GPUADMIT_ASSIGN(const v1::AcquireResponse response, launcher.acquire());
  if (response.has_refusal()) {
    tell_of_refusal(console, response);
    return kRunFailed;
  }
  GPUADMIT_ASSIGN(const Launch launch, launcher.prepare(response.grant(), nullptr));
  DryRunOutput output;
  *output.mutable_grant() = response.grant();
  std::string text;
  for (const auto& [name, value] : launch.command.environment) {
    (*output.mutable_environment())[name] = value.value_or("");
    text += cat(name, "=", shell_quoted(value.value_or("")), " \\\n");
  }
  for (const std::string& word : launch.command.arguments) {
    text += cat(output.command().empty() ? "" : " ", shell_quoted(word));
    output.add_command(word);
  }
  if (const Invocation& first = launcher.preflight().first_invocation;
      first.engine != nullptr && first.place != Invocation::Place::kHidden) {
    output.set_engine(first.engine->name);
  }
  output.set_enforce(launcher.preflight().limit_library.has_value());
  if (!launch.ready_url.empty()) {
    output.set_ready_url(launch.ready_url);
  }
  console.show(output, text + "\n");
  return kDone;
}

}  // namespace gpuadmit::cli
