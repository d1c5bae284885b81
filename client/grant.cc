// The methods of a Grant.
#include "client/grant_state.h"
#include "proto/convert.h"

namespace gpuadmit {
namespace {

// A destructor may not block for as long as a call may.
constexpr Duration kDestructorLimit = std::chrono::seconds(1);

}  // namespace

Grant::Grant(std::shared_ptr<detail::GrantState> state)
    : state_(std::move(state)), budget_(state_->budget) {}

// The library keeps every symbol of its first release, in which that constructor had this name.
asm(".globl _ZN8gpuadmit5GrantC1ESt10shared_ptrINS_6detail7HoldingEE\n"
    ".set _ZN8gpuadmit5GrantC1ESt10shared_ptrINS_6detail7HoldingEE, "
    "_ZN8gpuadmit5GrantC1ESt10shared_ptrINS_6detail10GrantStateEE");

Grant::Grant(Grant&& other) noexcept
    : state_(std::move(other.state_)), budget_(std::exchange(other.budget_, nullptr)) {}

Grant& Grant::operator=(Grant&& other) noexcept {
  Grant old(std::move(other));
  std::swap(state_, old.state_);
  std::swap(budget_, old.budget_);
  return *this;
}

Grant::~Grant() {
  if (!state_) {
    return;
  }
  if (state_->process != getpid()) {
    // A forked child must not even destroy it: its threads and its socket are the parent's.
    std::ignore = new (std::nothrow) std::shared_ptr(std::move(state_));
    return;
  }
  std::ignore =
      state_->release({.restart_wait = kDestructorLimit, .answer_limit = kDestructorLimit}, true);
}

const std::string& Grant::id() const { return state_->id; }
Bytes Grant::bytes() const { return state_->bytes; }
const std::vector<GrantDevice>& Grant::devices() const { return state_->devices; }

Result<Done, Failure> Grant::resize(Bytes bytes) { return resize(bytes, {}); }

Result<Done, Failure> Grant::resize(Bytes bytes, Duration wait, const std::stop_token& stop) {
  if (wait < Duration::zero()) {
    return Failure(invalid("wait: must not be negative"));
  }
  // In a forked child, a thread that is not there may hold the locks.
  if (const Status usable = detail::check_not_forked(); !usable) {
    return Failure(usable.error());
  }
  const auto turn = state_->lock_to_resize(bytes);
  const Bytes before = state_->bytes;
  // What a shrink gives up is taken first, so that no reservation gets it meanwhile.
  const Bytes given_up = saturating_sub(before, bytes);
  const bool taken = budget_->take(given_up);
  if (const std::scoped_lock guard(state_->mutex); !taken && !state_->ended) {
    return Failure(failure(ErrorCode::kFailedPrecondition, "more than ", format_size(bytes),
                           " of the grant is reserved"));
  }
  v1::ResizeRequest request;
  request.set_bytes(bytes);
  request.set_wait_ms(static_cast<std::uint64_t>(wait.count()));
  // A shrink is not stopped, since its caller could not know whether it had happened.
  auto done = bytes > before && wait > Duration::zero() ? state_->grow(request, stop)
                                                        : state_->change(request);
  // A shrink that got no answer may have happened, so its bytes are not used again.
  const bool may_have_shrunk = !done && done.error().code == ErrorCode::kNoDaemon && given_up > 0;
  if (taken && (done || may_have_shrunk)) {
    state_->bytes = bytes;
    budget_->give(saturating_sub(bytes, before));
  } else if (taken) {
    budget_->give(given_up);
  }
  return done;
}

Result<Done, Failure> Grant::mark_ready() { return state_->change(v1::MarkReadyRequest()); }

Result<Done, Failure> Grant::set_idle(Bytes keep_bytes, bool can_stop, double worth) {
  v1::SetIdleRequest request;
  request.set_keep_bytes(keep_bytes);
  request.set_can_stop(can_stop);
  request.set_worth(worth);
  GPUADMIT_TRY(state_->change(request));
  const std::scoped_lock lock(state_->mutex);
  state_->watch();
  return Done{};
}

Result<Done, Failure> Grant::set_busy() {
  v1::SetIdleRequest request;
  request.set_busy(true);
  return state_->change(request);
}

void Grant::on_revoked(std::function<void(const Ending&)> callback) {
  detail::GrantState& state = *state_;
  if (state.process != getpid()) {
    return;
  }
  const std::scoped_lock lock(state.mutex);
  if (state.revocation) {
    state.call_back({std::move(callback)}, *state.revocation);
    return;
  }
  state.revocation_callbacks.push_back(std::move(callback));
  state.watch();
}

void Grant::on_recalled(std::function<void(const Recall&)> callback) {
  detail::GrantState& state = *state_;
  if (state.process != getpid()) {
    return;
  }
  const std::scoped_lock lock(state.mutex);
  if (state.recall && !state.ended) {
    state.call_back({callback}, *state.recall);
  }
  state.recall_callbacks.push_back(std::move(callback));
  state.watch();
}

std::optional<Recall> Grant::recall() const {
  if (state_->process != getpid()) {
    return std::nullopt;
  }
  const std::scoped_lock lock(state_->mutex);
  return state_->ended ? std::nullopt : state_->recall;
}

Result<Done, Failure> Grant::release() {
  if (!state_ || state_->process != getpid()) {
    return Done{};
  }
  const Status released = state_->release({}, false);
  return released ? Result<Done, Failure>(Done{}) : Failure(released.error());
}

}  // namespace gpuadmit
