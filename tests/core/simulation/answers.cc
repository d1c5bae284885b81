// The auditor's bookkeeping of what the ledger did.
#include <utility>

#include "tests/core/simulation/auditor.h"

namespace audit {

void Auditor::hold_is(Id id, bool stepped_aside, std::uint32_t doublings) {
  const auto waiter = std::ranges::find(queue_, id, &Waiter::id);
  if (waiter == queue_.end() ||
      (waiter->stepped_aside == stepped_aside && waiter->doublings == doublings)) {
    return;
  }
  if (!waiter->stepped_aside) {
    require(now_ >= waiter->holds_until, "a waiter stepped aside early");
    waiter->stepped_aside = true;
    waiter->earlier = all_grants();
  }
  if (!stepped_aside) {
    require(may_hold_again(*waiter), "a waiter holds again that earlier grants still block");
    waiter->stepped_aside = false;
    waiter->holds_until = end_of_hold(++waiter->doublings);
    waiter->later.clear();
  }
  require(waiter->doublings == doublings, "a hold is not twice as long as the one before");
}

void Auditor::recalled(Id grant, const Recall& recall) {
  Grant& own = grants_.at(grant);
  require(!own.must_end(), "a waiter took over the recall of a grant that must end");
  const Ask& ask = place_of(recall.waiter)->ask;
  require(offers(own, recall.keep, ask), "a grant is recalled for a waiter that may not have it");
  require(recall.preempts ==
              (recall.keep == 0 && own.ask.preemptible && own.ask.priority < ask.priority),
          "a recall is wrong on whether it may be declined");
  require(recall.deadline == (own.recall ? own.recall->deadline : now_ + own.ask.grace),
          "a recall's deadline is not the end of its grace");
  require(own.recall || !disk_is_full, "a grant is recalled while nothing can be granted");
  own.late_at = own.recall ? own.late_at : recall.deadline + kLateAfter;
  own.recall = recall;
  own.shown.recalled = true;
  if (own.shown.lingers) {
    recalled_a_lingerer_ = true;
    end(grant, End::kExited);
  }
}

// The grant may have ended for another cause at the same moment.
void Auditor::recalled_for_good(Id grant, Time deadline) const {
  require(owed_ends_.contains(grant) ||
              (must_end(grant) && grants_.at(grant).recall.value().deadline == deadline),
          "a grant is told to stop without cause, or by the wrong time");
}

void Auditor::recall_ended(Id grant) {
  Grant& own = grants_.at(grant);
  require(!own.must_end(), "a recall that is for no waiter was withdrawn");
  own.shown.recalled = own.shown.late = false;
  own.recall.reset();
}

bool Auditor::granted(Id call, const Shown& grant, const std::vector<std::uint32_t>& lanes) {
  if (const std::optional<Id> owed = take(owed_grants_, call)) {
    require(grant.id == *owed, "a request id was granted twice");
    return false;
  }
  const auto waiter = waiter_of(call);
  const bool is_new = waiter->ask.grows == 0 && taken_over_ == 0;
  bool is_real = !waiter->ask.dry_run;
  if (waiter->ask.grows != 0) {
    is_real = resized(waiter, grant);
  } else if (judge_grant(waiter, grant); is_real) {
    open(waiter, grant, lanes);
  }
  if (is_real) {
    note_admission(waiter, grant, is_new);
  }
  for (const Call& other : waiter->calls) {
    if (other.id != call) {
      owed_grants_[other.id] = grant.id;
    }
  }
  queue_.erase(waiter);
  return is_real;
}

void Auditor::open(std::list<Waiter>::iterator waiter, const Shown& shown,
                   const std::vector<std::uint32_t>& lanes) {
  require(shown.id > last_grant_, "a grant id is not larger than the one before");
  require(!disk_is_full, "a grant was made that could not be stored");
  last_grant_ = shown.id;
  const Ask& ask = waiter->ask;
  Charge charge = addition_of(ask, shown.bytes, shown.gpus).charge;
  charge.grant = shown.id;
  charge.holder = ask.process == 0 ? shown.id : ask.process;
  const Id old = std::exchange(taken_over_, 0);
  for (std::size_t gpu = 0; gpu < books_.size(); ++gpu) {
    if (Book& book = books_[gpu]; has(shown.gpus, gpu)) {
      charge.lane = lanes[gpu];
      require(
          charge.lane == (old == 0 ? book.lowest_free_lane()
                                   : std::ranges::find(book.charges(), old, &Charge::grant)->lane),
          "a lane is neither the lowest free one nor the predecessor's");
      if (old != 0) {
        book.end(old);
      }
      book.admit(charge, ask.adopt);
    }
  }
  const Gate gate = ask.gate_timeout > 0 ? Gate::kWaiting : Gate::kNone;
  const std::optional<Grant> before = take(grants_, old);
  grants_[shown.id] = {{shown.id, shown.bytes, shown.gpus, gate},
                       ask,
                       charge.holder,
                       before ? before->order : waiter->order,
                       before ? before->first : shown.id};
  grants_[shown.id].created = before ? before->created : now_;
  grants_[shown.id].turn = before ? before->turn : waiter->turn;
  renew(shown.id);
  if (ask.request_id != 0) {
    grant_of_request_[ask.request_id] = shown.id;
  }
  for (Waiter& other : queue_) {
    if (old == 0 && !other.is_arriving) {
      other.later.push_back(shown.id);
    }
    std::ranges::replace(other.later, old, shown.id);
    std::ranges::replace(other.earlier, old, shown.id);
  }
}

bool Auditor::resized(Place place, const Shown& shown) {
  const Ask& ask = place->ask;
  require(!is_moot(ask), "a grant that has ended was resized");
  require(shown.id == ask.grows && shown.bytes == ask.least, "a resize gave another size");
  Grant& grant = grants_.at(ask.grows);
  const Bytes before = grant.shown.bytes;
  const bool grows = shown.bytes > before;
  if (grows) {
    require(!obstacle(place, false) && !disk_is_full, "a grant grew against the rules");
    require(!grant.recall || (!grant.must_end() && place_of(grant.recall->waiter) == queue_.end()),
            "a grant grew while it was recalled");
    judge_what_is_kept(place, addition_of(ask, ask.least, shown.gpus));
  } else if (shown.bytes < before) {
    note_yield(grant);
  }
  for (std::size_t gpu = 0; gpu < books_.size(); ++gpu) {
    if (has(shown.gpus, gpu) && grows) {
      books_[gpu].admit({shown.id, grant.holder, shown.bytes - before}, false);
    } else if (has(shown.gpus, gpu) && shown.bytes < before) {
      books_[gpu].shrink(shown.id, before - shown.bytes);
    }
  }
  grant.shown.bytes = shown.bytes;
  if (grant.recall && shown.bytes <= grant.recall->keep) {
    recall_ended(shown.id);
  }
  return grows;
}

void Auditor::refused(Id call, Reason reason, bool waiting_can_help) {
  if (const std::optional<Reason> owed = take(owed_refusals_, call)) {
    require(reason == *owed, "a refusal hides that its grant or the daemon has gone");
    return;
  }
  const auto waiter = waiter_of(call);
  const Call& own = *std::ranges::find(waiter->calls, call, &Call::id);
  waiter->ask.grows != 0 ? judge_refused_growth(waiter, own, reason)
                         : judge_refusal(waiter, own, reason, waiting_can_help);
  cancel(call);
}

void Auditor::ended(Id grant, End why) {
  if (const auto live = grants_.find(grant); live != grants_.end() && live->second.shown.lingers) {
    require(std::exchange(taken_over_, grant) == 0, "a lingering grant ended for no successor");
  } else {
    require(take(owed_ends_, grant) == why, "a grant ended without the cause that it names");
  }
}

void Auditor::left_the_queue(Id waiter) {
  queue_.remove_if([&](const Waiter& one) {
    require(
        one.id != waiter || (one.calls.empty() && (now_ >= rejoin_deadline_ || is_moot(one.ask))),
        "a waiter lost its place");
    return one.id == waiter;
  });
}

void Auditor::move_gates() {
  GpuSet taken = 0;
  for (const auto& [id, grant] : grants_) {
    taken |= grant.shown.gate == Gate::kStarting ? grant.shown.gpus : 0;
  }
  for (auto& [id, grant] : grants_) {
    if (grant.shown.gate != Gate::kWaiting) {
      continue;
    }
    if ((taken & grant.shown.gpus) == 0) {
      grant.shown.gate = Gate::kStarting;
      grant.gate_deadline = now_ + grant.ask.gate_timeout;
    }
    taken |= grant.shown.gpus;
  }
}

}  // namespace audit
