#include "core/schedule/queue.h"

namespace gpuadmit::core {
namespace {

Rank place_of_plan(const Waiter& waiter) {
  return {waiter.request.priority, Arrival{waiter.plan.value().number}};
}

}  // namespace

Waiter& Queue::add(Waiter waiter) {
  const Rank rank = waiter.rank();
  Waiter& added = waiters_.emplace(rank, std::move(waiter)).first->second;
  in_order_.clear();
  by_arrival_.emplace(added.arrival, &added);
  for (const Waiter::Call& call : added.calls) {
    by_call_.emplace(call.id, &added);
  }
  if (added.request.process && !added.grows) {
    by_process_[{*added.request.process, added.arrival}] = &added;
  }
  if (added.grows && added.asked_to_wait()) {
    by_grant_.emplace(*added.grows, &added);
  }
  if (added.plan) {
    planned_.emplace(place_of_plan(added), &added);
    last_plan_ = std::max(last_plan_, added.plan->number);
  }
  ++counts_[added.request.owner.uid];
  log_.remember(added.request, added.arrival);
  store_if_new(added);
  return added;
}

void Queue::restore(Waiter waiter) {
  // A crash can fall between the write of a grant and that of its leaving the queue.
  if (log_.find(waiter.request.asker_uid(), waiter.request.request_id) != nullptr) {
    listener_.dequeued(waiter);
    return;
  }
  waiter.stored = true;
  add(std::move(waiter));
}

void Queue::remove(const Waiter& waiter) {
  const Request& request = waiter.request;
  const RequestLog::Entry* entry = log_.find(request.asker_uid(), request.request_id);
  if (entry != nullptr && std::holds_alternative<Arrival>(entry->outcome)) {
    log_.forget(request);
  }
  if (request.process) {
    by_process_.erase({*request.process, waiter.arrival});
  }
  if (const auto growth = by_grant_.find(waiter.grows.value_or(GrantId{}));
      growth != by_grant_.end() && growth->second == &waiter) {
    by_grant_.erase(growth);
  }
  if (waiter.plan) {
    planned_.erase(place_of_plan(waiter));
  }
  --counts_[request.owner.uid];
  if (waiter.stored) {
    listener_.dequeued(waiter);
  }
  listener_.waited(waiter);
  by_arrival_.erase(waiter.arrival);
  in_order_.clear();
  waiters_.erase(waiter.rank());
}

void Queue::add_call(Waiter& waiter, const Waiter::Call& call) {
  waiter.calls.push_back(call);
  by_call_.emplace(call.id, &waiter);
  store_if_new(waiter);
}

bool Queue::remove_call(Waiter& waiter, CallId call) {
  std::erase_if(waiter.calls, [&](const Waiter::Call& one) { return one.id == call; });
  return by_call_.erase(call) > 0;
}

void Queue::set_hold(Waiter& waiter, const Hold& hold) {
  waiter.hold = hold;
  store_again(waiter);
}

void Queue::set_turn(Waiter& waiter, double turn) {
  if (turn != waiter.turn) {
    auto node = waiters_.extract(waiter.rank());
    node.key().turn = node.mapped().turn = turn;
    waiters_.insert(std::move(node));
    in_order_.clear();
  }
}

void Queue::store_again(const Waiter& waiter) {
  if (waiter.stored) {
    listener_.queued(waiter);
  }
}

void Queue::set_plan(Waiter& waiter, std::optional<Plan> plan) {
  if (waiter.plan) {
    planned_.erase(place_of_plan(waiter));
  }
  waiter.plan = std::move(plan);
  if (waiter.plan) {
    waiter.plan->number = ++last_plan_;
    planned_.emplace(place_of_plan(waiter), &waiter);
  }
  store_again(waiter);
}

// Only a request id, or the grant that is to grow, lets a client find its place after a restart.
void Queue::store_if_new(Waiter& waiter) {
  if (!waiter.stored && waiter.waits() && (waiter.grows || !waiter.request.request_id.empty())) {
    waiter.stored = true;
    listener_.queued(waiter);
  }
}

const std::vector<Waiter*>& Queue::in_order() {
  if (in_order_.empty()) {
    for (auto& [rank, waiter] : waiters_) {
      in_order_.push_back(&waiter);
    }
  }
  return in_order_;
}

Waiter* Queue::find(CallId call) {
  const auto found = by_call_.find(call);
  return found == by_call_.end() ? nullptr : found->second;
}

Waiter* Queue::find(ProcessId process) {
  const auto found = by_process_.lower_bound({process, {}});
  return found == by_process_.end() || found->first.first != process ? nullptr : found->second;
}

Waiter* Queue::find(Arrival arrival) const {
  const auto found = by_arrival_.find(arrival);
  return found == by_arrival_.end() ? nullptr : found->second;
}

std::uint32_t Queue::count_of(std::uint32_t uid) const {
  const auto found = counts_.find(uid);
  return found == counts_.end() ? 0 : found->second;
}

}  // namespace gpuadmit::core
