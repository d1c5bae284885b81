#include "daemon/coordinator/requests.h"

#include <algorithm>
#include <cmath>

#include "core/base/cgroups.h"
#include "core/base/check.h"
#include "core/schedule/resolve.h"
#include "proto/convert.h"

namespace gpuadmit::daemon {
namespace {

constexpr std::size_t kLongestLabel = 256;
constexpr std::size_t kLongestRequestId = 128;
constexpr std::size_t kLongestCgroup = 1024;
constexpr int kMostNamedDevices = 256;
constexpr int kMostPods = 256;  // as many as Kubernetes lets share a claim
constexpr std::uint32_t kMostProcesses = 4096;

// FNV-1a. Fingerprints are stored, so that of a given request may never change.
class Fingerprint {
 public:
  void add(std::uint64_t number) {
    for (unsigned shift = 0; shift < 64; shift += 8) {
      mix(static_cast<unsigned char>(number >> shift));
    }
  }
  void add(std::string_view text) {
    add(text.size());
    for (const char letter : text) {
      mix(static_cast<unsigned char>(letter));
    }
  }
  [[nodiscard]] std::uint64_t value() const { return hash_; }

 private:
  void mix(unsigned char byte) { hash_ = (hash_ ^ byte) * 0x100000001b3; }
  std::uint64_t hash_ = 0xcbf29ce484222325;
};

// A retry has less of its wait left, and may come from another process of the same job, so
// neither the wait nor a process that is merely bound counts.
std::uint64_t fingerprint_of(const core::Request& request, const v1::AcquireRequest& in) {
  const auto span = [](const std::optional<Duration>& one) { return one ? one->count() : 0; };
  const Capability capability = request.min_capability.value_or(Capability{});
  Fingerprint print;
  std::apply([&](auto... numbers) { (print.add(static_cast<std::uint64_t>(numbers)), ...); },
             std::tuple(request.min_bytes, request.max_bytes, request.gpu_count, request.processes,
                        request.streams, request.priority, request.pack, span(request.gate_timeout),
                        span(request.ttl), capability.major, capability.minor, in.lease_only(),
                        in.adopt(), in.adopt() ? in.pid() : 0, request.owner.contained));
  print.add(request.label);
  for (const core::DeviceId& device : request.devices) {
    print.add(device);
  }
  // The other fields count only where they are set, so that adding one leaves the stored
  // fingerprints true.
  v1::AcquireRequest later = later_fields_of(request);
  // These two change nothing of the grant, and a `run` may repeat an older one that lacked them.
  later.clear_encloses_command();
  later.clear_refuse_deadlock();
  *later.mutable_pods() = in.pods();
  if (later.ByteSizeLong() > 0) {
    print.add(later.SerializeAsString());
  }
  return print.value();
}

Status check_fields(const v1::AcquireRequest& in) {
  const bool names_other = in.has_pid() || in.lease_only();
  const std::initializer_list<std::pair<bool, const char*>> mistakes = {
      {in.bytes() == 0 && in.share_ppm() == 0 && !in.auto_size(), "bytes: must be above 0"},
      {in.share_ppm() > core::kWholeShare, "share_ppm: must be at most 1000000"},
      {in.share_ppm() > 0 && (in.bytes() > 0 || in.auto_size()),
       "share_ppm: is the size, so it cannot go with bytes or auto_size"},
      {in.auto_size() && in.has_max_bytes(),
       "auto_size: gives one size, so it cannot go with max_bytes"},
      {in.auto_size() && in.label().empty(),
       "auto_size: learns from earlier runs with the same label, so give it a label"},
      {in.pack() && in.spread(), "spread: cannot go with pack"},
      {in.has_max_time_ms() && in.max_time_ms() == 0, "max_time_ms: must be above 0"},
      {in.has_yield_when_idle_ms() && in.yield_when_idle_ms() == 0,
       "yield_when_idle_ms: must be above 0"},
      {in.has_yield_when_idle_ms() && in.lease_only(),
       "yield_when_idle_ms: watches a holder's processes, and a lease alone has none"},
      {in.has_max_bytes() && in.max_bytes() < in.bytes(), "max_bytes: must be at least bytes"},
      {in.has_gpu_count() && in.gpu_count() == 0, "gpu_count: must be at least 1"},
      {in.has_streams() && in.streams() == 0, "streams: must be at least 1"},
      {in.has_pid() && in.pid() == 0, "pid: must be above 0"},
      {in.lease_only() && !in.has_ttl_ms(), "ttl_ms: is required with lease_only"},
      {in.lease_only() && (in.has_pid() || in.adopt()),
       "lease_only: binds no process, so it cannot go with pid or adopt"},
      {!in.cgroup().empty() && (names_other || !in.pods().empty()),
       "cgroup: is the holder, so it cannot go with pid, lease_only or pods"},
      {!in.pods().empty() && names_other,
       "pods: are the holder, so they cannot go with pid or lease_only"},
      {!in.pods().empty() && in.linger_ms() > 0,
       "linger_ms: follows a holder's end, and a grant outlasts its pods"},
      {in.has_gate_timeout_ms() && !in.gate(), "gate_timeout_ms: needs gate"},
      {in.linger_ms() > 0 && in.label().empty(),
       "linger_ms: needs a label, by which the successor is known"},
      {in.linger_ms() > 0 && in.lease_only(),
       "linger_ms: follows the exit of a process, and a lease alone has none"},
  };
  for (const auto& [is_made, message] : mistakes) {
    if (is_made) {
      return invalid(message);
    }
  }
  const auto at_most = [](const char* field, auto count, auto most, const char* unit) {
    return count > most ? invalid(field, ": has ", count, unit, ", and may have at most ", most)
                        : Status(Done{});
  };
  GPUADMIT_TRY(at_most("label", in.label().size(), kLongestLabel, " bytes"));
  GPUADMIT_TRY(at_most("request_id", in.request_id().size(), kLongestRequestId, " bytes"));
  GPUADMIT_TRY(at_most("cgroup", in.cgroup().size(), kLongestCgroup, " bytes"));
  GPUADMIT_TRY(at_most("devices", in.devices_size(), kMostNamedDevices, " entries"));
  return at_most("processes", in.processes(), kMostProcesses, "");
}

Status check_against_max_grace(std::string_view field, std::uint64_t ms, Duration most) {
  if (clamp_span(ms) > most) {
    return invalid(field, ": ", format_duration(clamp_span(ms)), " is above the daemon's limit of ",
                   format_duration(most), " ([access] max_grace)");
  }
  return Done{};
}

// Nothing in a pod would obey the recall, and the cluster has deadlines of its own.
Status apply_max_time(const Caller& caller, const Settings& settings, core::Request& request) {
  const Duration usual = request.pods.empty() ? settings.max_time : kForever;
  const Duration length = request.max_time_ms ? clamp_span(*request.max_time_ms) : usual;
  if (length > usual && !caller.admin) {
    return invalid("max_time_ms: ", length == kForever ? "forever" : format_duration(length),
                   " is above the daemon's limit of ", format_duration(usual),
                   " ([access] max_time)");
  }
  request.max_time_ms = length == kForever ? std::nullopt : std::optional(length.count());
  return Done{};
}

Status read_devices(const v1::AcquireRequest& in, const std::vector<core::DeviceName>& names,
                    core::Request& request) {
  std::set<core::DeviceId> chosen;
  for (const std::string& text : in.devices()) {
    const auto index = core::select_device(text, names);
    if (!index) {
      return prefixed("devices", index.error());
    }
    chosen.insert(names[*index].uuid);
  }
  request.devices = {chosen.begin(), chosen.end()};
  return Done{};
}

}  // namespace

Result<Duration> read_span(std::string_view field, std::uint64_t ms) {
  if (ms == 0) {
    return invalid(field, ": must be above 0");
  }
  return clamp_span(ms);
}

Result<std::vector<std::string>> read_pods(
    const google::protobuf::RepeatedPtrField<std::string>& pods) {
  if (pods.empty() || pods.size() > kMostPods) {
    return invalid("pods: has ", pods.size(), " entries, and must have 1 to ", kMostPods);
  }
  std::vector<std::string> uids;
  for (const std::string& pod : pods) {
    if (!core::is_pod_uid(uids.emplace_back(lowercase(pod)))) {
      return invalid("pods: ", quote(pod), " is not a pod's metadata.uid");
    }
  }
  return uids;
}

Result<core::Request> read_request(const v1::AcquireRequest& in, const Caller& caller,
                                   const Settings& settings,
                                   const std::vector<core::DeviceName>& names) {
  GPUADMIT_TRY(check_fields(in));
  const bool is_best_effort = in.preemptible() && in.priority() == 0 && !in.explicit_priority();
  core::Request request{.owner = caller.owner,
                        .adopt = in.adopt() || !in.cgroup().empty() || !in.pods().empty(),
                        .min_bytes = in.bytes(),
                        .max_bytes = std::max(in.bytes(), in.max_bytes()),
                        .gpu_count = std::max(1U, in.gpu_count()),
                        .processes = in.processes(),
                        .streams = std::max(1U, in.streams()),
                        .priority = is_best_effort ? -1 : in.priority(),
                        .pack = in.pack(),
                        .dry_run = in.dry_run(),
                        .label = in.label(),
                        .request_id = in.request_id()};
  read_later_fields(in, request);
  GPUADMIT_TRY(read_devices(in, names, request));
  if (!in.min_capability().empty()) {
    const auto capability = parse_capability(in.min_capability());
    if (!capability) {
      return prefixed("min_capability", capability.error());
    }
    request.min_capability = *capability;
  }
  if (in.has_ttl_ms()) {
    GPUADMIT_ASSIGN(request.ttl, read_span("ttl_ms", in.ttl_ms()));
  }
  if (in.has_gate_timeout_ms()) {
    GPUADMIT_ASSIGN(request.gate_timeout, read_span("gate_timeout_ms", in.gate_timeout_ms()));
  } else if (in.gate()) {
    request.gate_timeout = core::kDefaultGateTimeout;
  }
  request.fingerprint = fingerprint_of(request, in);
  request.pack = request.pack || (settings.packs && !request.spread);
  if (!in.pods().empty()) {
    GPUADMIT_ASSIGN(request.pods, read_pods(in.pods()));
    GPUADMIT_TRY(caller.require_admin("bind a grant to pods"));
    request.cgroup = core::cgroup_of_pod(request.pods.front());
    request.owner = {core::kPodsUid, core::kPodsUser};
    request.admin_uid = caller.owner.uid;
  }
  return request;
}

Status apply_limits(const Caller& caller, const Settings& settings, core::Request& request) {
  GPUADMIT_TRY(
      check_against_max_grace("grace_ms", request.grace_ms.value_or(0), settings.max_grace));
  GPUADMIT_TRY(check_against_max_grace("linger_ms", request.linger_ms, settings.max_grace));
  if (const std::int32_t ceiling = settings.ceiling_of(caller.owner); request.priority > ceiling) {
    GPUADMIT_TRY(caller.require_admin(cat("ask for a priority above ", ceiling)));
  }
  if (request.gate_timeout > settings.max_gate_timeout && !caller.admin) {
    request.gate_timeout = settings.max_gate_timeout;
  }
  if (request.grace() > settings.max_grace) {
    request.grace_ms = settings.max_grace.count();
  }
  return apply_max_time(caller, settings, request);
}

Result<std::optional<core::Idle>> read_idle(const v1::SetIdleRequest& in, Bytes granted) {
  if (in.busy()) {
    if (in.keep_bytes() > 0 || in.can_stop() || in.worth() != 0) {
      return invalid("busy: offers nothing, so it cannot go with keep_bytes, can_stop or worth");
    }
    return std::optional<core::Idle>();
  }
  if (in.keep_bytes() > granted) {
    return invalid("keep_bytes: ", format_exact_size(in.keep_bytes()), " is more than the grant's ",
                   format_exact_size(granted));
  }
  if (!std::isfinite(in.worth()) || in.worth() < 0) {
    return invalid("worth: must be a finite number, 0 or more");
  }
  return std::optional(core::Idle{in.keep_bytes(), in.can_stop(), in.worth()});
}

}  // namespace gpuadmit::daemon
