// What the driver holds on one class of device beyond what workers allocate.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "core/base/units.h"

namespace gpuadmit::core {

struct BudgetError {
  std::string class_name;
  std::string key;
  std::uint32_t line = 0;
  std::string problem;

  [[nodiscard]] std::string message(std::string_view file = "HARDWARE.toml") const;
};

struct DriverTerms {
  // One process's context, modules, local-memory reservation and graphs.
  Bytes driver_fixed_bytes = 0;
  // Bookkeeping per allocation, in thousandths of the budget.
  std::uint64_t driver_budget_per_mille = 0;
  // The device's memory is the host's, so host use competes for it outside the budget.
  bool unified = false;
  // The largest share of the device that may be budgeted.
  double util_ceiling = 1;

  // Reads the [memory] table of a class's HARDWARE.toml. Other tables belong to other tools.
  static Result<DriverTerms, BudgetError> parse(std::string_view class_name,
                                                std::string_view hardware_toml);

  // The driver's share of `budget`. `chunk_slack` is the measured waste in the 2 MiB chunks that
  // hold small allocations, or 0.
  [[nodiscard]] constexpr Bytes bytes(Bytes budget, Bytes chunk_slack) const {
    const Bytes bookkeeping = saturating_mul(budget / 1000, driver_budget_per_mille);
    return saturating_add(saturating_add(driver_fixed_bytes, bookkeeping), chunk_slack);
  }

  // The largest budget that fits in `room` together with its bookkeeping.
  [[nodiscard]] constexpr Bytes largest_budget(Bytes room) const {
    const Bytes step = 1000 + driver_budget_per_mille;
    return room / step * 1000 + (room % step < 1000 ? room % step : 999);
  }

  friend bool operator==(const DriverTerms&, const DriverTerms&) = default;
};

}  // namespace gpuadmit::core
