// gpuadmit: runs the command that its arguments name, and turns an error into an exit status.
#include <unistd.h>

#include "client/cli/commands.h"
#include "client/cli/console.h"
#include "client/cli/phrases.h"

namespace gpuadmit::cli {
namespace {

int exit_status(ErrorCode code) {
  if (code == ErrorCode::kInvalidArgument) {
    return kUsage;
  }
  return code == ErrorCode::kNoDaemon ? kNoDaemon : kError;
}

[[noreturn]] void perform(const Arguments& arguments) {
  Console console(arguments.socket, arguments.json);
  const Result<int> done = arguments.command(arguments, console);
  const int status = done ? *done : arguments.is_run ? kRunFailed : exit_status(done.error().code);
  if (!done) {
    console.fail(status, with_flag(done.error()).message);
  }
  // Nothing is buffered, and shutting gRPC down would take longer than the command did.
  _exit(status);
}

}  // namespace
}  // namespace gpuadmit::cli

int main(int argc, char** argv) {
  if (argc == 2 && std::string_view(argv[0]) == gpuadmit::cli::kModelKeeper) {
    gpuadmit::cli::keep_model(argv[1]);
  }
  const auto arguments = gpuadmit::cli::parse_arguments({argv + 1, argv + argc});
  if (!arguments) {
    return arguments.error();
  }
  gpuadmit::cli::perform(*arguments);
}
