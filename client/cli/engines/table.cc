#include "client/cli/engines/table.h"

#include <algorithm>
#include <array>

#include "core/base/check.h"
#include "os/files.h"

namespace gpuadmit::cli {
namespace {

using core::TomlTable;

constexpr const char* kDefaultFile = "/etc/gpuadmit/engines.toml";

constexpr auto kLists = std::to_array<std::pair<std::string_view, Argv Engine::*>>({
    {"commands", &Engine::commands},
    {"programs", &Engine::programs},
    {"modules", &Engine::modules},
    {"scripts", &Engine::scripts},
    {"script_has", &Engine::script_has},
    {"clients", &Engine::clients},
    {"not_abbreviations", &Engine::not_abbreviations},
    {"config", &Engine::config},
    {"fixed_part", &Engine::fixed_part},
    {"bypasses", &Engine::bypasses},
    {"pins", &Engine::pins},
    {"tensor_parallel", &Engine::tensor_parallel},
    {"pipeline_parallel", &Engine::pipeline_parallel},
    {"data_parallel", &Engine::data_parallel},
    {"needs_fewer_gpus", &Engine::needs_fewer_gpus},
    {"port_from", &Engine::port_from},
    {"host_from", &Engine::host_from},
    {"prefix_from", &Engine::prefix_from},
    {"names_from", &Engine::names_from},
    {"sleep_needs", &Engine::sleep_needs},
    {"private_paths", &Engine::private_paths},
});

constexpr auto kPaths = std::to_array<std::pair<std::string_view, std::string Engine::*>>({
    {"ready_path", &Engine::ready_path},
    {"sleep_path", &Engine::sleep_path},
    {"wake_path", &Engine::wake_path},
    {"asleep_path", &Engine::asleep_path},
});

constexpr auto kSwitches = std::to_array<std::pair<std::string_view, bool Engine::*>>({
    {"any_command", &Engine::any_command},
    {"abbreviates", &Engine::abbreviates},
    {"wants_ordinals", &Engine::wants_ordinals},
});

constexpr auto kSettings = std::to_array<std::pair<std::string_view, SizeSetting>>({
    {"share_of_total", SizeSetting::kShareOfTotal},
    {"share_of_free", SizeSetting::kShareOfFree},
    {"share_with_neighbours", SizeSetting::kShareWithNeighbours},
    {"bytes_to_leave", SizeSetting::kBytesToLeave},
    {"mib_to_leave", SizeSetting::kMibToLeave},
    {"gib_to_leave", SizeSetting::kGibToLeave},
});

std::optional<Argv> read_list(const TomlTable& table, std::string_view key) {
  std::optional<Argv> list = table.texts(key);
  for (const std::string& entry : list.value_or(Argv())) {
    if (entry.empty() || entry != trim(entry) || entry != printable(entry) || entry[0] == '=') {
      table.fail(key, cat("has ", quote(entry), ", which is not a name"));
    }
  }
  return list;
}

void read_environment(const TomlTable& table, Engine& engine) {
  engine.environment.clear();
  for (const std::string& name : table.keys()) {
    if (name.empty() || name.find('=') != std::string::npos) {
      table.fail(name, "is not the name of a variable");
    }
    engine.environment[name] = table.text(name).value_or("");
  }
}

void read_warnings(const std::vector<TomlTable>& tables, Engine& engine) {
  engine.warnings.clear();
  for (const TomlTable& table : tables) {
    table.allow_only({"when", "say", "even_if_enforced"});
    table.require({"when", "say"});
    engine.warnings.push_back({read_list(table, "when").value_or(Argv()),
                               table.text("say").value_or(""),
                               table.boolean("even_if_enforced").value_or(false)});
  }
}

void read_engine(const TomlTable& table, Engine& engine) {
  std::vector<std::string_view> keys = {"separator", "port", "environment", "warning",
                                        "ceiling_if_enforced"};
  for (const auto& [key, member] : kLists) {
    keys.push_back(key);
    engine.*member = read_list(table, key).value_or(engine.*member);
  }
  for (const auto& [key, member] : kPaths) {
    keys.push_back(key);
    engine.*member = read_path(table, key).value_or(engine.*member);
  }
  for (const auto& [key, member] : kSwitches) {
    keys.push_back(key);
    engine.*member = table.boolean(key).value_or(engine.*member);
  }
  for (const auto& [key, kind] : kSettings) {
    keys.push_back(key);
    if (const std::optional<Argv> names = read_list(table, key)) {
      engine.settings[kind] = *names;
    }
    if (engine.any_command && engine.settings.contains(kind) &&
        std::ranges::any_of(engine.settings[kind], is_flag)) {
      table.fail(table.has(key) ? key : "any_command", "any command can be given only variables");
    }
  }
  std::erase_if(engine.settings, [](const auto& one) { return one.second.empty(); });
  table.allow_only(keys);
  engine.separator = table.text("separator").value_or(engine.separator);
  engine.ceiling_if_enforced =
      table.fraction("ceiling_if_enforced").value_or(engine.ceiling_if_enforced);
  engine.port = table.count("port", 0, 65535).value_or(engine.port);
  if (table.has("environment")) {
    read_environment(table.table("environment"), engine);
  }
  if (table.has("warning")) {
    read_warnings(table.tables("warning"), engine);
  }
}

}  // namespace

std::optional<std::string> read_path(const TomlTable& table, std::string_view key) {
  std::optional<std::string> path = table.text(key);
  if (path && (!path->starts_with('/') || printable(*path) != *path || contains(*path, " "))) {
    table.fail(key, cat(quote(*path), " is not a path like \"/health\""));
  }
  return path;
}

Status add_engines(EngineTable& table, const std::string& file, std::string_view text) {
  const TomlTable root = TomlTable::parse(text);
  std::vector<std::string> keys = root.keys();
  std::ranges::stable_sort(keys, {}, [&](const std::string& key) { return root.line(key); });
  for (const std::string& key : keys) {
    const std::string name = lowercase(key);
    if (name.empty() || name == "none" || name != printable(name)) {
      root.fail(key, "cannot be the name of an engine");
    } else if (root.table(key).has("cpp")) {
      root.fail(key, cat("a name with a dot needs quotes: [\"", name, ".cpp\"]"));
    }
    const auto known = std::ranges::find(table.engines, name, &Engine::name);
    read_engine(root.table(key),
                known != table.engines.end() ? *known : table.engines.emplace_back(Engine{name}));
  }
  if (const auto& error = root.error()) {
    return invalid(error->message(file));
  }
  return Done{};
}

Result<EngineTable> load_engines() {
  EngineTable table{.file = os::environment_variable("GPUADMIT_ENGINES")};
  GPUADMIT_TRY(add_engines(table, "(built in)", shipped_engines()));
  table.file = table.file.empty() && os::exists(kDefaultFile) ? kDefaultFile : table.file;
  if (!table.file.empty()) {
    GPUADMIT_ASSIGN(const std::string text, os::read_file(table.file, core::kMaxTomlBytes));
    GPUADMIT_TRY(add_engines(table, table.file, text));
  }
  return table;
}

Result<const Engine*> EngineTable::named(std::string_view name) const {
  const std::string wanted = lowercase(name);
  auto found = std::ranges::find(engines, wanted, &Engine::name);
  if (found == engines.end()) {
    found = std::ranges::find_if(
        engines, [&](const Engine& engine) { return engine.name.starts_with(wanted + "."); });
  }
  if (wanted == "none" || found != engines.end()) {
    return wanted == "none" ? nullptr : &*found;
  }
  std::string names;
  for (const Engine& engine : engines) {
    names += engine.name + ", ";
  }
  return invalid("--engine: ", quote(name), " is not ", names, "or none");
}

}  // namespace gpuadmit::cli
