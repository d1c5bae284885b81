// Passing errors up, and invariants that stay on in release builds.
#pragma once

#include <stdexcept>
#include <string>

#include "core/base/result.h"
#include "core/base/text.h"

// Returns the error of a failed Result from the enclosing function.
#define GPUADMIT_TRY(...)                                              \
  do {                                                                 \
    if (const auto& gpuadmit_tried = (__VA_ARGS__); !gpuadmit_tried) { \
      return gpuadmit_tried.error();                                   \
    }                                                                  \
  } while (false)

// As GPUADMIT_TRY, and otherwise moves the value into `target`, which may be a declaration.
#define GPUADMIT_ASSIGN(target, ...) GPUADMIT_ASSIGN_AT(__LINE__, target, __VA_ARGS__)
#define GPUADMIT_ASSIGN_AT(line, ...) GPUADMIT_ASSIGN_NAMED(line, __VA_ARGS__)
// NOLINTBEGIN(bugprone-macro-parentheses): a declaration cannot stand in parentheses
#define GPUADMIT_ASSIGN_NAMED(line, target, ...) \
  auto gpuadmit_result_##line = (__VA_ARGS__);   \
  if (!gpuadmit_result_##line) {                 \
    return gpuadmit_result_##line.error();       \
  }                                              \
  target = *std::move(gpuadmit_result_##line)
// NOLINTEND(bugprone-macro-parentheses)

namespace gpuadmit {

template <class... Parts>
Error failure(ErrorCode code, const Parts&... parts) {
  return {code, cat(parts...)};
}

template <class... Parts>
Error invalid(const Parts&... parts) {
  return failure(ErrorCode::kInvalidArgument, parts...);
}

inline Error prefixed(std::string_view context, const Error& error) {
  return failure(error.code, context, ": ", error.message);
}

// Nothing catches this: a ledger that contradicts itself must stop and recover from its store.
inline void invariant(bool holds, const char* what) {
  if (!holds) {
    throw std::logic_error(cat("invariant broken: ", what));
  }
}

}  // namespace gpuadmit
