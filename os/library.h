// A shared library opened at run time, any of whose symbols may be missing.
#pragma once

#include <dlfcn.h>

#include <string>

#include "core/base/check.h"

// Calls `function`, with the type that the vendor's header declares for it, or gives `missing`.
// The name is expanded first, so a header's own macro picks the version that fits its types.
#define GPUADMIT_CALL(library, missing, function, ...) \
  (library).call<decltype(function)>(GPUADMIT_NAME_OF(function), missing __VA_OPT__(, ) __VA_ARGS__)
#define GPUADMIT_NAME_OF(function) #function

namespace gpuadmit::os {

// It is never closed: driver libraries leave threads behind.
class Library {
 public:
  static Result<Library> open(const char* name) {
    void* handle = dlopen(name, RTLD_NOW | RTLD_LOCAL);
    if (handle == nullptr) {
      return failure(ErrorCode::kNotFound, printable(dlerror()));
    }
    return Library(handle);
  }

  template <class Function, class Code, class... Arguments>
  Code call(const char* name, Code missing, Arguments... arguments) const {
    auto* function = reinterpret_cast<Function*>(dlsym(handle_, name));
    return function == nullptr ? missing : function(arguments...);
  }

 private:
  explicit Library(void* handle) : handle_(handle) {}
  void* handle_;
};

}  // namespace gpuadmit::os
