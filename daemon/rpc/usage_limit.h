// Limits how many of something, such as connections, each user and all users may have at once.
#pragma once

#include <map>
#include <mutex>

#include "core/base/check.h"
#include "daemon/process/caller.h"
#include "daemon/settings/settings.h"

namespace gpuadmit::daemon {

class UsageLimit {
 public:
  explicit UsageLimit(std::string things) : things_(std::move(things)) {}

  // Admins are not held to the total, so that they can reach a daemon that others have filled.
  Status take(const Caller& caller, SharedLimit limit) {
    const std::scoped_lock lock(mutex_);
    const Key key = key_of(caller);
    if (const auto own = held_.find(key); own != held_.end() && own->second >= limit.per_user) {
      return failure(ErrorCode::kLimitReached, "you have the limit of ", limit.per_user, " ",
                     things_, " for one user");
    }
    if (total_ >= limit.total && !caller.admin) {
      return failure(ErrorCode::kLimitReached, "the daemon has its limit of ", limit.total, " ",
                     things_);
    }
    ++total_;
    ++held_[key];
    return Done{};
  }

  void give_back(const Caller& caller) {
    const std::scoped_lock lock(mutex_);
    --total_;
    if (--held_[key_of(caller)] == 0) {
      held_.erase(key_of(caller));
    }
  }

 private:
  // Root in a container has the admin's uid, and must not use up the admin's share.
  using Key = std::pair<std::uint32_t, bool>;
  static Key key_of(const Caller& caller) { return {caller.owner.uid, caller.admin}; }

  const std::string things_;
  std::mutex mutex_;
  std::uint32_t total_ = 0;
  std::map<Key, std::uint32_t> held_;
};

}  // namespace gpuadmit::daemon
