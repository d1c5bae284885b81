// A holder's use of a device is measured as a whole, so only its oldest grant there shows it.
#pragma once

#include "core/ledger.h"

namespace gpuadmit::usage {

// The holder's other grant that shows its use and peak on this device, or null if this one does.
inline const core::Grant* use_shown_in(const core::Ledger& ledger, const core::Grant& grant,
                                       const core::GrantDevice& part) {
  const core::Grant* first = ledger.device(part.device)->first_grant_of(grant.holder());
  return first != nullptr && first->id != grant.id ? first : nullptr;
}

}  // namespace gpuadmit::usage
