// The two rules on one device, as they would stand if only some of its grants were left.
#pragma once

#include "core/account/account.h"

namespace gpuadmit::core {

// A claim with its size, not yet granted.
struct Prospect {
  const Claim& claim;
  Bytes bytes = 0;
};

// The two rules' sums, once every holder uses all that it may, and its overrun too.
class Load {
 public:
  // With no holder, and the strangers of the last sample.
  explicit Load(const Account& account);

  void add(const Account::Totals& totals);
  void add(const Share& share, Bytes overrun);
  void add_newcomer(const Prospect& prospect);
  void remove(const Share& share, Bytes overrun);
  void remove_stranger(const ProcessTable::Entry& stranger);
  // Nothing if a rule is broken. Otherwise the most that one more holder could be granted.
  [[nodiscard]] std::optional<Bytes> room() const;

 private:
  const Record* record_;
  Bytes charged_;
  Bytes needed_;
  Bytes free_;
  std::uint64_t contexts_ = 0;
  std::uint64_t stranger_contexts_;
  bool is_exclusive_;
};

// Adds the prospect to its holder's share, or as a new one.
void add_to(std::vector<Share>& shares, const Prospect& prospect);

// Nothing if `asker` would not fit beside `staying`, which has one share for each holder, and
// `passer`, if there is one. Otherwise the most that yet another holder could then be granted.
// Strangers count as staying, and so does the overrun of a holder that stays.
std::optional<Bytes> room_beside(const Account& account, std::vector<Share> staying,
                                 const Prospect* passer, const Prospect& asker);

// At least the size of a new holder's grant that takes as much from that room as this prospect.
Bytes size_as_newcomer(const Account& account, const Prospect& prospect);

}  // namespace gpuadmit::core
