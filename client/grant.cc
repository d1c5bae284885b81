// The methods of a Grant.
#include "client/holding.h"
#include "proto/convert.h"

namespace gpuadmit {
namespace {

// A destructor may not block for as long as a call may.
constexpr Duration kDestructorPatience = std::chrono::seconds(1);

}  // namespace

Grant::Grant(std::shared_ptr<detail::Holding> holding)
    : holding_(std::move(holding)), budget_(holding_->budget) {}

Grant::Grant(Grant&& other) noexcept
    : holding_(std::move(other.holding_)), budget_(std::exchange(other.budget_, nullptr)) {}

Grant& Grant::operator=(Grant&& other) noexcept {
  Grant old(std::move(other));
  std::swap(holding_, old.holding_);
  std::swap(budget_, old.budget_);
  return *this;
}

Grant::~Grant() {
  if (!holding_) {
    return;
  }
  if (holding_->process != getpid()) {
    // A forked child must not even destroy it: its threads and its socket are the parent's.
    std::ignore = new (std::nothrow) std::shared_ptr(std::move(holding_));
    return;
  }
  std::ignore =
      holding_->release({.patience = kDestructorPatience, .answer_limit = kDestructorPatience});
}

const std::string& Grant::id() const { return holding_->id; }
Bytes Grant::bytes() const { return holding_->bytes; }
const std::vector<GrantDevice>& Grant::devices() const { return holding_->devices; }

Result<Done, Failure> Grant::resize(Bytes bytes) {
  // In a forked child, a thread that is not there may hold the locks.
  if (const Status usable = detail::check_not_forked(); !usable) {
    return Failure(usable.error());
  }
  const std::scoped_lock lock(holding_->resizing);
  const Bytes before = holding_->bytes;
  // What a shrink gives up is taken first, so that no reservation gets it meanwhile.
  const Bytes given_up = saturating_sub(before, bytes);
  const bool taken = budget_->take(given_up);
  if (const std::scoped_lock guard(holding_->mutex); !taken && !holding_->ended) {
    return Failure(failure(ErrorCode::kFailedPrecondition, "more than ", format_size(bytes),
                           " of the grant is reserved"));
  }
  v1::ResizeRequest request;
  request.set_bytes(bytes);
  auto done = holding_->change(request);
  // A shrink that got no answer may have happened, so its bytes are not used again.
  const bool may_have_shrunk = !done && done.error().code == ErrorCode::kNoDaemon && given_up > 0;
  if (taken && (done || may_have_shrunk)) {
    holding_->bytes = bytes;
    budget_->give(saturating_sub(bytes, before));
  } else if (taken) {
    budget_->give(given_up);
  }
  return done;
}

Result<Done, Failure> Grant::mark_ready() { return holding_->change(v1::MarkReadyRequest()); }

void Grant::on_revoked(std::function<void(const Ending&)> callback) {
  detail::Holding& holding = *holding_;
  if (holding.process != getpid()) {
    return;
  }
  const std::scoped_lock lock(holding.mutex);
  if (holding.revocation) {
    holding.in_background([callback = std::move(callback),
                           why = *holding.revocation](const std::stop_token&) { callback(why); });
    return;
  }
  holding.callbacks.push_back(std::move(callback));
  if (holding.ended || std::exchange(holding.watched, true)) {
    return;
  }
  holding.in_background([&holding](const std::stop_token& stop) {
    Ending why;
    const Status watched = holding.connection->watch(holding.id, stop, [&](const v1::Grant& grant) {
      why = from_api(grant.ending());
      return true;
    });
    holding.revoke(watched ? why : Ending{.message = watched.error().message});
  });
}

Result<Done, Failure> Grant::release() {
  if (!holding_ || holding_->process != getpid()) {
    return Done{};
  }
  const Status released = holding_->release({});
  return released ? Result<Done, Failure>(Done{}) : Failure(released.error());
}

}  // namespace gpuadmit
