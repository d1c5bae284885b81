#include "daemon/process/process_lookup.h"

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

void ProcessLookup::find(Caller caller, std::uint32_t pid,
                         std::function<void(Result<NamedProcess>&)> on_found) {
  worker_.post([this, caller = std::move(caller), pid, on_found = std::move(on_found)]() mutable {
    loop_.post([found = std::make_shared<Result<NamedProcess>>(find_process(caller, pid)),
                on_found = std::move(on_found)] { on_found(*found); });
  });
}

}  // namespace gpuadmit::daemon
