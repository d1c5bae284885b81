#include "client/limit/account.h"

#include <unistd.h>

#include <cinttypes>
#include <cstdio>

#include "client/limit/counters.h"
#include "client/limit/environment.h"
#include "client/limit/lock.h"

namespace gpuadmit::limit {
namespace {

// The driver's share covers this much of each process's padding, so that a program can allocate
// exactly its grant. Many sizes just over 1 MiB would take twice the grant, so the rest counts.
constexpr Bytes kFreePadding = 64 * kMiB;

struct {
  Mutex mutex;  // never held during a call to the driver
  Counters counters;
  std::array<Size, kMostGpus> own{};
  bool has_refused = false;
} account;

Bytes count_of(const Size& size) {
  return saturating_add(size.bytes, saturating_sub(size.padding, kFreePadding));
}

// "20.0 GiB", in every locale.
std::array<char, 32> format(Bytes bytes) {
  const Bytes unit = bytes >= kGiB ? kGiB : bytes >= kMiB ? kMiB : kKiB;
  const Bytes tenths = bytes / unit * 10 + (bytes % unit * 10 + unit / 2) / unit;
  std::array<char, 32> text{};
  std::snprintf(text.data(), text.size(), "%" PRIu64 ".%" PRIu64 " %ciB", tenths / 10, tenths % 10,
                unit == kGiB   ? 'G'
                : unit == kMiB ? 'M'
                               : 'K');
  return text;
}

void explain(std::size_t gpu, std::array<char, 256>& why) {
  Counters& counters = account.counters;
  if (gpu == kUngranted) {
    std::snprintf(why.data(), why.size(), "does not include this GPU; see CUDA_VISIBLE_DEVICES");
  } else if (!counters.take_slot()) {
    std::snprintf(why.data(), why.size(),
                  "cannot be counted: its `gpuadmit run` has gone or is out of this sandbox's "
                  "reach, or %zu of its processes use CUDA already",
                  kSlots);
  } else if (const Bytes others = counters.used_by_others(gpu); others >= Cell::kMost) {
    std::snprintf(why.data(), why.size(),
                  "has a damaged counter, until the process that owns it allocates or exits");
  } else {
    std::snprintf(why.data(), why.size(), "is for %s, and its processes use %s; raise --mem",
                  format(counters.limit()).data(),
                  format(others + count_of(account.own[gpu])).data());
  }
}

}  // namespace

void attach() {
  if (is_limited()) {
    const Lock lock(account.mutex);
    account.counters.take_slot();
  }
}

bool charge(std::size_t gpu, Size size) {
  const Lock lock(account.mutex);
  if (size.bytes == 0 || gpu == kUngranted || !account.counters.take_slot()) {
    return size.bytes == 0;
  }
  Size& own = account.own[gpu];
  const Size after{saturating_add(own.bytes, size.bytes), own.padding + size.padding};
  if (!account.counters.raise(gpu, count_of(own), count_of(after))) {
    account.counters.clear_dead_slots(gpu);
    if (!account.counters.raise(gpu, count_of(own), count_of(after))) {
      account.counters.note_refusal(
          saturating_add(account.counters.used_by_others(gpu), count_of(after)));
      return false;
    }
  }
  own = after;
  return true;
}

void overcharge(std::size_t gpu, Bytes bytes) {
  const Lock lock(account.mutex);
  account.own[gpu].bytes += bytes;
  account.counters.set(gpu, count_of(account.own[gpu]));
}

void uncharge(std::size_t gpu, Size size) {
  if (size.bytes > 0) {
    const Lock lock(account.mutex);
    Size& own = account.own[gpu];
    own = {own.bytes - size.bytes, own.padding - size.padding};
    account.counters.set(gpu, count_of(own));
  }
}

CUresult refuse(std::size_t gpu, Bytes wanted) {
  std::array<char, 256> why{};
  if (const Lock lock(account.mutex); !std::exchange(account.has_refused, true)) {
    explain(gpu, why);
  }
  if (why[0] != '\0') {
    dprintf(STDERR_FILENO, "gpuadmit: out of memory for %s: grant %s %s\n", format(wanted).data(),
            environment().grant_id, why.data());
  }
  return CUDA_ERROR_OUT_OF_MEMORY;
}

Room room_on(std::size_t gpu) {
  const Lock lock(account.mutex);
  Counters& counters = account.counters;
  if (gpu == kUngranted || !counters.open()) {
    return {};
  }
  counters.clear_dead_slots(gpu);
  const Bytes limit = counters.limit();
  return {limit, saturating_sub(limit, counters.used_by_others(gpu) + count_of(account.own[gpu]))};
}

void reset_account_in_child() {
  account.counters.abandon();
  account = {};
}

}  // namespace gpuadmit::limit
