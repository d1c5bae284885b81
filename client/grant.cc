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
      state_->release({.restart_wait = kDestructorLimit, .answer_limit = kDestructorLimit});
}

const std::string& Grant::id() const { return state_->id; }
Bytes Grant::bytes() const { return state_->bytes; }
const std::vector<GrantDevice>& Grant::devices() const { return state_->devices; }

Result<Done, Failure> Grant::resize(Bytes bytes) {
  // In a forked child, a thread that is not there may hold the locks.
  if (const Status usable = detail::check_not_forked(); !usable) {
    return Failure(usable.error());
  }
  const std::scoped_lock lock(state_->resizing);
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
  auto done = state_->change(request);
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

void Grant::on_revoked(std::function<void(const Ending&)> callback) {
  detail::GrantState& state = *state_;
  if (state.process != getpid()) {
    return;
  }
  const std::scoped_lock lock(state.mutex);
  if (state.revocation) {
    state.in_background([callback = std::move(callback),
                         why = *state.revocation](const std::stop_token&) { callback(why); });
    return;
  }
  state.callbacks.push_back(std::move(callback));
  if (state.ended || std::exchange(state.watched, true)) {
    return;
  }
  state.in_background([&state](const std::stop_token& stop) {
    const auto last = state.connection->watch(state.id, stop);
    state.revoke(last ? from_api(last->ending()) : Ending{.message = last.error().message});
  });
}

Result<Done, Failure> Grant::release() {
  if (!state_ || state_->process != getpid()) {
    return Done{};
  }
  const Status released = state_->release({});
  return released ? Result<Done, Failure>(Done{}) : Failure(released.error());
}

}  // namespace gpuadmit
