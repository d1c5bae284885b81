// The bytes of one device: whose each GPU process is, and what the two rules leave for a claim.
#pragma once

#include <array>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "core/device/device_status.h"
#include "core/device/sample.h"
#include "core/grants/grant.h"

namespace gpuadmit::core {

// A process with its descendants. A grant that has only a lease is a holder by itself. With both
// members set it is what a process's ended grants left behind, once it has a grant again.
struct HolderId {
  ProcessId process;
  GrantId lease{};
  friend auto operator<=>(const HolderId&, const HolderId&) = default;
};

HolderId holder_of(const Request& request, GrantId id);

// Who asks for more bytes, and the contexts that come with them.
struct Claim {
  HolderId holder;
  std::uint32_t processes = 0;
  bool adopt = false;
};

// A claim with its size, not yet granted.
struct Prospect {
  Claim claim;
  Bytes bytes = 0;
};

struct Share {
  HolderId holder;
  Bytes bytes = 0;
  std::uint32_t processes = 0;
};

inline Share share_of(const Grant& grant) {
  return {holder_of(grant.request, grant.id), grant.bytes, grant.request.processes};
}

// kNow charges the bytes of ended and shrunk grants. kSettled is the best that the next sample
// can show: those bytes gone.
enum class View : std::size_t { kNow, kSettled };

// What a restart must remember of a GPU process, because ancestry no longer tells it.
struct Attribution {
  ProcessId process;
  std::optional<ProcessId> holder;
  bool orphan = false;
  friend bool operator==(const Attribution&, const Attribution&) = default;
};

class Account {
 public:
  void set_record(std::shared_ptr<const Record> record);

  // The most, up to `cap`, that both rules allow the claim to add. 0 if nothing.
  [[nodiscard]] Bytes most(const Claim& claim, Bytes cap, View view) const;
  // Whether `waiter` would fit once every grant but `staying` and `passer`, if any, had ended.
  [[nodiscard]] bool fits_beside(std::vector<Share> staying, const Prospect* passer,
                                 const Prospect& waiter) const;
  // Fills in the byte figures as this claim sees them, and the strangers among `uses`.
  void explain(const Claim& claim, DeviceStatus& status) const;

  // `grants` is 1 where a grant begins or ends, and 0 where it is resized.
  void add(const Claim& claim, Bytes bytes, std::uint32_t grants);
  void hold_back(const Share& share, std::uint32_t grants);

  std::uint64_t begin_sample() { return ++begun_; }
  // Returns the strangers that came, went or changed much. One that went has 0 bytes. A sample
  // that a later one has overtaken is ignored.
  std::vector<Use> apply(Sample sample);

  [[nodiscard]] bool holds_back() const { return !held_back_.empty(); }
  // Whether bytes are held back that no sample under way will settle.
  [[nodiscard]] bool needs_new_sample() const {
    return holds_back() && held_back_.back().begun == begun_;
  }
  // Whether held-back bytes take more than half of what the next sample could make available.
  [[nodiscard]] bool mostly_held_back() const;
  [[nodiscard]] Bytes measured(const HolderId& holder) const;
  [[nodiscard]] Bytes overrun(const HolderId& holder) const;

  [[nodiscard]] std::vector<Attribution> attributions() const;
  // Goes up whenever attributions() may have changed.
  [[nodiscard]] std::uint64_t revision() const { return revision_; }
  // After the grants, and before the first sample.
  void restore(const std::vector<Attribution>& attributions);

 private:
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
  struct Tracked {
    GpuProcess process;
    std::optional<HolderId> holder;
    // With a holder, it becomes an orphan at the first sample later than `left_at`.
    bool orphan = false;
    std::uint64_t left_at = 0;
    Bytes reported = 0;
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
  };
  struct HolderHash {
    std::size_t operator()(const HolderId& id) const {
      return id.process.pid ^ static_cast<std::size_t>(id.lease);
    }
  };

  [[nodiscard]] Bytes context_bytes(std::uint64_t contexts) const;
  [[nodiscard]] Bytes need(Bytes granted, std::uint64_t processes) const;
  [[nodiscard]] Bytes kept_free() const;
  [[nodiscard]] Sums charge(const Holding& holding, View view) const;
  [[nodiscard]] Outlook outlook(const Claim& claim, View view) const;
  [[nodiscard]] Bytes ledger_charge(const Sums& sums, const Outlook& outlook) const;
  [[nodiscard]] std::vector<const Tracked*> claimed(const Claim& claim) const;
  [[nodiscard]] std::map<const Tracked*, HolderId> claimed_in_turn(const Prospect* first,
                                                                   const Prospect& second) const;
  [[nodiscard]] Tracked attribute(GpuProcess process) const;
  static Use use_of(const Tracked& tracked);
  [[nodiscard]] bool begins_anew(const HolderId& holder,
                                 const std::vector<const Tracked*>& taken) const;
  void set_past_aside(const HolderId& holder);
  void leave_behind(const HolderId& holder);
  template <class Change>
  void edit(const HolderId& holder, Change change);
  void settle(std::uint64_t serial);
  void recount();

  std::shared_ptr<const Record> record_;
  std::unordered_map<HolderId, Holding, HolderHash> holdings_;
  std::map<std::uint32_t, Tracked> processes_;  // by pid
  std::deque<HeldBack> held_back_;
  std::array<Sums, 2> sums_;  // by View; kept current so that a decision never walks the holders
  Bytes orphans_ = 0;
  Bytes foreign_ = 0;
  Bytes free_ = 0;
  std::uint64_t begun_ = 0;
  std::uint64_t applied_ = 0;
  std::uint64_t pasts_ = 0;
  std::uint64_t revision_ = 0;
};

}  // namespace gpuadmit::core
