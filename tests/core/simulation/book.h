// The auditor's account of one GPU: the two rules as plain sums, worked out afresh each time.
// Nothing in namespace audit includes or calls core/.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <stdexcept>
#include <vector>

namespace audit {

using Bytes = std::uint64_t;
using Id = std::uint64_t;           // of a process, holder, grant or call; 0 is none
using Lineage = std::array<Id, 4>;  // ancestors, parent first, and then zeros

inline void require(bool holds, const char* what) {
  if (!holds) {
    throw std::runtime_error(what);
  }
}

struct Gpu {
  Bytes grantable = 0;
  Bytes fixed = 0;
  Bytes per_mille = 0;
  Bytes kept_free = 0;
  bool partitioned = false;
  std::uint32_t attempts = 0;
  std::uint32_t streams = 0;
  std::uint32_t capability = 0;
};

struct Listed {
  Id process = 0;
  Lineage ancestors{};
  Bytes bytes = 0;
};

// A grant's part of this GPU, or bytes that are held back.
struct Charge {
  Id grant = 0;  // 0 where held back
  Id holder = 0;
  Bytes bytes = 0;
  std::uint32_t processes = 0;
  std::uint32_t streams = 0;
  std::uint32_t lane = 0;
  std::uint64_t samples_begun = 0;  // when it was held back
};

struct Totals {
  Bytes granted = 0;
  Bytes held_back = 0;
  Bytes context_bytes = 0;
  Bytes overrun = 0;
  Bytes orphans = 0;
  Bytes foreign = 0;
  Bytes unallocated = 0;
  friend bool operator==(const Totals&, const Totals&) = default;
};

class Book {
 public:
  explicit Book(const Gpu& facts) : gpu(facts) {}

  // A charge for a grant that is here already makes it grow.
  void admit(const Charge& charge, bool adopt);
  // Where the holder has no grant, what its ended ones left becomes a holder of its own.
  void set_past_aside(Id holder);
  void shrink(Id grant, Bytes less);
  void end(Id grant);
  // The grant's holder goes, and the grant becomes a holder by itself.
  void linger(Id grant);
  // As if the grant had never been.
  void drop(Id grant);
  // As if the process had freed what no grant covers, but for that much of its holder's overrun.
  void expect_freed(Id process, Bytes overrun_that_stays);
  void begin_sample() { ++samples_begun_; }
  void sample(Bytes free, const std::vector<Listed>& listed);
  void restart();
  // As a sample would have it in which whatever the ended grants left behind has exited.
  void clear_held_back();

  [[nodiscard]] const std::vector<Charge>& charges() const { return charges_; }
  // What the processes use that an adoption would bring, or nothing if there are none.
  [[nodiscard]] std::optional<Bytes> adoptable(Id holder) const;
  [[nodiscard]] std::vector<Id> processes_of(Id holder) const;
  [[nodiscard]] Bytes overrun(Id holder) const;
  [[nodiscard]] Totals totals() const;
  [[nodiscard]] bool rules_hold() const;
  // Whether the rules, the attempts and the streams would hold once only these grants were left.
  [[nodiscard]] bool holds_with_only(const std::vector<Id>& grants) const;
  [[nodiscard]] bool holds_back() const;
  [[nodiscard]] std::uint32_t attempts() const;
  [[nodiscard]] std::uint32_t streams() const;
  [[nodiscard]] std::uint32_t lowest_free_lane() const;
  // The holder of live grants for which this process counts, or 0.
  [[nodiscard]] Id holder_of(const Listed& process) const;
  // What the holder's live grants let it use, or 0 without any.
  [[nodiscard]] Bytes allowance(Id holder) const;

  Gpu gpu;
  bool healthy = false;

 private:
  struct Seen {
    Listed listed;
    Id holder = 0;
    bool left_behind = false;
    std::uint64_t samples_begun = 0;  // when it was left behind
  };
  struct Sum {
    Bytes bytes = 0;
    std::uint64_t processes = 0;
    bool any = false;
  };

  template <class Counts>
  [[nodiscard]] Sum sum(Id holder, Counts counts) const;
  [[nodiscard]] std::vector<Id> holders() const;
  [[nodiscard]] Bytes need(const Sum& sum) const;
  [[nodiscard]] Bytes measured(Id holder) const;
  [[nodiscard]] Seen attribute(const Listed& process) const;
  static bool moves(const Seen& one, Id holder, bool adopt);
  void settle(std::uint64_t sample);

  std::vector<Charge> charges_;
  std::vector<Seen> seen_;
  std::map<Id, Bytes> to_be_freed_;  // of each holder's overrun
  Bytes free_ = 0;
  Id last_past_ = Id{1} << 62U;  // above every other id
  std::uint64_t samples_begun_ = 0;
};

}  // namespace audit
