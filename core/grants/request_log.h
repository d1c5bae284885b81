// Remembers what became of each request id, and why the most recent grants ended.
#pragma once

#include <deque>
#include <map>
#include <string>
#include <unordered_map>
#include <variant>
#include <vector>

#include "core/grants/grant.h"
#include "core/grants/limits.h"

namespace gpuadmit::core {

struct EndedGrant {
  GrantId id{};
  std::uint32_t uid = 0;  // whose request id it was
  std::string request_id;
  std::uint64_t fingerprint = 0;
  EndCause ending;
};

class RequestLog {
 public:
  struct Entry {
    std::uint64_t fingerprint = 0;
    std::variant<Arrival, GrantId> outcome;  // a waiter, or a grant that may have ended
  };

  explicit RequestLog(const Limits& limits) : limits_(limits) {}

  [[nodiscard]] const Entry* find(std::uint32_t uid, const std::string& request_id) const;
  void remember(const Request& request, std::variant<Arrival, GrantId> outcome);
  void forget(const Request& request);

  [[nodiscard]] const EndedGrant* ended(GrantId id) const;
  // Returns the ended grants that it forgot to stay within the limits.
  std::vector<GrantId> add_ended(EndedGrant grant);

 private:
  struct User {
    std::unordered_map<std::string, Entry> requests;
    std::deque<GrantId> ended;  // oldest first
  };

  GrantId forget_oldest(User& user);

  const Limits& limits_;
  std::map<std::uint32_t, User> users_;
  std::unordered_map<GrantId, EndedGrant> ended_;
};

}  // namespace gpuadmit::core
