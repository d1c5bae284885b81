// The commands. Each returns its exit status, or an error from which one follows.
#pragma once

#include "client/cli/arguments.h"

namespace gpuadmit::cli {

enum ExitStatus {
  kDone = 0,
  kError = 1,
  kUsage = 2,
  kRefusedForNow = 3,
  kNeverFits = 4,
  kNoDaemon = 5,
  kRecalled = 75,  // of `run`: EX_TEMPFAIL
  // Of `run`, as of timeout(1).
  kRunFailed = 125,
  kCannotExecute = 126,
  kCommandNotFound = 127,
};

inline int exit_status_of_spawn(const Error& error) {
  return error.code == ErrorCode::kNotFound ? kCommandNotFound : kCannotExecute;
}

// status.cc
Result<int> show_status(const Arguments& arguments, Console& console);
// lists.cc
Result<int> show_records(const Arguments& arguments, Console& console);
Result<int> show_grants(const Arguments& arguments, Console& console);
Result<int> show_events(const Arguments& arguments, Console& console);
// usage.cc
Result<int> show_usage(const Arguments& arguments, Console& console);
// admission.cc
Result<int> acquire(const Arguments& arguments, Console& console);
Result<int> release(const Arguments& arguments, Console& console);
Result<int> renew(const Arguments& arguments, Console& console);
Result<int> resize(const Arguments& arguments, Console& console);
Result<int> ready(const Arguments& arguments, Console& console);
Result<int> idle(const Arguments& arguments, Console& console);
Result<int> busy(const Arguments& arguments, Console& console);
Result<int> recall(const Arguments& arguments, Console& console);
Result<int> cancel(const Arguments& arguments, Console& console);
// admin.cc
Result<int> drain(const Arguments& arguments, Console& console);
Result<int> resume(const Arguments& arguments, Console& console);
Result<int> detach(const Arguments& arguments, Console& console);
Result<int> attach(const Arguments& arguments, Console& console);
Result<int> reload(const Arguments& arguments, Console& console);
// reset.cc
Result<int> reset(const Arguments& arguments, Console& console);
// calibrate/calibrate.cc
Result<int> calibrate(const Arguments& arguments, Console& console);
// doctor/doctor.cc
Result<int> doctor(const Arguments& arguments, Console& console);
// run/run.cc
Result<int> run(const Arguments& arguments, Console& console);
// client/serve/serve.cc
Result<int> serve_models(const Arguments& arguments, Console& console);
// client/serve/keeper/keeper.cc. `serve` starts this program again, under that name, for each
// engine.
inline constexpr const char* kModelKeeper = "model-keeper";
[[noreturn]] void keep_model(const std::string& socket);

}  // namespace gpuadmit::cli
