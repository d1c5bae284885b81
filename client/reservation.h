// Reservations inside a grant, for admitting each inference request against its KV cache.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <utility>

#include "core/base/units.h"

namespace gpuadmit {

namespace detail {
class Budget;
}

// Gives its bytes back when it is destroyed. It may outlive its grant.
class Reservation {
 public:
  Reservation(Reservation&& other) noexcept
      : budget_(other.budget_), bytes_(std::exchange(other.bytes_, 0)) {}
  Reservation& operator=(Reservation other) noexcept {
    std::swap(budget_, other.budget_);
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  inline ~Reservation();

  [[nodiscard]] Bytes bytes() const { return bytes_; }

 private:
  friend detail::Budget;
  Reservation(detail::Budget* budget, Bytes bytes) : budget_(budget), bytes_(bytes) {}

  detail::Budget* budget_;
  Bytes bytes_;
};

namespace detail {

// One word holds the unreserved bytes and the budget's own lifetime, so that taking and giving
// back are one atomic operation each. Closing and abandoning each push it far below zero.
class alignas(64) Budget {
 public:
  explicit Budget(Bytes bytes) : left_(static_cast<std::int64_t>(bytes)) {}

  bool take(Bytes bytes) {
    std::int64_t left = left_.load(std::memory_order_relaxed);
    while (left >= 0 && static_cast<Bytes>(left) >= bytes) {
      if (left_.compare_exchange_weak(left, left - static_cast<std::int64_t>(bytes))) {
        return true;
      }
#ifdef __x86_64__
      __builtin_ia32_pause();  // lets the thread that won keep the word's cache line a moment
#endif
    }
    return false;
  }
  void give(Bytes bytes) { add(static_cast<std::int64_t>(bytes)); }
  std::optional<Reservation> try_reserve(Bytes bytes) {
    return take(bytes) ? std::optional(Reservation(this, bytes)) : std::nullopt;
  }

  // Each once, in this order. The last reservation to go then deletes the budget.
  void close() { add(kStep); }
  void abandon(Bytes total) { add(kStep - static_cast<std::int64_t>(total)); }

 private:
  static constexpr std::int64_t kStep = -(std::int64_t{1} << 60U);

  void add(std::int64_t change) {
    if (left_.fetch_add(change) + change == 2 * kStep) {
      delete this;
    }
  }

  std::atomic<std::int64_t> left_;
};

}  // namespace detail

Reservation::~Reservation() {
  if (bytes_ > 0) {
    budget_->give(bytes_);
  }
}

}  // namespace gpuadmit
