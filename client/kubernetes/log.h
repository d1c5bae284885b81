// The plugin's log, on stderr, to which the container's runtime adds the time.
#pragma once

#include <cstdio>

#include "core/base/result.h"
#include "core/base/text.h"

namespace gpuadmit::kubernetes {

template <class... Parts>
void say(const Parts&... parts) {
  std::fputs(cat(printable(cat(parts...)), "\n").c_str(), stderr);
}

// For work that is repeated: each failure is logged once, and so is its end.
class FailureLog {
 public:
  explicit FailureLog(std::string work) : work_(std::move(work)) {}

  // Returns whether it worked.
  template <class T>
  bool note(const Result<T>& outcome) {
    const std::string now = outcome ? "" : outcome.error().message;
    if (now != last_) {
      say(outcome ? cat(work_, " works again") : cat("error: ", work_, ": ", now));
      last_ = now;
    }
    return outcome.ok();
  }

 private:
  std::string work_;
  std::string last_;
};

}  // namespace gpuadmit::kubernetes
