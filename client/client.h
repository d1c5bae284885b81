// The C++ client: ask gpuadmitd for GPU memory before allocating it.
//
//   gpuadmit::Client client;
//   auto grant = client.acquire({.bytes = 20 * gpuadmit::kGiB, .wait = std::chrono::minutes(5)});
//   if (!grant) { return fail(grant.error().message); }
//   serve(grant->devices()[0].uuid);
//
// A grant is advisory. Nothing stops its holder from allocating more, or a process without a grant
// from taking the memory first: the daemon sees both, charges them, and grants less from then on.
#pragma once

#include <concepts>
#include <functional>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <variant>
#include <vector>

#include "core/device/capability.h"
#include "core/schedule/refusal.h"
#include "reservation.h"

namespace gpuadmit {

// gpuadmit/v1/admission.proto describes each field. A new one goes last, and into fields_of().
struct AcquireRequest {
  Bytes bytes = 0;
  std::optional<Bytes> max_bytes{};    // kMaxBytes: the most that fits
  std::vector<std::string> devices{};  // default: those that this process can reach
  std::optional<Capability> min_capability{};
  std::uint32_t gpu_count = 1;
  std::int32_t priority = 0;
  std::string label{};
  Duration wait{};           // kForever: without limit
  std::string request_id{};  // default: a random one
  std::optional<std::uint32_t> pid{};
  bool adopt = false;
  bool lease_only = false;
  std::optional<Duration> ttl{};  // renewed for as long as the Grant lives
  std::uint32_t processes = 0;
  std::uint32_t streams = 1;
  bool pack = false;
  bool gate = false;  // acquire() returns once the gate is yours
  std::optional<Duration> gate_timeout{};
  bool encloses_command = false;
  bool refuse_deadlock = false;
  bool preemptible = false;  // a priority of 0 then means -1, but for explicit_priority
  std::optional<Duration> grace{};
  Duration linger{};  // after the process's exit or the Grant's destructor, but not release()
  std::string requeues{};
  bool explicit_priority = false;
  std::string cgroup{};
  std::vector<std::string> pods{};
  std::optional<bool> accepts_mig = true;
  std::uint32_t share_ppm = 0;  // in place of bytes: 500'000 is half a GPU
  bool auto_size = false;       // from the last runs with this label; bytes is the first size
  bool spread = false;
  std::optional<Duration> max_time{};
  std::optional<Duration> yield_when_idle{};
};

namespace detail {

struct ClientState;
struct GrantState;

// A request enters the library as a list of these, each with its number in admission.proto, so a
// compiled program keeps working when AcquireRequest grows. This layout must not change.
struct RequestField {
  using Value = std::variant<std::monostate, std::uint64_t, Duration, Capability, std::string,
                             std::vector<std::string>>;
  int number;
  const char* name;
  Value value;

  static Value of(const auto& plain) { return plain; }
  static Value of(const std::integral auto& plain) { return static_cast<std::uint64_t>(plain); }
  template <class T>
  static Value of(const std::optional<T>& maybe) {
    return maybe ? of(*maybe) : Value();
  }
};

inline std::vector<RequestField> fields_of(const AcquireRequest& in) {
  // clang-format off
#define GPUADMIT_FIELD(number, name) RequestField{number, #name, RequestField::of(in.name)}
  return {GPUADMIT_FIELD(1, bytes), GPUADMIT_FIELD(2, max_bytes), GPUADMIT_FIELD(3, devices),
          GPUADMIT_FIELD(4, min_capability), GPUADMIT_FIELD(5, gpu_count),
          GPUADMIT_FIELD(6, priority), GPUADMIT_FIELD(7, label), GPUADMIT_FIELD(8, wait),
          GPUADMIT_FIELD(9, request_id), GPUADMIT_FIELD(10, pid), GPUADMIT_FIELD(11, adopt),
          GPUADMIT_FIELD(12, lease_only), GPUADMIT_FIELD(13, ttl), GPUADMIT_FIELD(14, processes),
          GPUADMIT_FIELD(15, streams), GPUADMIT_FIELD(16, pack), GPUADMIT_FIELD(17, gate),
          GPUADMIT_FIELD(18, gate_timeout), GPUADMIT_FIELD(20, encloses_command),
          GPUADMIT_FIELD(21, refuse_deadlock), GPUADMIT_FIELD(22, preemptible),
          GPUADMIT_FIELD(23, grace), GPUADMIT_FIELD(24, linger), GPUADMIT_FIELD(25, requeues),
          GPUADMIT_FIELD(26, explicit_priority), GPUADMIT_FIELD(27, cgroup),
          GPUADMIT_FIELD(28, pods), GPUADMIT_FIELD(29, accepts_mig), GPUADMIT_FIELD(30, share_ppm),
          GPUADMIT_FIELD(31, auto_size), GPUADMIT_FIELD(32, spread), GPUADMIT_FIELD(33, max_time),
          GPUADMIT_FIELD(34, yield_when_idle)};
#undef GPUADMIT_FIELD
  // clang-format on
}

}  // namespace detail

// With the code kRefused it carries the refusal, and the message has its arithmetic.
struct Failure : Error {
  Failure(Error error) : Error(std::move(error)) {}
  std::optional<Refusal> refusal;
};

struct GrantDevice {
  std::string uuid;
  std::uint32_t device_ordinal = 0;
  std::uint32_t lane = 0;
  std::uint64_t device_health_generation = 0;
  Bytes visible_bytes = 0;
};

// Asks a holder to give memory back: to free it, and then to shrink, release or exit.
struct Recall {
  Bytes keep_bytes = 0;  // 0: release the grant
  std::chrono::steady_clock::time_point deadline;
  Use waiter;             // whom it is for, or else its cause, such as a time limit
  bool preempts = false;  // otherwise set_busy() declines it
};

// Releases itself, except in a forked child. Its methods may be called from any thread. One that
// has been moved from reserves and releases nothing, and has no other use until it is assigned to.
class Grant {
 public:
  Grant(Grant&& other) noexcept;
  Grant& operator=(Grant&& other) noexcept;
  ~Grant();

  [[nodiscard]] const std::string& id() const;
  // On each device.
  [[nodiscard]] Bytes bytes() const;
  [[nodiscard]] const std::vector<GrantDevice>& devices() const;

  // Sets aside part of bytes(), with no call to the daemon. Nothing if that much is not left, or
  // the grant is known to have ended.
  [[nodiscard]] std::optional<Reservation> try_reserve(Bytes bytes) const {
    return budget_ != nullptr ? budget_->try_reserve(bytes) : std::nullopt;
  }

  // Free the memory before shrinking, and allocate it only after growing. It fails rather than
  // shrink below what is reserved. Asking to grow ends idleness.
  Result<Done, Failure> resize(Bytes bytes);
  // Growth waits in the queue for up to `wait`, and can recall other grants. A resize to another
  // size takes its place.
  Result<Done, Failure> resize(Bytes bytes, Duration wait, const std::stop_token& stop = {});
  // Offers all but `keep_bytes` to waiters of the grant's priority or higher, and with `can_stop`
  // the rest too. Within a priority, the grant of the lowest worth is recalled first.
  Result<Done, Failure> set_idle(Bytes keep_bytes = 0, bool can_stop = false, double worth = 0);
  // Takes the offer back, which declines a recall that does not preempt.
  Result<Done, Failure> set_busy();
  // Called once for each recall, on a thread of the library's.
  void on_recalled(std::function<void(const Recall&)> callback);
  // The recall that stands, if there is one. It makes no call to the daemon.
  [[nodiscard]] std::optional<Recall> recall() const;
  // Lets the next grant through the start gate.
  Result<Done, Failure> mark_ready();
  // Called once, on a thread of the library's, if the grant ends other than through this object.
  void on_revoked(std::function<void(const Ending&)> callback);
  // If this fails with kNoDaemon, the release is still made once the daemon is back.
  Result<Done, Failure> release();

 private:
  friend class Client;
  explicit Grant(std::shared_ptr<detail::GrantState> state);

  std::shared_ptr<detail::GrantState> state_;
  detail::Budget* budget_ = nullptr;
};

// Cheap to copy, and safe to share between threads. gRPC does not survive a fork: once a process
// has made a call, its children can make their own only after exec.
class Client {
 public:
  // The socket defaults to GPUADMIT_SOCKET, and then to the installed one. A call fails at once if
  // no daemon has ever answered. If one has, the call waits for `restart_patience` for it to
  // return.
  explicit Client(const std::string& socket = "",
                  Duration restart_patience = std::chrono::seconds(30));

  // The tag sets its symbol apart from the one that programs of the first release call.
  [[nodiscard, gnu::abi_tag("fields")]] Result<Grant, Failure> acquire(
      const AcquireRequest& request, const std::stop_token& stop = {}) const {
    return acquire_fields(detail::fields_of(request), stop);
  }
  [[nodiscard]] Result<std::vector<DeviceStatus>, Failure> status() const;

 private:
  [[nodiscard]] Result<Grant, Failure> acquire_fields(
      const std::vector<detail::RequestField>& fields, const std::stop_token& stop) const;

  std::shared_ptr<detail::ClientState> state_;
};

}  // namespace gpuadmit
