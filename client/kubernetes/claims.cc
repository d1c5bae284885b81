#include "client/kubernetes/claims.h"

#include <algorithm>

#include "client/kubernetes/allocation.h"
#include "client/kubernetes/log.h"
#include "os/sleep.h"

namespace gpuadmit::kubernetes {
namespace {

constexpr Duration kRetry{500};

// After an error the kubelet lets more than a minute pass, so a short absence is waited out.
template <class Work>
auto retry_while_away(Clock::time_point until, const std::stop_token& stop, const Work& work) {
  while (true) {
    auto outcome = work();
    const bool is_away = !outcome && (outcome.error().code == ErrorCode::kNoDaemon ||
                                      outcome.error().code == kApiAway);
    if (!is_away || Clock::now() + kRetry >= until || !os::sleep_for(kRetry, stop)) {
      return outcome;
    }
  }
}

}  // namespace

Result<ClaimAddress> address_of(const std::string& name) {
  const std::vector<std::string_view> parts = split(name, "/");
  if (parts.size() != 2 || !std::ranges::all_of(parts, is_object_name)) {
    return invalid(quote(name), " is not the namespace and name of a claim");
  }
  return ClaimAddress{cat(kResourceApi, "/namespaces/", parts[0], "/resourceclaims"),
                      std::string(parts[1])};
}

Claims::Claims(const Options& options, const ApiServer& api, ClaimGrants& grants,
               std::stop_token stop)
    : options_(options), api_(api), grants_(grants), files_(options), stop_(std::move(stop)) {}

Result<Claims::Lock> Claims::lock_claim(const std::string& uid, Clock::time_point until) {
  if (!is_uid(uid)) {
    return invalid(quote(uid), " is not the UID of a claim");
  }
  std::unique_lock lock(mutex_);
  if (!unlocked_.wait_until(lock, stop_, until, [&] { return !locked_.contains(uid); })) {
    return failure(ErrorCode::kFailedPrecondition,
                   "an earlier call for this claim is still waiting");
  }
  locked_.insert(uid);
  return Lock(nullptr, [this, uid](void* /*nothing*/) {
    const std::scoped_lock ending(mutex_);
    locked_.erase(uid);
    unlocked_.notify_all();
  });
}

Result<std::optional<ClaimRecord>> Claims::look_up(const std::string& uid,
                                                   const std::string& name) {
  GPUADMIT_ASSIGN(const auto address, address_of(name));
  const auto claim = from_json<Claim>(api_.call("GET", cat(address.collection, "/", address.name)));
  if (!claim && claim.error().code != ErrorCode::kNotFound) {
    return claim.error();
  }
  if (!claim || claim->metadata().uid() != uid || !is_in_use(*claim, options_.node)) {
    return std::optional<ClaimRecord>();
  }
  // The sizes of a running pod stay, though the driver's terms may have changed since.
  Result<ClaimRecord> record = files_.load(uid);
  if (record && has_same_devices(*claim, *record)) {
    add_pods(*claim, *record);
    return std::optional(*record);
  }
  record = ClaimRecord();
  record->set_uid(uid);
  record->set_name(name);
  GPUADMIT_ASSIGN(const std::vector<GpuRecord> gpus, grants_.gpus());
  GPUADMIT_TRY(read_allocation(*claim, gpus, *record));
  return std::optional(*record);
}

Result<Grants> Claims::establish(const ClaimRecord& record, Clock::time_point until,
                                 const Grants& listed) {
  GPUADMIT_TRY(files_.store(record));
  Result<Grants> held = grants_.hold(record, until, listed, stop_);
  if (held) {
    GPUADMIT_TRY(files_.write_cdi(record, *held));
  } else if (held.error().code != ErrorCode::kNoDaemon && !stop_.stop_requested()) {
    GPUADMIT_TRY(files_.remove_cdi(record.uid()));
  }
  return held;
}

Status Claims::discard(const std::string& uid) {
  GPUADMIT_TRY(grants_.release(uid));
  return files_.remove(uid);
}

Result<ClaimRecord> Claims::try_prepare(const std::string& uid, const std::string& name,
                                        Clock::time_point until) {
  auto record = look_up(uid, name);
  if (const Result<ClaimRecord> stored = files_.load(uid); !record && stored) {
    record = std::optional(*stored);
  }
  GPUADMIT_TRY(record);
  if (!*record) {
    return failure(ErrorCode::kNotFound, "the claim is gone, or no longer allocated on this node");
  }
  GPUADMIT_TRY(establish(**record, until));
  return **record;
}

Result<ClaimRecord> Claims::prepare(const std::string& uid, const std::string& name,
                                    Clock::time_point until) {
  GPUADMIT_ASSIGN(const Lock lock, lock_claim(uid, until));
  const bool is_new = !files_.load(uid);
  Result<ClaimRecord> record =
      retry_while_away(until, stop_, [&] { return try_prepare(uid, name, until); });
  if (record) {
    say("prepared ", name);
  } else {
    say("error: cannot prepare ", name, ": ", record.error().message);
    refusals_ += record.error().code == ErrorCode::kRefused ? 1 : 0;
    // It must not keep some of its GPUs while it waits for the others.
    if (is_new && files_.load(uid)) {
      std::ignore = discard(uid);
    }
  }
  ++changes_;
  return record;
}

Status Claims::unprepare(const std::string& uid, Clock::time_point until) {
  GPUADMIT_ASSIGN(const Lock lock, lock_claim(uid, until));
  const Result<ClaimRecord> record = files_.load(uid);
  const std::string name = record ? record->name() : uid;
  const Result<bool> ended = retry_while_away(until, stop_, [&]() -> Result<bool> {
    // The kubelet of 1.34 asks for a pod that it never prepared, though another has the claim.
    if (record && record->shareable()) {
      GPUADMIT_TRY(grants_.status(true));
      GPUADMIT_ASSIGN(auto listed, grants_.list());
      if (uses_gpu(listed[uid])) {
        return false;
      }
    }
    GPUADMIT_TRY(discard(uid));
    return true;
  });
  ++changes_;
  if (!ended) {
    say("error: cannot unprepare ", name, ": ", ended.error().message);
    return ended.error();
  }
  if (*ended) {
    say("unprepared ", name);
  } else {
    say(name, " still uses the GPU, so it keeps its grant until it ends");
  }
  return Done{};
}

}  // namespace gpuadmit::kubernetes
