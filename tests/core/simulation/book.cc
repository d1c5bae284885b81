#include "tests/core/simulation/book.h"

#include <algorithm>
#include <utility>

namespace audit {
namespace {

Bytes excess(Bytes bytes, Bytes over) { return bytes > over ? bytes - over : 0; }

bool any_charge(const Charge& /*charge*/) { return true; }
bool is_live(const Charge& charge) { return charge.grant != 0; }

}  // namespace

template <class Counts>
Book::Sum Book::sum(Id holder, Counts counts) const {
  Sum sum;
  for (const Charge& charge : charges_) {
    if (charge.holder == holder && counts(charge)) {
      sum = {sum.bytes + charge.bytes, sum.processes + charge.processes, true};
    }
  }
  return sum;
}

std::vector<Id> Book::holders() const {
  std::vector<Id> all;
  all.reserve(charges_.size());
  for (const Charge& charge : charges_) {
    if (std::ranges::count(all, charge.holder) == 0) {
      all.push_back(charge.holder);
    }
  }
  return all;
}

Bytes Book::need(const Sum& sum) const {
  return sum.bytes + sum.bytes / 1000 * gpu.per_mille +
         std::max<Bytes>(1, sum.processes) * gpu.fixed;
}

Bytes Book::measured(Id holder) const {
  Bytes bytes = 0;
  for (const Seen& one : seen_) {
    bytes += one.holder == holder ? one.listed.bytes : 0;
  }
  return bytes;
}

Totals Book::totals() const {
  Totals totals;
  Bytes contexts = 0;
  for (const Charge& charge : charges_) {
    (is_live(charge) ? totals.granted : totals.held_back) += charge.bytes;
  }
  for (const Id holder : holders()) {
    const Sum all = sum(holder, any_charge);
    contexts += std::max<Bytes>(1, all.processes);
    totals.overrun += excess(measured(holder), need(all));
    totals.unallocated += excess(need(all), measured(holder));
  }
  totals.context_bytes = excess(contexts, 1) * gpu.fixed;
  for (const Seen& one : seen_) {
    if (one.holder == 0 && (one.left_behind || !gpu.partitioned)) {
      (one.left_behind ? totals.orphans : totals.foreign) += one.listed.bytes;
    }
  }
  return totals;
}

bool Book::rules_hold() const {
  const Totals t = totals();
  return t.granted + t.held_back + t.context_bytes + t.overrun + t.orphans + t.foreign <=
             gpu.grantable &&
         t.unallocated + gpu.kept_free <= free_;
}

bool Book::holds_with_only(const std::vector<Id>& grants) const {
  const auto stays = [&](const Charge& one) { return std::ranges::count(grants, one.grant) > 0; };
  Book then = *this;
  std::erase_if(then.charges_, [&](const Charge& one) { return !stays(one); });
  std::erase_if(then.seen_, [](const Seen& one) { return one.holder != 0; });
  // A holder that stays uses all that is left to it, and whatever it uses too much today.
  Bytes used = 0;
  for (const Id holder : holders()) {
    then.free_ += measured(holder);
    if (const Sum left = sum(holder, stays); left.any) {
      const Bytes bytes = need(left) + excess(overrun(holder), then.to_be_freed_[holder]);
      then.seen_.push_back({{.bytes = bytes}, holder});
      used += bytes;
    }
  }
  if (used > then.free_) {
    return false;
  }
  then.free_ -= used;
  return then.rules_hold() && then.attempts() <= gpu.attempts && then.streams() <= gpu.streams;
}

bool Book::moves(const Seen& one, Id holder, bool adopt) {
  if (const Lineage& up = one.listed.ancestors; adopt && std::ranges::count(up, holder) > 0) {
    const auto* const present = std::ranges::find(up, one.holder);
    return one.holder == 0 || one.left_behind ||
           (present != up.end() && present > std::ranges::find(up, holder));
  }
  return one.listed.process == holder && (one.holder != holder || one.left_behind);
}

std::optional<Bytes> Book::adoptable(Id holder) const {
  std::optional<Bytes> bytes;
  for (const Seen& one : seen_) {
    bytes = moves(one, holder, true) ? bytes.value_or(0) + one.listed.bytes : bytes;
  }
  return bytes;
}

void Book::admit(const Charge& charge, bool adopt) {
  const Id holder = charge.holder;
  for (Seen& one : seen_) {
    if (moves(one, holder, adopt)) {
      one = {one.listed, holder};
    }
  }
  if (std::ranges::any_of(
          seen_, [&](const Seen& one) { return one.holder == holder && one.left_behind; })) {
    set_past_aside(holder);
  }
  if (const auto own = std::ranges::find(charges_, charge.grant, &Charge::grant);
      own != charges_.end()) {
    own->bytes += charge.bytes;
  } else {
    charges_.push_back(charge);
  }
}

void Book::set_past_aside(Id holder) {
  if (holder == 0 || allowance(holder) > 0) {
    return;
  }
  ++last_past_;
  for (Charge& charge : charges_) {
    charge.holder = charge.holder == holder ? last_past_ : charge.holder;
  }
  for (Seen& one : seen_) {
    one.holder = one.holder == holder && one.left_behind ? last_past_ : one.holder;
  }
}

void Book::shrink(Id grant, Bytes less) {
  Charge& own = *std::ranges::find(charges_, grant, &Charge::grant);
  own.bytes -= less;
  charges_.push_back({.holder = own.holder, .bytes = less, .samples_begun = samples_begun_});
}

void Book::end(Id grant) {
  Charge& own = *std::ranges::find(charges_, grant, &Charge::grant);
  own = {.holder = own.holder,
         .bytes = own.bytes,
         .processes = own.processes,
         .samples_begun = samples_begun_};
  for (Seen& one : seen_) {
    if (one.holder == own.holder && !one.left_behind && allowance(own.holder) == 0) {
      one = {one.listed, one.holder, true, samples_begun_};
    }
  }
}

void Book::linger(Id grant) {
  Charge kept = *std::ranges::find(charges_, grant, &Charge::grant);
  end(grant);
  kept.holder = grant;
  charges_.push_back(kept);
}

void Book::drop(Id grant) {
  std::erase_if(charges_, [&](const Charge& one) { return one.holder == grant; });
}

std::vector<Id> Book::processes_of(Id holder) const {
  std::vector<Id> found;
  for (const Seen& one : seen_) {
    if (one.holder == holder) {
      found.push_back(one.listed.process);
    }
  }
  return found;
}

Bytes Book::overrun(Id holder) const {
  return excess(measured(holder), need(sum(holder, any_charge)));
}

void Book::expect_freed(Id process, Bytes overrun_that_stays) {
  const auto own =
      std::ranges::find(seen_, process, [](const Seen& one) { return one.listed.process; });
  if (own == seen_.end()) {
    return;
  }
  if (own->left_behind || own->holder == 0) {
    free_ += std::exchange(own->listed.bytes, 0);
  } else {
    Bytes& to_be_freed = to_be_freed_[own->holder];
    to_be_freed = std::max(to_be_freed, excess(overrun(own->holder), overrun_that_stays));
  }
}

Book::Seen Book::attribute(const Listed& process) const {
  const auto known = [&](Id id) {
    return std::ranges::find_if(seen_, [&](const Seen& one) { return one.listed.process == id; });
  };
  if (const auto before = known(process.process); before != seen_.end()) {
    return {process, before->holder, before->left_behind, before->samples_begun};
  }
  const Lineage& up = process.ancestors;
  for (const Id id : {process.process, up[0], up[1], up[2], up[3]}) {
    if (sum(id, any_charge).any) {
      Seen seen{process, id, allowance(id) == 0};
      for (const Charge& charge : charges_) {
        seen.samples_begun =
            std::max(seen.samples_begun, charge.holder == id ? charge.samples_begun : 0);
      }
      return seen;
    }
    if (const auto ancestor = known(id); ancestor != seen_.end() && ancestor->left_behind) {
      return {process, 0, true};
    }
  }
  return {process};
}

void Book::settle(std::uint64_t sample) {
  std::erase_if(charges_,
                [&](const Charge& one) { return !is_live(one) && one.samples_begun < sample; });
  for (Seen& one : seen_) {
    one.holder = one.left_behind && one.samples_begun < sample ? 0 : one.holder;
  }
}

void Book::sample(Bytes free, const std::vector<Listed>& listed) {
  std::vector<Seen> now;
  now.reserve(listed.size());
  for (const Listed& process : listed) {
    now.push_back(attribute(process));
  }
  seen_ = std::move(now);
  free_ = free;
  settle(samples_begun_);
}

void Book::restart() {
  settle(++samples_begun_);
  healthy = false;
  for (Seen& one : seen_) {
    one.listed = {one.listed.process};
  }
}

void Book::clear_held_back() {
  std::erase_if(seen_, [&](const Seen& one) {
    const bool exits = one.holder != 0 && one.left_behind;
    free_ += exits ? one.listed.bytes : 0;
    return exits;
  });
  settle(samples_begun_ + 1);
}

bool Book::holds_back() const { return !std::ranges::all_of(charges_, is_live); }

std::uint32_t Book::attempts() const {
  return static_cast<std::uint32_t>(std::ranges::count_if(charges_, is_live));
}

std::uint32_t Book::streams() const {
  std::uint32_t streams = 0;
  for (const Charge& charge : charges_) {
    streams += charge.streams;
  }
  return streams;
}

std::uint32_t Book::lowest_free_lane() const {
  std::uint32_t lane = 0;
  while (std::ranges::any_of(charges_,
                             [&](const Charge& one) { return is_live(one) && one.lane == lane; })) {
    ++lane;
  }
  return lane;
}

Id Book::holder_of(const Listed& process) const {
  const Seen seen = attribute(process);
  return seen.left_behind ? 0 : seen.holder;
}

Bytes Book::allowance(Id holder) const {
  const Sum live = sum(holder, is_live);
  return live.any ? need(live) : 0;
}

}  // namespace audit
