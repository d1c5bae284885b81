#include "client/serve/keeper/held_grant.h"

#include "client/cli/phrases.h"
#include "client/requests.h"
#include "client/serve/keeper/engine_routes.h"
#include "core/base/check.h"

namespace gpuadmit::serve {
namespace {

Status unless_refused(const Result<v1::ResizeResponse>& response) {
  GPUADMIT_TRY(response);
  if (response->has_refusal()) {
    return failure(ErrorCode::kRefused, printable(response->refusal().message()));
  }
  return Done{};
}

Report ready_report() {
  Report report;
  report.set_ready(true);
  return report;
}

}  // namespace

Report granted_report(const v1::Grant& grant) {
  Report report;
  report.set_granted(cat("grant ", grant.id(), ", ", format_size(grant.bytes()), " on GPU ",
                         cli::ordinals_of(grant)));
  return report;
}

HeldGrant::HeldGrant(cli::Console& console, const Start& start, AcquireRequest request,
                     v1::Grant grant, bool is_enforced, std::stop_token stop, SendReport send)
    : console_(console),
      start_(start),
      request_(std::move(request)),
      grant_(std::move(grant)),
      is_enforced_(is_enforced),
      stop_(std::move(stop)),
      send_(std::move(send)) {}

void HeldGrant::follow(const v1::Grant& now) {
  const v1::Recall& recall = now.recall();
  const std::string latest =
      now.has_recall() ? cat(now.recall_count(), " ", recall.waiter().pid()) : "";
  if (!now.has_ending() && std::exchange(recall_, latest) != latest) {
    Report report;
    if (now.has_recall()) {
      report.mutable_recall()->set_keep_bytes(recall.keep_bytes());
      report.mutable_recall()->set_deadline_in_ms(recall.deadline_in_ms());
      report.mutable_recall()->set_waiter(recall.waiter().name());
      report.mutable_recall()->set_is_own_user(recall.waiter().user() == now.user());
      report.mutable_recall()->set_is_final(recall.cause() > v1::Recall::WAITER);
    } else {
      report.set_recall_withdrawn(true);
    }
    send_(report);
  }
  const std::scoped_lock lock(mutex_);
  limit_ = now.bytes();
  changed_.notify_all();
}

// The limit is set when the watch shows the new size, which may be after the resize has returned.
void HeldGrant::await_limit(Bytes bytes) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, stop_, [&] { return !is_enforced_ || limit_ == bytes; });
}

Status HeldGrant::start() {
  GPUADMIT_TRY(await_ready(start_, stop_));
  send_(ready_report());
  if (grant_.gate() == v1::Grant::STARTING) {
    v1::MarkReadyRequest request;
    request.set_grant_id(grant_.id());
    std::ignore = console_.daemon.call(request, without_limit());
  }
  return Done{};
}

void HeldGrant::set_idle(v1::SetIdleRequest request) {
  request.set_grant_id(grant_.id());
  if (const auto done = console_.daemon.call(request, without_limit());
      !done && !stop_.stop_requested()) {
    cli::say("gpuadmit: the daemon has not taken an offer: " + done.error().message);
  }
}

void HeldGrant::offer(const Order::Offer& offer) {
  v1::SetIdleRequest request;
  request.set_worth(offer.worth());
  if (offer.keep_bytes() > 0 && offer.keep_bytes() < grant_.bytes()) {
    request.set_keep_bytes(offer.keep_bytes());
    request.set_can_stop(true);
  }
  set_idle(request);
}

void HeldGrant::say_busy() {
  v1::SetIdleRequest request;
  request.set_busy(true);
  set_idle(request);
}

Result<v1::ResizeResponse> HeldGrant::resize(Bytes bytes, Duration wait,
                                             const std::stop_token& stop) {
  v1::ResizeRequest request;
  request.set_grant_id(grant_.id());
  request.set_bytes(bytes);
  request.set_wait_ms(static_cast<std::uint64_t>(wait.count()));
  return console_.daemon.call(request, {stop, kForever});
}

Result<Bytes> HeldGrant::measure_use() {
  v1::GetStatusRequest sample;
  sample.set_fresh(true);
  GPUADMIT_TRY(console_.daemon.call(sample, without_limit()));
  GPUADMIT_ASSIGN(const v1::Grant now,
                  console_.daemon.watch(grant_.id(), stop_, [](const v1::Grant&) { return true; }));
  Bytes most = 0;
  for (const v1::GrantDevice& device : now.devices()) {
    most = std::max(most, device.used_bytes());
  }
  return most;
}

Status HeldGrant::shrink() {
  const auto response = resize(kept_, Duration::zero(), stop_);
  GPUADMIT_TRY(unless_refused(response));
  // A recall still stands if it keeps more than it had offered to. Its next offer is to stop.
  if (response->grant().has_recall()) {
    say_busy();
  }
  await_limit(kept_);
  Report report;
  report.set_asleep(kept_);
  send_(report);
  return Done{};
}

Status HeldGrant::sleep(Bytes likely_kept) {
  GPUADMIT_TRY(put_to_sleep(start_, stop_));
  GPUADMIT_ASSIGN(const Bytes used, measure_use());
  kept_ = used > 0 ? used : likely_kept;
  if (kept_ >= grant_.bytes() / 10 * 9) {
    return failure(ErrorCode::kInternal, "it still uses ", format_size(kept_));
  }
  return shrink();
}

Result<bool> HeldGrant::fits_elsewhere() {
  GPUADMIT_ASSIGN(v1::AcquireRequest request, detail::to_api(detail::fields_of(request_)));
  request.set_wait_ms(0);
  request.set_dry_run(true);
  GPUADMIT_ASSIGN(const v1::AcquireResponse response, console_.daemon.acquire(request, stop_));
  return response.has_grant();
}

Status HeldGrant::wake(const std::stop_token& giving_up) {
  say_busy();
  auto response = resize(grant_.bytes(), Duration::zero(), stop_);
  if (response && response->refusal().waiting_can_help()) {
    if (response->refusal().would_recall().empty()) {
      GPUADMIT_ASSIGN(const bool fits, fits_elsewhere());
      if (fits) {
        return failure(ErrorCode::kRefused, "its GPU is taken, and another has room");
      }
    }
    response = resize(grant_.bytes(), kForever, giving_up);
    if (!response && giving_up.stop_requested()) {
      return shrink();  // the growth may have been granted just then
    }
  }
  GPUADMIT_TRY(unless_refused(response));
  await_limit(grant_.bytes());
  send_(granted_report(grant_));
  GPUADMIT_TRY(wake_up(start_, stop_));
  send_(ready_report());
  return Done{};
}

}  // namespace gpuadmit::serve
