#include "daemon/rpc/libraries.h"

#include <absl/synchronization/mutex.h>
#include <grpcpp/create_channel.h>

#include "core/base/text.h"
#include "daemon/base/log.h"
#include "gpuadmit/v1/admission.grpc.pb.h"
#include "os/sleep.h"

namespace gpuadmit::daemon {

void tame_libraries() {
  // Debian builds Abseil with this debugging aid on, which slows every lock that gRPC takes.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  // Left alone, these write to stderr, where a client's bad message could block a thread.
  gpr_set_log_function([](gpr_log_func_args* line) { log_debug(cat("gRPC: ", line->message)); });
  google::protobuf::SetLogHandler(
      [](google::protobuf::LogLevel, const char*, int, const std::string& line) {
        log_debug(cat("protobuf: ", line));
      });
}

// Each of gRPC's callback threads naps for 100 ms after a second without work, and a call that
// finds them all asleep waits. The cheapest work that keeps one awake is a call that fails at once,
// as those on a channel without credentials do.
void keep_awake(const std::stop_token& stop) {
  constexpr Duration kPeriod{900};
  struct Nudge {
    grpc::ClientContext context;
    v1::ReleaseRequest request;
    v1::ReleaseResponse response;
  };
  v1::Admission::Stub stub(grpc::CreateChannel("", nullptr));
  do {
    const auto nudge = std::make_shared<Nudge>();
    stub.async()->Release(&nudge->context, &nudge->request, &nudge->response,
                          [nudge](const grpc::Status& /*failure*/) {});
  } while (os::sleep_for(kPeriod, stop));
}

}  // namespace gpuadmit::daemon
