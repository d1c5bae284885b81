// What `gpuadmit run` tells its user of a refusal, and of the command's use of its grant.
#pragma once

#include "client/cli/console.h"

namespace gpuadmit::cli {

void tell_of_refusal(const Console& console, const v1::AcquireResponse& response);

class Notices {
 public:
  // Says each thing once, and of an overrun once for each size of the grant.
  void update(const v1::Grant& grant, bool has_limit, bool limit_is_attached);

 private:
  Bytes overran_ = 0;  // the size of the grant at the last notice of an overrun
  bool escaped_ = false;
};

}  // namespace gpuadmit::cli
