#include "client/cli/run/monitor.h"

#include <algorithm>

#include "client/cli/run/notices.h"
#include "client/cli/run/readiness.h"
#include "core/base/check.h"
#include "os/sleep.h"

namespace gpuadmit::cli {
namespace {

constexpr Duration kReadinessInterval{250};
constexpr Duration kFirstCountInterval{1000};
constexpr Duration kLongestCountInterval = std::chrono::seconds(30);

}  // namespace

bool has_lost_its_gpu(const Result<v1::Grant>& last) {
  return last && (last->ending().reason() == v1::Ending::DEVICE_FAULTED ||
                  last->ending().reason() == v1::Ending::DEVICE_RESET);
}

std::string why_ended(const Result<v1::Grant>& last) {
  return printable(last ? last->ending().message() : last.error().message);
}

Monitor::Monitor(Console& console, v1::Grant grant, std::unique_ptr<LimitServer> limit,
                 Observer observer)
    : console_(console),
      grant_(std::move(grant)),
      limit_(std::move(limit)),
      observer_(std::move(observer)) {
  if (limit_ != nullptr) {
    report_limit();
  }
}

void Monitor::report_limit(v1::ReportLimitRequest request, const detail::CallOptions& options) {
  const std::scoped_lock lock(reporting_);
  request.set_grant_id(grant_.id());
  request.set_bytes(limit_->limit());
  request.set_attached(limit_->attached());
  request.set_refused_bytes(limit_->refused());
  std::ignore = console_.daemon.call(request, options);
}

// The limit holds whether or not the daemon hears of it. After a restart the watch tells it again.
void Monitor::report_limit(v1::ReportLimitRequest request) {
  report_limit(std::move(request), {finished_.get_token(), Duration::zero()});
}

// The daemon checks the driver's terms against what is allocated, which it can do only while that
// is not rising. The longer it has not risen, the less often it is reported.
void Monitor::report_allocations() {
  std::uint64_t raises = 0;
  for (Duration still{};;) {
    const Duration pause = std::clamp(still / 2, kFirstCountInterval, kLongestCountInterval);
    if (!os::sleep_for(pause, finished_.get_token())) {
      return;
    }
    const std::uint64_t before = std::exchange(raises, limit_->raises());
    if (raises != before || !limit_->attached()) {
      still = {};
      continue;
    }
    still += pause;
    v1::ReportLimitRequest request;
    request.set_raises(raises);
    for (int gpu = 0; gpu < grant_.devices_size(); ++gpu) {
      request.add_allocated_bytes(limit_->used_on(static_cast<std::size_t>(gpu)));
    }
    report_limit(std::move(request));
  }
}

void Monitor::watch() {
  Notices notices;
  const auto follow = [&](const v1::Grant& now) {
    holds_gate_ = now.gate() == v1::Grant::STARTING;
    if (now.gate() == v1::Grant::READY) {
      become_ready();
    }
    const bool limits = limit_ != nullptr && !now.has_ending();
    if (limits) {
      limit_->set_limit(now.bytes());
    }
    observer_.changed(now);
    if (limits && (now.limit_bytes() != now.bytes() || now.enforced() != limit_->attached())) {
      report_limit();
    }
    notices.update(now, limit_ != nullptr, limit_ != nullptr && limit_->attached());
    return false;
  };
  const auto last = console_.daemon.watch(grant_.id(), finished_.get_token(), follow);
  if (!finished_.stop_requested()) {
    observer_.ended(last);
  }
}

void Monitor::become_ready() {
  if (awaits_ready_.exchange(false)) {
    observer_.ready();
  }
}

void Monitor::await_readiness(const std::string& ready_url) {
  const Result<Url> url = parse_url(ready_url);
  while (url && !answers_ok(*url)) {
    if (!os::sleep_for(kReadinessInterval, finished_.get_token()) ||
        (!holds_gate_ && !awaits_ready_)) {
      return;
    }
  }
  if (url) {
    become_ready();
  }
  if (url && holds_gate_) {
    v1::MarkReadyRequest request;
    request.set_grant_id(grant_.id());
    std::ignore = console_.daemon.call(request, {finished_.get_token(), kForever});
  }
}

void Monitor::start(const std::string& ready_url) {
  threads_.emplace_back([this] { watch(); });
  if (limit_ != nullptr) {
    threads_.emplace_back([this] {
      std::jthread reporter;
      limit_->serve(finished_.get_token(),
                    [&] { reporter = std::jthread([this] { report_limit(); }); });
    });
    threads_.emplace_back([this] { report_allocations(); });
  }
  const bool is_gated = grant_.gate() == v1::Grant::STARTING;
  if (!ready_url.empty() && (is_gated || awaits_ready_)) {
    threads_.emplace_back([this, ready_url] { await_readiness(ready_url); });
  } else if (!is_gated) {
    become_ready();
  }
}

void Monitor::finish() {
  if (finished_.request_stop() && limit_ != nullptr && limit_->refused() > 0) {
    report_limit({}, {.restart_wait = Duration::zero(), .answer_limit = std::chrono::seconds(1)});
  }
}

}  // namespace gpuadmit::cli
