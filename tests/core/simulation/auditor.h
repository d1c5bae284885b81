// Follows everything that the ledger is told, and judges everything that it answers. It is told of
// each event just before the ledger is, and throws at the first thing that is wrong.
#pragma once

#include <algorithm>
#include <functional>
#include <list>
#include <map>
#include <optional>

#include "tests/core/simulation/terms.h"

namespace audit {

class Auditor {
 public:
  Auditor(const std::vector<Gpu>& gpus, const Bounds& bounds);

  // Events: auditor.cc.
  void ask(Id call, const Ask& ask, Time wait);
  void resize(Id call, Id grant, Bytes bytes, Time wait);
  // The ledger has taken the call in.
  void arrived();
  void cancel(Id call);
  void withdraw(Id request_id);
  void end(Id grant, End why);
  void leave(Id grant, End why);
  void set_idle(Id grant, std::optional<Idle> idle);
  void renew(Id grant);
  void mark_ready(Id grant);
  void process_exited(Id process);
  void revoke(std::size_t gpu, End why);
  void set_time(Time now);
  void stall(Time length);
  void close();
  void restart(Time now);
  void serving_again();
  // recalls.cc
  void recall_for_good(Id grant);
  // Returns whether any was reached.
  bool apply_time_limits();
  // turns.cc
  void set_fair_share(bool on) { fair_share_ = on; }

  // What the ledger did: answers.cc. `lanes` are by ordinal. Returns whether bytes were admitted.
  bool granted(Id call, const Shown& grant, const std::vector<std::uint32_t>& lanes);
  void refused(Id call, Reason reason, bool waiting_can_help);
  void ended(Id grant, End why);
  void left_the_queue(Id waiter);
  // How a waiter stands now. It goes by its first call.
  void hold_is(Id id, bool stepped_aside, std::uint32_t doublings);
  // In the order in which they count on each other.
  void plans_are(std::vector<Plan> plans) { plans_ = std::move(plans); }
  void recalled(Id grant, const Recall& recall);
  void recall_ended(Id grant);
  void recalled_for_good(Id grant, Time deadline) const;
  // By waiter. They are checked whenever they change: turns.cc.
  void turns_are(const std::map<Id, double>& turns);
  void restored_with(Id id, std::uint32_t overtaken);

  // Checks between events: judgement.cc.
  void check_state(const std::vector<Shown>& grants, std::size_t waiters);
  void check_status(std::size_t gpu, const Totals& totals, Bytes available) const;
  // `sampling` are the GPUs for which a sample is under way or has been asked for.
  void check_nobody_is_kept_waiting(GpuSet sampling) const;
  // recalls.cc
  void check_recalls();
  // turns.cc. Turns that have not just been worked out may be a minute old.
  void check_turns(const std::map<Id, double>& turns, bool may_lag) const;

  [[nodiscard]] Book& book(std::size_t gpu) { return books_[gpu]; }
  [[nodiscard]] const Ask& ask_of(Id grant) const { return grants_.at(grant).ask; }
  [[nodiscard]] bool knows(Id request_id) const;
  [[nodiscard]] std::vector<Id> open_calls() const;
  [[nodiscard]] bool grows_in_vain(Id call) { return must_end(waiter_of(call)->ask.grows); }
  [[nodiscard]] bool is_fair() const { return fair_share_; }
  [[nodiscard]] bool has_waiter_at_front() const;
  [[nodiscard]] bool must_end(Id grant) const {
    return grants_.contains(grant) && grants_.at(grant).must_end();
  }

  bool disk_is_full = false;

 private:
  struct Call {
    Id id = 0;
    Time deadline = 0;
    bool waits = false;
  };
  struct Waiter {
    Ask ask;
    Id id = 0;
    Id order = 0;  // among equal turns
    Time holds_until = 0;
    std::uint32_t doublings = 0;
    bool stepped_aside = false;
    std::vector<Id> earlier;  // the grants that were there when it stepped aside
    std::vector<Call> calls;
    std::vector<Id> later;  // the grants made since it began to hold
    bool survives_restart = false;
    bool is_arriving = true;
    double turn = 0;
    std::uint32_t overtaken = 0;

    [[nodiscard]] bool is_at_front() const { return overtaken >= kOvertakesToFront; }
    [[nodiscard]] bool waits() const { return std::ranges::any_of(calls, &Call::waits); }
    [[nodiscard]] bool is_patient() const { return calls.empty() || waits(); }
    [[nodiscard]] bool could_preempt(const Ask& other) const {
      return is_patient() && other.preemptible && other.priority < ask.priority;
    }
  };
  using Place = std::list<Waiter>::const_iterator;
  struct Grant {
    Shown shown;
    Ask ask;
    Id holder = 0;
    Id order = 0;
    Id first = 0;  // of the lingering grants that it descends from, or itself
    std::optional<Time> lease_deadline;
    Time gate_deadline = 0;
    Time lingers_until = 0;
    std::optional<Idle> idle;
    std::optional<Recall> recall;
    Time late_at = 0;
    Time created = 0;
    double turn = 0;

    [[nodiscard]] bool must_end() const { return recall && recall->waiter == 0; }
  };
  // What a user has been granted lately, in GiB-seconds.
  struct Share {
    double sum = 0;
    double lag = 0;  // how far that has moved in the last minute, at most
  };
  struct Freeing {
    std::size_t gpu = 0;
    Id process = 0;
    Bytes overrun = 0;
    Time until = 0;
  };
  // A new grant, or the growth of one, that is being thought about.
  struct Addition {
    Charge charge;
    const Ask* ask = nullptr;
    GpuSet gpus = 0;
    bool adopt = false;
  };
  // What will have happened: these grants have yielded, and these waiters have been granted.
  struct Future {
    Yields yields;
    std::vector<Addition> additions;
  };

  // auditor.cc and answers.cc
  std::list<Waiter>::iterator enqueue(Id call, const Ask& ask, Id order);
  void add_call(std::list<Waiter>::iterator waiter, Id call, Time wait) const;
  std::list<Waiter>::iterator waiter_of(Id call);
  void dismiss(std::list<Waiter>::iterator waiter, Reason reason = Reason::kEnded);
  void open(std::list<Waiter>::iterator waiter, const Shown& shown,
            const std::vector<std::uint32_t>& lanes);
  bool resized(Place place, const Shown& shown);
  void note_yield(const Grant& grant);
  void move_gates();

  void keep_to_adopted_gpus(Ask& ask) const;
  [[nodiscard]] Time end_of_hold(std::uint32_t doublings) const;

  // what_if.cc
  [[nodiscard]] Addition addition_of(const Ask& ask, Bytes bytes, GpuSet gpus) const;
  [[nodiscard]] bool is_moot(const Ask& ask) const;
  [[nodiscard]] GpuSet where(GpuSet among, const std::function<bool(const Book&)>& test) const;
  [[nodiscard]] GpuSet could_ever_hold(const Ask& ask) const;
  [[nodiscard]] GpuSet holding_back(GpuSet among) const;
  [[nodiscard]] GpuSet with_room(const Addition& addition, bool after_sample) const;
  [[nodiscard]] std::vector<Id> all_grants() const;
  [[nodiscard]] std::vector<Id> own_grants(const Addition& asker) const;
  [[nodiscard]] GpuSet within_quota(const Addition& addition, const std::vector<Id>& staying,
                                    const Future& future = {}) const;
  [[nodiscard]] GpuSet fitting(const Ask& ask, std::vector<Id> staying, GpuSet among = kAnyGpu,
                               const Addition* passer = nullptr,
                               const std::vector<Addition>& planned = {}) const;
  [[nodiscard]] GpuSet fitting_in(const Future& future, const Addition& addition) const;
  [[nodiscard]] const Grant* predecessor_of(const Ask& ask) const;
  [[nodiscard]] bool can_take_over(const Ask& ask, Bytes bytes) const;
  [[nodiscard]] bool is_deadlocked_growth(const Waiter& growth) const;
  [[nodiscard]] bool could_ever_fit(const Addition& addition, const std::vector<Id>& staying) const;
  [[nodiscard]] bool quota_allows(const Ask& ask) const;
  [[nodiscard]] bool waits_for(const Waiter& waiter, const Addition& asker) const;
  [[nodiscard]] bool is_deadlock(const Ask& ask) const;
  [[nodiscard]] bool may_hold_again(const Waiter& waiter) const;

  // turns.cc
  void move_clock(Time to);
  void forget_small_shares();
  [[nodiscard]] double turn_of_arrival(const Waiter& arrival) const;
  void note_admission(Place granted, const Shown& shown, bool is_new);
  void count_overtakes(Place granted, GpuSet gpus);
  [[nodiscard]] bool holds(const Waiter& waiter) const;
  [[nodiscard]] std::vector<Id> passers_of(const Waiter& waiter) const;

  // judgement.cc
  [[nodiscard]] std::pair<GpuSet, std::optional<Reason>> with_slots(const Ask& ask,
                                                                    Bytes bytes) const;
  [[nodiscard]] bool may_pass(const Waiter& waiter, const Addition& passer,
                              const std::vector<Addition>& planned = {}) const;
  [[nodiscard]] bool follows_plan(Place place, const Addition& addition) const;
  [[nodiscard]] bool may_pass_all(Place place, const Addition& passer,
                                  bool as_planned = false) const;
  [[nodiscard]] bool must_be_granted(Place place, Bytes bytes, bool after_sample) const;
  [[nodiscard]] std::optional<Reason> obstacle(Place place, bool after_sample) const;
  void judge_refused_growth(Place place, const Call& call, Reason reason) const;
  void judge_grant(Place place, const Shown& shown) const;
  void judge_placement(Place place, const Shown& shown) const;
  void judge_refusal(Place place, const Call& call, Reason reason, bool waiting_can_help) const;

  // recalls.cc
  [[nodiscard]] Place place_of(Id waiter) const;
  [[nodiscard]] const Plan* plan_of(Id waiter) const;
  [[nodiscard]] Addition addition_of(const Plan& plan) const;
  // Whether another waiter has a plan that this one may not undo.
  [[nodiscard]] bool is_behind_a_plan(Place place) const;
  [[nodiscard]] static bool offers(const Grant& grant, Bytes keep, const Ask& to);
  [[nodiscard]] Future future_before(Place place, bool is_its_plan) const;
  [[nodiscard]] GpuSet serving(Place place, Future future, const Yields& yields,
                               GpuSet among) const;
  [[nodiscard]] Yields all_offers(Place place, const Future& future,
                                  const std::function<bool(const Grant&, Bytes)>& test) const;
  [[nodiscard]] GpuSet open_to(Place place) const;
  void judge_what_is_kept(Place place, const Addition& addition) const;
  void judge_plan(const Plan& plan, bool is_new) const;
  void judge_preference(const Plan& plan) const;
  void judge_lack_of_plan(Place place) const;

  std::vector<Book> books_;
  Bounds bounds_;
  Time now_ = 0;
  Time rejoin_deadline_ = 0;
  bool fair_share_ = false;
  std::map<std::uint32_t, Share> shares_;  // by user
  std::list<Waiter> queue_;  // in the order of service, with the request being decided
  std::map<Id, Grant> grants_;
  std::map<Id, Id> grant_of_request_;
  std::vector<Plan> plans_;
  std::vector<Plan> judged_plans_;
  std::vector<Freeing> freeing_;
  bool had_recalls_ = false;          // at the last check
  bool recalled_a_lingerer_ = false;  // which ends it, so that its plan cannot be judged as new
  bool was_reordered_ = false;  // since the last check, so a new plan may be of the order before
  Id taken_over_ = 0;  // the lingering grant that has ended for the one about to be answered
  Id last_grant_ = 0;
  // What the ledger must say before the present event is over.
  std::map<Id, Id> owed_grants_;
  std::map<Id, Reason> owed_refusals_;
  std::map<Id, End> owed_ends_;
};

}  // namespace audit
