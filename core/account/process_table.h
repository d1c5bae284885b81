// Whose each process on one device is. That is decided when the process is first listed and then
// kept, because ancestry is lost when a parent exits. Only a new grant, or the end of a holder's
// last one, moves it. A process that no process tree has also moves to each cgroup that it joins.
#pragma once

#include <functional>
#include <map>

#include "core/account/holder.h"
#include "core/device/device_status.h"
#include "core/device/sample.h"

namespace gpuadmit::core {

// What a restart must remember of a GPU process, because ancestry no longer tells it.
struct Attribution {
  ProcessId process;
  std::optional<ProcessId> holder;
  bool orphan = false;
  friend bool operator==(const Attribution&, const Attribution&) = default;
};

// The holder for which each cgroup counts, by its name. A grant for several pods has several.
using CgroupHolders = std::map<std::string, Holder>;

class ProcessTable {
 public:
  struct Entry {
    GpuProcess process;
    std::optional<Holder> holder;
    // With a holder, it loses that at the first sample later than `left_at`.
    bool orphan = false;
    std::uint64_t left_at = 0;
    Bytes reported = 0;

    [[nodiscard]] Use use() const;
    [[nodiscard]] std::uint64_t contexts() const { return process.graphics_only ? 0 : 1; }
    friend bool operator==(const Entry&, const Entry&) = default;
  };
  // Makes the entry that holder's and returns true, if the account knows such a holder.
  using Assign = std::function<bool(Entry&, const Holder&)>;

  [[nodiscard]] const std::map<std::uint32_t, Entry>& by_pid() const { return entries_; }
  // The processes that a grant would move to the claimant: itself, and if it adopts, each
  // descendant, or process of its cgroup, that no nearer holder has.
  [[nodiscard]] std::vector<const Entry*> claimed(const Claim& claim) const;
  // What those use together.
  [[nodiscard]] Bytes claimed_bytes(const Claim& claim) const;
  // Whether one of those processes would go to the claimant even if `holder` had it by then.
  [[nodiscard]] static bool would_leave(const Entry& entry, const Holder& holder,
                                        const Claim& claim);

  void move(const std::vector<const Entry*>& processes, const Holder& to);
  void rename(const Holder& from, const Holder& to);
  void leave_behind(const Holder& holder, std::uint64_t last_sample_begun);
  // Takes a sample's list, and returns whether anything changed. Adds to `news` the strangers that
  // came, went or changed much. One that went has 0 bytes.
  bool update(const Sample& sample, const Assign& assign, const CgroupHolders& cgroups,
              std::vector<Use>& news);

  [[nodiscard]] std::vector<Attribution> attributions() const;
  // Goes up whenever attributions() may have changed.
  [[nodiscard]] std::uint64_t revision() const { return revision_; }
  void restore(const std::vector<Attribution>& attributions, const Assign& assign);

 private:
  [[nodiscard]] Entry attribute(GpuProcess process, const Assign& assign) const;

  std::map<std::uint32_t, Entry> entries_;
  std::uint64_t revision_ = 0;
};

}  // namespace gpuadmit::core
