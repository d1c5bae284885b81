#include "core/device/driver_terms.h"

#include "core/base/text.h"
#include "core/base/toml_reader.h"

namespace gpuadmit::core {

std::string BudgetError::message(std::string_view file) const {
  return cat(TomlError{key, line, problem}.message(file), " (class ", quote(class_name), ")");
}

Result<DriverTerms, BudgetError> DriverTerms::parse(std::string_view class_name,
                                                    std::string_view hardware_toml) {
  const std::vector<std::string_view> keys = {"driver_fixed_bytes", "driver_budget_per_mille",
                                              "unified", "util_ceiling"};
  const TomlTable root = TomlTable::parse(hardware_toml);
  root.require({"memory"});
  const TomlTable memory = root.table("memory");
  memory.allow_only(keys);
  memory.require(keys);
  const DriverTerms terms{
      .driver_fixed_bytes = memory.size("driver_fixed_bytes").value_or(0),
      .driver_budget_per_mille = memory.count("driver_budget_per_mille", 0, 1000).value_or(0),
      .unified = memory.boolean("unified").value_or(false),
      .util_ceiling = memory.fraction("util_ceiling").value_or(1),
  };
  if (const auto& error = root.error()) {
    return BudgetError{std::string(class_name), error->key, error->line, error->problem};
  }
  return terms;
}

}  // namespace gpuadmit::core
