// What the library in each process shares with `gpuadmit run`, or with the kubelet plugin.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <optional>
#include <string_view>

#include "core/base/units.h"

namespace gpuadmit::limit {

// Its value is "GRANT,SOCKET,PATH,UUID[,UUID]...". PATH opens the counter file, and the abstract
// socket hands it to those who cannot see that path. Where it is empty there is no limit.
inline constexpr const char* kVariable = "GPUADMIT_LIMIT";

inline constexpr std::size_t kMostGpus = 64;
inline constexpr std::size_t kSlots = 1024;

// A number with check bits, so that a damaged one is never believed.
class Cell {
 public:
  static constexpr unsigned kCheckBits = 20;
  static constexpr std::uint64_t kMost = kMaxBytes >> kCheckBits;

  [[nodiscard]] std::optional<std::uint64_t> load() const { return decode(word_); }
  void store(std::uint64_t value) {
    word_.store(encode(std::min(value, kMost)), std::memory_order_release);
  }
  // A damaged one stays damaged.
  void raise(std::uint64_t value) {
    for (std::uint64_t word = word_; decode(word).value_or(kMost) < value &&
                                     !word_.compare_exchange_weak(word, encode(value));) {
    }
  }

 private:
  // The check is odd, so a cell of zeros is a damaged one.
  static std::uint64_t encode(std::uint64_t value) {
    return value << kCheckBits | (value * 0x9e3779b97f4a7c15) >> (64 - kCheckBits) | 1;
  }
  static std::optional<std::uint64_t> decode(std::uint64_t word) {
    return encode(word >> kCheckBits) == word ? std::optional(word >> kCheckBits) : std::nullopt;
  }

  std::atomic<std::uint64_t> word_;
};

// A process writes only its own slot, which it owns by a kernel lock on the byte of that number.
// So no process ever waits for another, and a slot without a lock is that of a dead one.
struct CounterFile {
  Cell identity;  // identity_of() the variable's value
  Cell limit;     // on each GPU
  Cell attached;  // 1 once a process has taken a slot
  Cell slots_end;
  Cell refused;  // the most that all would have had on a GPU, had no allocation been refused
  std::atomic<std::uint64_t> raises;
  std::array<std::array<Cell, kSlots>, kMostGpus> used;  // in the order of the variable's UUIDs

  // What all slots have counted, those of dead processes included.
  [[nodiscard]] Bytes used_on(std::size_t gpu) const {
    Bytes sum = 0;
    for (std::size_t slot = 0; slot < std::min(slots_end.load().value_or(kSlots), kSlots); ++slot) {
      sum += used[gpu][slot].load().value_or(Cell::kMost);
    }
    return sum;
  }
};

// Tells this grant's file from whatever else its path may come to name. It covers the layout too,
// since an upgrade can replace the library under a running command.
inline std::uint64_t identity_of(std::string_view value) {
  std::uint64_t hash = sizeof(CounterFile);
  for (const char letter : value) {
    hash = (hash * 131 + static_cast<unsigned char>(letter)) & Cell::kMost;
  }
  return hash;
}

}  // namespace gpuadmit::limit
