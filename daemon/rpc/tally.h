// Counts what users hold of something that has a limit.
#pragma once

#include <map>
#include <mutex>

#include "core/check.h"
#include "daemon/settings/settings.h"

namespace gpuadmit::daemon {

class Tally {
 public:
  Tally(std::string things, SharedLimit limit) : things_(std::move(things)), limit_(limit) {}

  // Admins are not held to the total, so that they can always put things right.
  Status take(std::uint32_t uid, bool admin) {
    const std::scoped_lock lock(mutex_);
    if (const auto own = held_.find(uid); own != held_.end() && own->second >= limit_.per_user) {
      return failure(ErrorCode::kLimitReached, "you have the limit of ", limit_.per_user, " ",
                     things_, " for one user");
    }
    if (total_ >= limit_.total && !admin) {
      return failure(ErrorCode::kLimitReached, "the daemon has its limit of ", limit_.total, " ",
                     things_);
    }
    ++total_;
    ++held_[uid];
    return Done{};
  }

  void give_back(std::uint32_t uid) {
    const std::scoped_lock lock(mutex_);
    --total_;
    if (--held_[uid] == 0) {
      held_.erase(uid);
    }
  }

 private:
  const std::string things_;
  const SharedLimit limit_;
  std::mutex mutex_;
  std::uint32_t total_ = 0;
  std::map<std::uint32_t, std::uint32_t> held_;
};

}  // namespace gpuadmit::daemon
