// gpuadmitd.
#include <csignal>
#include <cstdio>

#include "daemon/base/log.h"
#include "daemon/probe/child.h"
#include "daemon/service/offline_commands.h"
#include "daemon/service/service.h"
#include "daemon/store/store.h"

namespace gpuadmit::daemon {
namespace {

Status perform(const Options& options) {
  if (!options.check_config && !options.print_records && !options.start_afresh) {
    return serve(options);
  }
  const auto text = options.check_config    ? check_config(options)
                    : options.print_records ? print_records(options)
                                            : store::Store::start_afresh(options.state_dir);
  if (!text) {
    return text.error();
  }
  std::puts(text->c_str());
  return Done{};
}

int run(int argc, char** argv) {
  // A reader that has gone, and a file that may not grow, are errors to handle like any other.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  if (argc == 2 && (argv[1] == probe::kNvmlChild || argv[1] == probe::kCudaChild)) {
    probe::run_child(argv[1]);
  }
  const auto options = parse_options(argc, argv);
  if (!options) {
    return options.error();
  }
  const Status done = perform(*options);
  flush_log();
  if (!done) {
    report_fatal(done.error().message);
  }
  return done ? 0 : 1;
}

}  // namespace
}  // namespace gpuadmit::daemon

int main(int argc, char** argv) { return gpuadmit::daemon::run(argc, argv); }
