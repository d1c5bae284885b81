// The two rules on one device, as they will stand after some changes to its grants. It keeps only
// the changes, so a copy is cheap and a question costs the same however many holders there are.
#pragma once

#include "core/account/projection.h"

namespace gpuadmit::core {

class AccountForecast {
 public:
  // With every live grant. Bytes that are held back count as gone.
  explicit AccountForecast(const Account& account);

  // Assumes that the process will free what it uses beyond its grants, except for `overrun`.
  void expect_freed(ProcessId process, Bytes overrun);
  // A holder frees what it gives up, and its overrun stays for as long as it does.
  void remove(const Share& share);
  void put_back(const Share& share);
  void add(const Prospect& prospect);
  // Nothing if the prospect would not fit. Otherwise the most that yet another holder could have.
  [[nodiscard]] std::optional<Bytes> room_after(const Prospect& prospect) const;
  // Whether it would fit even if its own holder freed nothing. Otherwise one that yields only on
  // paper could have its memory back, and be recalled again and again.
  [[nodiscard]] bool fits_unfreed(const Prospect& prospect) const;

 private:
  [[nodiscard]] Standing standing_of(const Holder& holder) const;
  [[nodiscard]] bool is_newcomer(const Claim& claim) const;
  void swap_in(const Standing& before, const Standing& after, Load& load) const;
  void set(const Standing& before, const Standing& after);
  [[nodiscard]] std::vector<const ProcessTable::Entry*> claimed(const Claim& claim) const;
  // Adds the prospect to `load`, and returns the standings that it changes.
  std::vector<Standing> admit(const Prospect& prospect, Load& load) const;

  const Account* account_;
  Load load_;
  std::unordered_map<Holder, Standing, HolderHash> changed_;
  // The processes that are not where the account has them. Nothing: it has freed its memory.
  std::map<const ProcessTable::Entry*, std::optional<Holder>> moved_;
};

}  // namespace gpuadmit::core
