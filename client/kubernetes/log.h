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

// Of work that is repeated: each failure is said once, and so is its end.
class Trouble {
 public:
  explicit Trouble(std::string work) : work_(std::move(work)) {}

  // Returns whether it worked.
  template <class T>
  bool note(const Result<T>& outcome) {
    const std::string now = outcome ? "" : outcome.error().message;
    if (now != last_) {
      outcome ? say(work_, " works again") : say("error: ", work_, ": ", now);
      last_ = now;
    }
    return outcome.ok();
  }

 private:
  std::string work_;
  std::string last_;
};

}  // namespace gpuadmit::kubernetes
