#include "client/client.h"

#include <unistd.h>

#include <thread>

#include "client/connection.h"
#include "client/requests.h"
#include "client/run/selection.h"
#include "core/check.h"
#include "proto/convert.h"

// Stands in for the registration of the generated messages: see CMakeLists.txt.
extern "C" void gpuadmit_register_nothing(void* /*runner*/, const void* /*table*/) {}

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

// What the copies of a Client share.
struct detail::Session {
  Session(const std::string& socket, Duration patience)
      : connection(std::make_shared<Connection>(socket, patience)) {}

  // Those within CUDA_VISIBLE_DEVICES and within a container's reach. Empty: any.
  Result<std::vector<std::string>> reachable_devices(const std::stop_token& stop) {
    GPUADMIT_TRY(check_not_forked());
    std::unique_lock lock(mutex);
    // The host's GPUs seldom change, so the daemon is asked again only if none will do.
    if (selection) {
      if (auto devices = selection->allowed({})) {
        return devices;
      }
    }
    lock.unlock();
    GPUADMIT_ASSIGN(auto records, connection->call(v1::ListRecordsRequest(), {stop}));
    GPUADMIT_ASSIGN(const auto status, connection->call(v1::GetStatusRequest(), {stop}));
    if (records.records().empty()) {
      return std::vector<std::string>();
    }
    lock.lock();
    return selection.emplace(std::move(records), status.simulated()).allowed({});
  }

  const std::shared_ptr<Connection> connection;
  std::mutex mutex;
  std::optional<cli::Selection> selection;
};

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
    const std::scoped_lock lock(mutex);
    if (std::exchange(ended, true)) {
      return;
    }
    budget->close();
    revocation = why;
    if (!callbacks.empty()) {
      in_background([why, waiting = std::exchange(callbacks, {})](const std::stop_token&) {
        for (const auto& callback : waiting) {
          callback(why);
        }
      });
    }
  }

  template <class Change>
  Result<Done, Failure> change(Change request) {
    request.set_grant_id(id);
    const auto response = connection->call(request);
    if (response && response->refusal().reason() == v1::Refusal::GRANT_ENDED) {
      revoke(response->refusal().message());
    }
    return granted(response);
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

  Status release(const CallOptions& options) {
    let_go();
    if (released) {
      return Done{};
    }
    v1::ReleaseRequest request;
    request.set_grant_id(id);
    const auto response = connection->call(request, options);
    if (!response && response.error().code == ErrorCode::kNoDaemon) {
      // The grant would otherwise stay until this process exits.
      connection->release_eventually(request);
    }
    GPUADMIT_TRY(response);
    released = true;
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

void Grant::on_revoked(std::function<void(const std::string&)> callback) {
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
    std::string why;
    const Status watched = holding.connection->watch(holding.id, stop, [&](const v1::Grant& grant) {
      why = grant.ending().message();
      return true;
    });
    holding.revoke(watched ? why : watched.error().message);
  });
}

Status Grant::release() {
  if (!holding_ || holding_->process != getpid()) {
    return Done{};
  }
  return holding_->release({});
}

Client::Client(const std::string& socket, Duration restart_patience)
    : session_(std::make_shared<detail::Session>(socket, restart_patience)) {}

Result<Grant, Failure> Client::acquire(const Request& request, const std::stop_token& stop) const {
  auto message = detail::to_api(request);
  if (message && request.devices.empty() && !request.pid && !request.lease_only) {
    const auto devices = session_->reachable_devices(stop);
    if (!devices) {
      return Failure(devices.error());
    }
    message->mutable_devices()->Add(devices->begin(), devices->end());
  }
  const auto& connection = session_->connection;
  const auto response = message ? connection->acquire(*std::move(message), stop) : message.error();
  GPUADMIT_TRY(granted(response));
  const auto holding = std::make_shared<detail::Holding>(connection, response->grant());
  if (request.ttl) {
    const std::scoped_lock lock(holding->mutex);
    holding->in_background(
        [&held = *holding, grant = response->grant()](const std::stop_token& done) {
          if (const auto why = held.connection->keep_renewing(grant, done)) {
            held.revoke(*why);
          }
        });
  }
  return Grant(holding);
}

Result<std::vector<DeviceStatus>> Client::status() const {
  GPUADMIT_ASSIGN(const v1::GetStatusResponse response,
                  session_->connection->call(v1::GetStatusRequest()));
  std::vector<DeviceStatus> devices;
  for (const v1::DeviceStatus& device : response.devices()) {
    devices.push_back(from_api(device));
  }
  return devices;
}

}  // namespace gpuadmit
