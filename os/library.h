// A shared library opened at run time, any of whose symbols may be missing.
#pragma once

#include <dlfcn.h>

#include <string>

#include "core/base/check.h"

// Calls `function`, with the type that the vendor's header declares for it, or gives `missing`.
// The name is expanded first, so a header's own macro picks the version that fits its types.
// Each place looks its function up once, so it must always be given the same library.
#define GPUADMIT_CALL(library, missing, function, ...)                          \
  ::gpuadmit::os::call_or<decltype(function)>(                                  \
      [&] {                                                                     \
        static void* const symbol = (library).find(GPUADMIT_NAME_OF(function)); \
        return symbol;                                                          \
      }(),                                                                      \
      missing __VA_OPT__(, ) __VA_ARGS__)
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

  // Null where it is missing.
  [[nodiscard]] void* find(const char* name) const { return dlsym(handle_, name); }

 private:
  explicit Library(void* handle) : handle_(handle) {}
  void* handle_;
};

template <class Function, class Code, class... Arguments>
Code call_or(void* symbol, Code missing, Arguments... arguments) {
  return symbol == nullptr ? missing : reinterpret_cast<Function*>(symbol)(arguments...);
}

}  // namespace gpuadmit::os
