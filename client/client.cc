#include "client/client.h"

#include <unistd.h>

#include <thread>

#include "client/connection.h"
#include "client/requests.h"
#include "core/check.h"
#include "proto/convert.h"

namespace gpuadmit {
namespace {

// A destructor may not block for as long as a call may.
constexpr Duration kDestructorPatience = std::chrono::seconds(1);

Failure refused(const v1::Refusal& refusal) {
  const std::string& arithmetic = refusal.arithmetic();
  Failure refused(failure(ErrorCode::kRefused, "refused: ", refusal.message(),
                          arithmetic.empty() ? "" : "\n",
                          arithmetic.substr(0, arithmetic.size() - 1)));
  refused.refusal = from_api(refusal);
  return refused;
}

template <class Response>
Result<Done, Failure> granted(const Result<Response>& response) {
  if (!response) {
    return Failure(response.error());
  }
  if (response->has_refusal()) {
    return refused(response->refusal());
  }
  return Done{};
}

}  // namespace

// What a Grant shares with the threads that renew and watch it.
struct detail::Holding : std::enable_shared_from_this<Holding> {
  Holding(std::shared_ptr<Connection> shared, const v1::Grant& grant)
      : connection(std::move(shared)),
        id(grant.id()),
        bytes(grant.bytes()),
        budget(new Budget(grant.bytes())) {
    for (const v1::GrantDevice& device : grant.devices()) {
      devices.push_back({device.uuid(), device.device_ordinal(), device.lane(),
                         device.device_health_generation(), device.visible_bytes()});
    }
  }
  Holding(const Holding&) = delete;
  Holding& operator=(const Holding&) = delete;
  ~Holding() { budget->abandon(bytes); }

  // Call with the mutex held. The thread keeps this alive, so a callback may destroy the Grant.
  void in_background(std::function<void(const std::stop_token&)> work) {
    threads.emplace_back(
        [self = shared_from_this(), work = std::move(work)] { work(self->stop.get_token()); });
  }

  void revoke(const std::string& why) {
    std::unique_lock lock(mutex);
    if (std::exchange(ended, true)) {
      return;
    }
    budget->close();
    revocation = why;
    const auto waiting = std::exchange(callbacks, {});
    lock.unlock();
    for (const auto& callback : waiting) {
      callback(why);
    }
  }

  // After this no callback runs, and no lease is renewed.
  void let_go() {
    std::unique_lock lock(mutex);
    if (!std::exchange(ended, true)) {
      budget->close();
    }
    std::vector<std::thread> running = std::exchange(threads, {});
    lock.unlock();
    stop.request_stop();
    for (std::thread& thread : running) {
      thread.get_id() == std::this_thread::get_id() ? thread.detach() : thread.join();
    }
  }

  Status release(std::optional<Duration> patience) {
    if (!released) {
      v1::ReleaseRequest request;
      request.set_grant_id(id);
      GPUADMIT_TRY(connection->call(request, {.patience = patience}));
      released = true;
    }
    return Done{};
  }

  const std::shared_ptr<Connection> connection;
  const pid_t process = getpid();
  const std::string id;
  std::vector<GrantDevice> devices;
  std::atomic<Bytes> bytes;
  Budget* const budget;
  std::atomic<bool> released{false};
  std::stop_source stop;
  std::mutex resizing;

  std::mutex mutex;  // for the rest
  bool ended = false;
  bool watched = false;
  std::optional<std::string> revocation;
  std::vector<std::function<void(const std::string&)>> callbacks;
  std::vector<std::thread> threads;
};

Grant::Grant(std::shared_ptr<detail::Holding> holding)
    : holding_(std::move(holding)), budget_(holding_->budget) {}

Grant::Grant(Grant&& other) noexcept = default;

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
    std::ignore = new std::shared_ptr(std::move(holding_));
    return;
  }
  holding_->let_go();
  const Status released = holding_->release(kDestructorPatience);
  if (!released && released.error().code == ErrorCode::kNoDaemon) {
    // The grant would otherwise stay until this process exits.
    std::thread([holding = holding_] { std::ignore = holding->release(kForever); }).detach();
  }
}

const std::string& Grant::id() const { return holding_->id; }
Bytes Grant::bytes() const { return holding_->bytes; }
const std::vector<GrantDevice>& Grant::devices() const { return holding_->devices; }

Result<Done, Failure> Grant::resize(Bytes bytes) {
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
  request.set_grant_id(id());
  request.set_bytes(bytes);
  auto done = granted(holding_->connection->call(request));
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

Result<Done, Failure> Grant::mark_ready() {
  v1::MarkReadyRequest request;
  request.set_grant_id(id());
  return granted(holding_->connection->call(request));
}

void Grant::on_revoked(std::function<void(const std::string&)> callback) {
  detail::Holding& holding = *holding_;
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
    std::string why;
    const Status watched = holding.connection->watch(holding.id, stop, [&](const v1::Grant& grant) {
      why = grant.ending().message();
      return true;
    });
    holding.revoke(watched ? why : watched.error().message);
  });
}

Status Grant::release() {
  if (holding_->process != getpid()) {
    return Done{};
  }
  holding_->let_go();
  return holding_->release(std::nullopt);
}

Client::Client(const std::string& socket, Duration restart_patience)
    : connection_(std::make_shared<detail::Connection>(socket, restart_patience)) {}

Result<Grant, Failure> Client::acquire(const Request& request, const std::stop_token& stop) const {
  auto message = detail::to_api(request);
  const auto response = message ? connection_->acquire(*std::move(message), stop) : message.error();
  GPUADMIT_TRY(granted(response));
  const auto holding = std::make_shared<detail::Holding>(connection_, response->grant());
  if (request.ttl) {
    const std::scoped_lock lock(holding->mutex);
    holding->in_background([&held = *holding, ttl = *request.ttl](const std::stop_token& done) {
      if (const auto why = held.connection->keep_renewing(held.id, ttl, done)) {
        held.revoke(*why);
      }
    });
  }
  return Grant(holding);
}

Result<std::vector<DeviceStatus>> Client::status() const {
  GPUADMIT_ASSIGN(const v1::GetStatusResponse response, connection_->call(v1::GetStatusRequest()));
  std::vector<DeviceStatus> devices;
  for (const v1::DeviceStatus& device : response.devices()) {
    devices.push_back(from_api(device));
  }
  return devices;
}

}  // namespace gpuadmit
