#include "daemon/process/process_lookup.h"

#include <atomic>

#include "core/base/check.h"
#include "daemon/process/process_watch.h"

namespace gpuadmit::daemon {
namespace {

Result<NamedProcess> find_process(const Caller& caller, std::uint32_t pid) {
  GPUADMIT_ASSIGN(Process process, caller.bindable(pid));
  auto pidfd = ProcessWatch::open(process.id);
  return NamedProcess{std::move(process), pidfd ? *std::move(pidfd) : os::Fd()};
}

}  // namespace

Loop::Task ProcessLookup::find(Caller caller, std::uint32_t pid,
                               std::function<void(Result<NamedProcess>&)> on_found) {
  const auto cancelled = std::make_shared<std::atomic<bool>>(false);
  worker_.post(
      [this, cancelled, caller = std::move(caller), pid, on_found = std::move(on_found)]() mutable {
        if (*cancelled) {
          return;
        }
        const auto found = std::make_shared<Result<NamedProcess>>(find_process(caller, pid));
        loop_.post([cancelled, found, on_found = std::move(on_found)] {
          if (!*cancelled) {
            on_found(*found);
          }
        });
      });
  return [cancelled] { *cancelled = true; };
}

}  // namespace gpuadmit::daemon
