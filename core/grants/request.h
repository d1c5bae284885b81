// What a caller asks for.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/base/process.h"
#include "core/device/record.h"

// A new field of AcquireRequest becomes a member of Request, of the same name and type, and is
// listed here. That is all that the daemon needs to read it, compare it in a repeat and store it.
// clang-format off
#define GPUADMIT_LATER_REQUEST_FIELDS(X, OPTIONAL) \
  X(encloses_command) X(refuse_deadlock) X(preemptible) OPTIONAL(grace_ms) X(linger_ms) X(requeues) \
  X(cgroup) X(share_ppm) X(auto_size) X(spread) OPTIONAL(max_time_ms) OPTIONAL(yield_when_idle_ms)
// clang-format on

namespace gpuadmit::core {

inline constexpr Duration kDefaultGrace = std::chrono::seconds(30);
inline constexpr Duration kDefaultGateTimeout = std::chrono::minutes(15);

struct Owner {
  std::uint32_t uid = 0;
  std::string user;
  bool contained = false;  // called from another PID namespace
  std::vector<std::uint32_t> groups;

  // Root in a container has root's uid, and must not reach what the host's root has.
  [[nodiscard]] bool may_act_for(const Owner& other) const {
    return uid == other.uid && (other.contained || !contained);
  }
};

// proto/gpuadmit/v1/admission.proto describes the fields that it shares with AcquireRequest.
struct Request {
  Owner owner;
  std::optional<std::uint32_t> admin_uid;  // who asked, where it was an admin for another's process
  std::optional<ProcessId> process;        // nothing: bound to a cgroup, or only to its lease
  std::vector<ProcessId> ancestors;
  std::string process_name;
  // The name of its holder, if that is a cgroup. A grant for pods keeps the name of its first pod's
  // cgroup, even once that pod has gone.
  std::string cgroup;
  std::uint64_t cgroup_inode = 0;  // 0 until it is seen. It tells a cgroup from a later namesake.
  std::vector<std::string> pods;
  bool adopt = false;

  Bytes min_bytes = 0;
  Bytes max_bytes = 0;
  std::vector<DeviceId> devices;  // empty: any
  std::optional<Capability> min_capability;
  std::uint32_t gpu_count = 1;
  std::uint32_t processes = 0;
  std::uint32_t streams = 1;
  std::int32_t priority = 0;
  bool pack = false;
  bool dry_run = false;
  std::optional<Duration> gate_timeout;  // nothing: no gate
  std::optional<Duration> ttl;
  std::string label;
  std::string request_id;
  std::uint64_t fingerprint = 0;  // of what a repeat of the request id must leave unchanged
  bool encloses_command = false;
  bool refuse_deadlock = false;
  bool preemptible = false;
  std::optional<std::uint64_t> grace_ms;
  std::uint64_t linger_ms = 0;
  std::string requeues;
  bool spares_equals = false;  // it recalls no idle grant of its own priority
  // The daemon has turned these three into sizes and `pack` by the time that the ledger is asked.
  std::uint32_t share_ppm = 0;
  bool auto_size = false;
  bool spread = false;
  std::optional<std::uint64_t> max_time_ms;
  std::optional<std::uint64_t> yield_when_idle_ms;

  // The user whose request id it is.
  [[nodiscard]] std::uint32_t asker_uid() const { return admin_uid.value_or(owner.uid); }
  [[nodiscard]] Duration grace() const { return grace_ms ? clamp_span(*grace_ms) : kDefaultGrace; }
  [[nodiscard]] bool preempts(const Request& other) const {
    return other.preemptible && other.priority < priority;
  }
};

}  // namespace gpuadmit::core
