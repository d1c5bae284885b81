#include "core/grants/request_log.h"

#include <algorithm>

namespace gpuadmit::core {

const RequestLog::Entry* RequestLog::find(std::uint32_t uid, const std::string& request_id) const {
  const auto user = users_.find(uid);
  if (user == users_.end()) {
    return nullptr;
  }
  const auto entry = user->second.requests.find(request_id);
  return entry == user->second.requests.end() ? nullptr : &entry->second;
}

void RequestLog::remember(const Request& request, std::variant<Arrival, GrantId> outcome) {
  if (!request.request_id.empty()) {
    users_[request.asker_uid()].requests[request.request_id] = {request.fingerprint, outcome};
  }
}

void RequestLog::forget(const Request& request) {
  users_[request.asker_uid()].requests.erase(request.request_id);
}

const EndedGrant* RequestLog::ended(GrantId id) const {
  const auto found = ended_.find(id);
  return found == ended_.end() ? nullptr : &found->second;
}

std::vector<GrantId> RequestLog::add_ended(EndedGrant grant) {
  const GrantId id = grant.id;
  User& user = users_[grant.uid];
  if (!grant.request_id.empty()) {
    user.requests[grant.request_id] = {grant.fingerprint, id};
  }
  user.ended.push_back(id);
  ended_.emplace(id, std::move(grant));

  std::vector<GrantId> forgotten;
  while (user.ended.size() > limits_.request_ids_per_user) {
    forgotten.push_back(forget_oldest(user));
  }
  // From whoever has most, so that a busy user cannot erase a quiet one's ids.
  while (ended_.size() > limits_.request_ids) {
    const auto busiest = std::ranges::max_element(
        users_, {}, [](const auto& entry) { return entry.second.ended.size(); });
    forgotten.push_back(forget_oldest(busiest->second));
  }
  return forgotten;
}

GrantId RequestLog::forget_oldest(User& user) {
  const GrantId id = user.ended.front();
  user.ended.pop_front();
  // A restart can bring back a grant that was forgotten, whose request id has been used again.
  if (const auto entry = user.requests.find(ended_.at(id).request_id);
      entry != user.requests.end()) {
    if (const GrantId* named = std::get_if<GrantId>(&entry->second.outcome);
        named != nullptr && *named == id) {
      user.requests.erase(entry);
    }
  }
  ended_.erase(id);
  return id;
}

}  // namespace gpuadmit::core
