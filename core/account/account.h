// The bytes of one device, and what the two rules leave for a claim.
#pragma once

#include <array>
#include <deque>
#include <memory>
#include <unordered_map>

#include "core/account/free_memory.h"
#include "core/account/process_table.h"
#include "core/device/record.h"

namespace gpuadmit::core {

// kNow charges the bytes of ended and shrunk grants. kAfterSample is the best that the next sample
// can show: those bytes gone.
enum class View : std::size_t { kNow, kAfterSample };
inline constexpr std::array<View, 2> kViews = {View::kNow, View::kAfterSample};

// One holder's figures on a device.
struct Standing {
  Share granted;
  Share charged;  // with what is held back, so this is what its measured use is set against
  Bytes measured = 0;

  [[nodiscard]] Bytes overrun(const Record& record) const {
    return saturating_sub(measured, record.need(charged.bytes, charged.processes));
  }
};

class Account {
 public:
  void set_record(std::shared_ptr<const Record> record);

  // The most, up to `cap`, that both rules allow the claim to add. 0 if nothing.
  [[nodiscard]] Bytes most(const Claim& claim, Bytes cap, View view) const;
  // Whether nothing here is its holder's, or would become so. Nearly every waiter is such a claim,
  // and a grant to one only adds its bytes and its contexts.
  [[nodiscard]] bool is_newcomer(const Claim& claim) const;
  // Whether the device allows only one CUDA context, as things stand.
  [[nodiscard]] bool is_exclusive() const {
    return record_->facts.compute_mode == ComputeMode::kExclusiveProcess && !mps_serves_;
  }
  // An MPS server that has been seen may come back with its next client.
  [[nodiscard]] bool is_always_exclusive() const { return is_exclusive() && !mps_has_served_; }
  // Whether the compute mode leaves room for the contexts that the claim adds.
  [[nodiscard]] bool has_context_for(const Claim& claim, View view) const;
  // Fills in the byte figures as this claim sees them, and the strangers among `uses`.
  void explain(const Claim& claim, DeviceStatus& status) const;

  // `grants` is 1 where a grant begins or ends, and 0 where it is resized.
  void add(const Claim& claim, Bytes bytes, std::uint32_t grants);
  void hold_back(const Share& share, std::uint32_t grants);

  std::uint64_t begin_sample() { return ++begun_; }
  [[nodiscard]] std::uint64_t samples_begun() const { return begun_; }
  [[nodiscard]] std::uint64_t last_sample() const { return applied_; }
  // Returns whether anything changed, and gives `news` as ProcessTable::update does. A sample that
  // a later one has overtaken is ignored.
  bool apply(const Sample& sample, std::vector<Use>& news, const CgroupHolders& cgroups = {});
  // After the grants, and before the first sample.
  void restore(const std::vector<Attribution>& attributions, Bytes use_without_holders);

  [[nodiscard]] bool holds_back() const { return !held_back_.empty(); }
  // Whether bytes are held back that no sample under way will let go.
  [[nodiscard]] bool needs_new_sample() const {
    return holds_back() && held_back_.back().begun == begun_;
  }
  // Whether held-back bytes take more than half of what the next sample could make available.
  [[nodiscard]] bool mostly_held_back() const;

  // These four are 0 for a holder without a live grant.
  [[nodiscard]] Standing standing_of(const Holder& holder) const;
  [[nodiscard]] Bytes measured(const Holder& holder) const;
  [[nodiscard]] Bytes overrun(const Holder& holder) const;
  [[nodiscard]] std::size_t listed(const Holder& holder) const {
    return live_holding(holder).listed;
  }

  // The sums over the live grants, without what is held back.
  struct Totals {
    Bytes charged = 0;  // their bytes and overruns
    Bytes needed = 0;   // those, with the driver's share
    std::uint64_t contexts = 0;
  };
  [[nodiscard]] Totals live_totals() const;

  [[nodiscard]] const Record& record() const { return *record_; }
  [[nodiscard]] const ProcessTable& processes() const { return processes_; }
  [[nodiscard]] Bytes orphan_bytes() const { return orphans_; }
  [[nodiscard]] Bytes foreign_bytes() const { return foreign_; }
  [[nodiscard]] std::uint64_t stranger_contexts() const { return stranger_contexts_; }
  [[nodiscard]] const FreeMemory& free() const { return free_; }
  // What would be free if no holder used anything.
  [[nodiscard]] Bytes free_without_holders() const {
    return free_.bytes() + sums_[index(View::kNow)].measured;
  }

 private:
  using Entries = std::vector<const ProcessTable::Entry*>;
  struct Part {
    Bytes bytes = 0;
    std::uint64_t processes = 0;
    std::uint64_t count = 0;
  };
  struct Holding {
    Part live;           // count: grants
    Part held;           // count: entries of held_back_
    Bytes measured = 0;  // without a live grant, of processes that are about to be orphans
    std::size_t listed = 0;
    std::uint64_t changed_at = 0;
  };
  struct Sums {
    Bytes granted = 0;
    std::uint64_t contexts = 0;
    Bytes overrun = 0;
    Bytes unallocated = 0;
    Bytes measured = 0;
    Bytes freed = 0;
    Sums& operator+=(const Sums& other);
    Sums& operator-=(const Sums& other);
  };
  struct HeldBack {
    std::uint64_t begun = 0;
    Share share;
  };
  // The device with the last sample attributed as if the claim had been granted.
  struct Outlook {
    Sums others;
    Holding own;
    Bytes orphans = 0;
    Bytes foreign = 0;
    std::uint64_t stranger_contexts = 0;
  };
  struct NewcomersMost {
    std::uint32_t processes = 0;
    Bytes bytes = 0;
  };

  static constexpr std::size_t index(View view) { return static_cast<std::size_t>(view); }
  [[nodiscard]] const Holding& live_holding(const Holder& holder) const;
  [[nodiscard]] Sums charge(const Holding& holding, View view) const;
  [[nodiscard]] Outlook outlook(const Claim& claim, View view) const;
  [[nodiscard]] Bytes solve_rules(const Claim& claim, Bytes cap, View view) const;
  [[nodiscard]] Bytes ledger_charge(const Sums& sums, const Outlook& outlook) const;
  [[nodiscard]] bool leaves_remains(const Holder& holder, const Entries& taken) const;
  [[nodiscard]] ProcessTable::Assign assign() const;
  void set_remains_apart(const Holder& holder);
  template <class Change>
  void edit(const Holder& holder, Change change);
  void let_go_held_back(std::uint64_t serial);
  void recount();

  std::shared_ptr<const Record> record_;
  std::unordered_map<Holder, Holding, HolderHash> holdings_;
  ProcessTable processes_;
  std::deque<HeldBack> held_back_;
  std::array<Sums, 2> sums_;  // by View; kept current so that a decision never walks the holders
  // By View. A pass over the queue asks this for waiter after waiter. Any change clears it.
  mutable std::array<std::optional<NewcomersMost>, 2> newcomers_most_;
  Bytes orphans_ = 0;
  Bytes foreign_ = 0;
  std::uint64_t stranger_contexts_ = 0;
  FreeMemory free_;
  bool mps_serves_ = false;
  bool mps_has_served_ = false;
  std::uint64_t begun_ = 0;
  std::uint64_t applied_ = 0;
  std::uint64_t last_remains_ = 0;
};

}  // namespace gpuadmit::core
