#include "daemon/store/generations.h"

#include <iomanip>
#include <limits>
#include <sstream>

#include "core/base/check.h"
#include "core/base/toml_reader.h"

namespace gpuadmit::store {

Result<Generations> parse_generations(const std::string& file, std::string_view text) {
  const auto number = [](const core::TomlTable& table, std::string_view key) {
    return static_cast<std::uint64_t>(
        table.integer(key, 0, std::numeric_limits<std::int64_t>::max()).value_or(0));
  };
  const core::TomlTable root = core::TomlTable::parse(text);
  root.require({"backend"});
  Generations generations{.backend = number(root, "backend")};
  const core::TomlTable devices = root.table("devices");
  for (const std::string& id : devices.keys()) {
    generations.devices[id] = number(devices, id);
  }
  if (const auto& error = root.error()) {
    return invalid(error->message(file));
  }
  return generations;
}

std::string format_generations(const Generations& generations) {
  std::ostringstream text;
  text << "# Written by gpuadmitd, so that generations never go backwards. Keep it.\n"
       << "backend = " << generations.backend << "\n\n[devices]\n";
  for (const auto& [id, generation] : generations.devices) {
    text << std::quoted(id) << " = " << generation << '\n';
  }
  return text.str();
}

}  // namespace gpuadmit::store
