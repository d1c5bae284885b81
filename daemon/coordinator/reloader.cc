#include "daemon/coordinator/reloader.h"

#include "core/base/check.h"

namespace gpuadmit::daemon {
namespace {

struct KnownGpu {
  core::DeviceId id;
  std::uint32_t ordinal = 0;
  core::DiscoveredDevice device;
};

// A file that does not fit a GPU is refused now, because it would stop the next start.
Result<Settings> read_again(const ConfigSource& source, const std::shared_ptr<const Settings>& last,
                            const std::vector<KnownGpu>& gpus) {
  GPUADMIT_ASSIGN(Settings next, load_settings(source));
  if (next.file.empty() && !last->file.empty()) {
    return invalid(printable(last->file), " has gone; for the defaults, leave an empty file");
  }
  const std::shared_ptr<const Settings> first = last->frozen ? last->frozen : last;
  std::map<std::string, std::vector<std::string>> ordinals;  // by key
  for (const KnownGpu& gpu : gpus) {
    GPUADMIT_ASSIGN(const auto keys, next.frozen_changes(*first, gpu.id, gpu.device));
    for (const std::string& key : keys) {
      ordinals[key].push_back(cat(gpu.ordinal));
    }
  }
  for (const auto& [key, of_gpus] : ordinals) {
    next.awaiting_restart.push_back(cat(key, " of GPU ", join(of_gpus, ",")));
  }
  next.frozen = first;
  return next;
}

}  // namespace

void Reloader::start(const std::string& asker, std::function<void(const Status&)> on_done) {
  std::vector<KnownGpu> gpus;
  for (const Gpu* gpu : registry_.present()) {
    if (gpu->discovered) {
      gpus.push_back({gpu->id, gpu->record->device_ordinal, *gpu->discovered});
    }
  }
  std::ranges::sort(gpus, {}, &KnownGpu::ordinal);
  worker_.post([this, asker, gpus = std::move(gpus), on_done = std::move(on_done)] {
    Result<Settings> next = read_again(source, settings_.read(), gpus);
    if (const Status prepared = next && prepare ? prepare(*next) : Done{}; !prepared) {
      next = prepared.error();
    }
    loop_.post([this, asker, next, on_done] {
      finish(asker, next);
      on_done(next ? Status(Done{})
                   : failure(ErrorCode::kFailedPrecondition, next.error().message,
                             "; nothing has changed"));
    });
  });
}

void Reloader::finish(const std::string& asker, Result<Settings> next) {
  if (!next) {
    events_.note(v1::Event::ADMIN, LogLevel::kWarning, "",
                 cat("a reload by ", asker, " has changed nothing: ", next.error().message));
    return;
  }
  const std::string frozen = join(next->awaiting_restart, "; ");
  apply_(*std::move(next));
  events_.note(v1::Event::ADMIN, LogLevel::kInfo, "",
               cat("the config was reloaded by ", asker,
                   frozen.empty() ? "" : ". These wait for a restart: ", frozen));
  for (const std::string& warning : settings_.read()->unmatched(registry_.names())) {
    log_warning(warning);
  }
}

Status Reloader::reload(const v1::ReloadRequest& /*in*/, v1::ReloadResponse& out,
                        const CallPtr& call) {
  GPUADMIT_TRY(call->caller().require_admin("reload the config"));
  call->on_cancel = [] {};  // it is answered later, and a reload goes on without its caller
  start(call->caller().owner.user, [this, &out, call](const Status& done) {
    if (call->answered) {
      return;
    }
    const auto settings = settings_.read();
    out.set_config_file(printable(settings->file));
    out.mutable_awaiting_restart()->Add(settings->awaiting_restart.begin(),
                                        settings->awaiting_restart.end());
    for (std::string& warning : settings->unmatched(registry_.names())) {
      out.add_warnings(std::move(warning));
    }
    outbox_.send(call, done);
  });
  return Done{};
}

}  // namespace gpuadmit::daemon
