#include "client/limit/environment.h"

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "client/limit/preload_order.h"

namespace gpuadmit::limit {
namespace {

Environment found;
bool is_read = false;
// Copies, because a program may clear its environment or write its title over it.
std::array<char, 4096> entry, fields, library;

void read_variable(const char* value) {
  std::snprintf(entry.data(), entry.size(), "%s=%s", kVariable, value);
  std::strncpy(fields.data(), value, fields.size() - 1);
  found.entry = entry.data();
  found.identity = identity_of(value);
  char* rest = fields.data();
  for (const char** field : {&found.grant_id, &found.socket, &found.path}) {
    *field = rest == nullptr ? "" : strsep(&rest, ",");
  }
  while (rest != nullptr && found.gpu_count < kMostGpus) {
    found.uuids[found.gpu_count++] = strsep(&rest, ",");
  }
}

void find_library(const char* preload) {
  const char* start = preload + entry_with(preload, kLibraryName);
  if (const std::size_t length = std::strcspn(start, ": "); length > 0 && length < library.size()) {
    found.library = std::strncpy(library.data(), start, length);
  }
}

[[gnu::constructor]] void read_at_start() { environment(); }

}  // namespace

// Another library's constructor may call a hook before ours has run.
const Environment& environment() {
  if (!is_read) {
    const char* value = std::getenv(kVariable);
    const char* preload = std::getenv("LD_PRELOAD");
    if (value != nullptr && *value != '\0') {
      read_variable(value);
      find_library(preload == nullptr ? "" : preload);
    }
    is_read = true;
  }
  return found;
}

std::size_t gpu_with_uuid(std::string_view digits) {
  for (std::size_t gpu = 0; gpu < environment().gpu_count; ++gpu) {
    if (std::string_view(found.uuids[gpu]).ends_with(digits)) {
      return gpu;
    }
  }
  return kUngranted;
}

}  // namespace gpuadmit::limit
