#include "client/serve/settings/settings.h"

#include <arpa/inet.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <map>

#include "client/cli/values.h"
#include "client/serve/settings/engine_command.h"
#include "core/base/check.h"
#include "core/base/toml_reader.h"

namespace gpuadmit::serve {
namespace {

using core::TomlTable;

// Those that a model cannot have too.
constexpr std::array<std::string_view, 9> kServerKeys = {
    "listen",          "api_key_file", "turn",           "wait",      "max_waiting",
    "max_connections", "max_body",     "client_timeout", "host_floor"};
constexpr std::size_t kMostModels = 1000;
constexpr Bytes kLongestStart = 64 * kKiB;  // it travels as one packet

std::optional<Duration> read_span(const TomlTable& table, std::string_view key) {
  const std::optional<Duration> span = table.duration(key);
  if (span == Duration::zero()) {
    table.fail(key, "must be above 0");
  }
  return span;
}

void read_listen(const TomlTable& root, Settings& settings) {
  const std::string text(trim(root.text("listen").value_or("127.0.0.1:8000")));
  const std::size_t colon = std::min(text.rfind(':'), text.size());
  std::string host = text.substr(0, colon);
  const bool is_ipv6 = host.starts_with('[') && host.ends_with(']');
  host = is_ipv6 ? host.substr(1, host.size() - 2) : host == "localhost" ? "127.0.0.1" : host;
  const auto port = parse_integer<std::uint16_t>(text.substr(std::min(colon + 1, text.size())));
  in6_addr address{};
  if (port.value_or(0) == 0 || printable(host) != host ||
      inet_pton(is_ipv6 ? AF_INET6 : AF_INET, host.c_str(), &address) != 1) {
    return root.fail("listen", cat(quote(text), " is not an address and a port, like ",
                                   "\"127.0.0.1:8000\" or \"[::]:8000\""));
  }
  const bool is_loopback = is_ipv6 ? IN6_IS_ADDR_LOOPBACK(&address) : host.starts_with("127.");
  if (!is_loopback && settings.api_key_file.empty()) {
    root.fail("listen", cat("other hosts can reach ", host, ", so it needs api_key_file"));
  }
  settings.address = host;
  settings.port = *port;
}

// A name stands as it is in a path, in a metric's label and in the engine's command.
void check_name(const TomlTable& table, std::string_view key, const std::string& name) {
  if (name.empty() || name.size() > kLongestName || printable(name) != name ||
      name.find_first_of(" \"\\%?#{}") != std::string::npos || name.starts_with('-') ||
      std::ranges::any_of(Argv{"//", "/./", "/../"}, [&](const std::string& odd) {
        return cli::contains("/" + name + "/", odd);
      })) {
    table.fail(key, cat(quote(name), " cannot be a model's name, which has at most ", kLongestName,
                        " bytes, no space and none of \"\\%?#{}, and does not begin with - or /"));
  }
}

// Catches words that were written for a shell. They would otherwise fail only at the start, after
// another model has yielded.
void check_word(const TomlTable& table, std::string_view key, const std::string& word) {
  const std::string value = word.substr(word.find('=') + 1);
  if (value.starts_with("~/") || value.starts_with("$HOME") || value.starts_with("${HOME}")) {
    table.fail(key, cat("no shell reads ", quote(word), ", so write the whole path"));
  } else if (cli::contains(word, "${port}")) {
    table.fail(key, "write {port} without the $");
  } else if (cli::contains(word, "0.0.0.0:{port}")) {
    table.fail(key, "an engine must listen on 127.0.0.1 alone");
  }
}

void check_words(const TomlTable& table, const Argv& command) {
  const Argv operators = {">", ">>", "|", "&", "&&", "2>&1"};
  bool has_shell = false;
  for (const std::string& word : command) {
    // What follows is a script, which a shell does read.
    if (word.starts_with('-') && word.ends_with('c') && has_shell) {
      return;
    }
    has_shell = has_shell || word.ends_with("sh");
    check_word(table, "command", word);
    if (std::ranges::count(operators, word) > 0) {
      table.fail("command",
                 cat("no shell reads its ", word, "; begin with \"sh\", \"-c\" for that"));
    } else if (cli::is_flag(word) && word.find(' ') < word.find('=')) {
      table.fail("command", cat(quote(word), " must be one entry for each word"));
    }
  }
}

void read_command(const TomlTable& table, Start& start) {
  const Argv command = table.words("command").value_or(Argv());
  if (command.empty() || command.front().empty()) {
    table.fail("command", "must name a program");
  } else if (command.size() == 1 && cli::contains(command.front(), " ")) {
    table.fail("command",
               "must be a list with one entry for each word, like [\"llama-server\", "
               "\"--port\", \"{port}\"]; no shell reads it");
  }
  if (cli::contains(join(command, ""), {"\0", 1})) {
    table.fail("command", "cannot hold a NUL character");
  }
  check_words(table, command);
  start.mutable_command()->Add(command.begin(), command.end());
  const TomlTable variables = table.table("env");
  for (const std::string& name : variables.keys()) {
    const std::string entry = cat(name, "=", variables.word(name).value_or(""));
    if (name.empty() || cli::contains(name, "=") || cli::contains(entry, {"\0", 1})) {
      variables.fail(name, "is not a variable: its name has no =, and neither part a NUL");
    }
    check_word(variables, name, entry);
    start.add_environment(entry);
  }
}

void read_request(const TomlTable& table, Start& start) {
  AcquireRequest request;
  const std::string text = table.word("mem").value_or("");
  if (const Status read = cli::parse_memory(text, request); !read) {
    const Result<Bytes> size = parse_size(text.substr(0, text.find("..")));
    table.fail("mem", (size ? read.error() : size.error()).message);
  } else if (request.auto_size || request.share_ppm > 0) {
    table.fail("mem", R"(must be a size or a range of sizes here, such as "20GiB")");
  }
  start.set_bytes(request.bytes);
  if (request.max_bytes) {
    start.set_max_bytes(*request.max_bytes);
  }
  for (const std::string& entry : table.words("device").value_or(Argv())) {
    if (split(entry, ", ").empty()) {
      table.fail("device", "is empty; leave it out to allow every GPU");
    }
    for (const std::string_view device : split(entry, ", ")) {
      start.add_devices(std::string(device));
    }
  }
  start.set_gpu_count(table.count("gpus", 1, 1024).value_or(1));
  start.set_processes(table.count("processes", 1, 1024).value_or(1));
  using Priority = std::numeric_limits<std::int32_t>;
  start.set_priority(static_cast<std::int32_t>(
      table.integer("priority", Priority::min(), Priority::max()).value_or(0)));
}

ModelSettings read_model(const TomlTable& table, const std::string& name) {
  for (const std::string_view key : kServerKeys) {
    if (table.has(key)) {
      table.fail(key, "is for all models, and belongs before the first [models.NAME]");
    }
  }
  table.allow_only({"mem", "command", "aliases", "env", "gpus", "device", "priority", "processes",
                    "engine", "enforce", "ready_path", "start_timeout", "pinned", "sleep",
                    "idle_timeout"});
  table.require({"mem", "command"});
  ModelSettings model{.name = name, .aliases = table.words("aliases").value_or(Argv())};
  for (const std::string& alias : model.aliases) {
    check_name(table, "aliases", alias);
  }
  Start& start = model.start;
  start.set_label(name);
  read_request(table, start);
  read_command(table, start);
  start.set_engine(table.text("engine").value_or(""));
  start.set_ready_path(cli::read_path(table, "ready_path").value_or(""));
  start.set_start_timeout_ms(static_cast<std::uint64_t>(
      read_span(table, "start_timeout").value_or(std::chrono::minutes(15)).count()));
  model.pinned = table.boolean("pinned").value_or(false);
  model.idle_timeout = read_span(table, "idle_timeout");
  if (model.pinned && (model.idle_timeout || table.boolean("sleep") == true)) {
    table.fail(model.idle_timeout ? "idle_timeout" : "sleep",
               "would have no effect, since a pinned model is never idle");
  }
  return model;
}

// [models.llama-3.1] is a table "1" in a table "llama-3".
void refuse_dotted_name(const TomlTable& models, const std::string& name) {
  const TomlTable table = models.table(name);
  for (const std::string& key : table.keys()) {
    if (key != "env" && table.is_table(key)) {
      models.fail(name,
                  cat("a name with a dot needs quotes: [models.", quote(cat(name, ".", key)), "]"));
    }
  }
}

void read_models(const TomlTable& root, const cli::EngineTable& engines, const std::string& file,
                 Settings& settings) {
  const TomlTable models = root.table("models");
  Argv names = models.keys();
  if (names.empty() || names.size() > kMostModels) {
    return root.fail("models", cat("must have from 1 to ", kMostModels, " tables [models.NAME]"));
  }
  std::ranges::stable_sort(names, {}, [&](const std::string& name) { return models.line(name); });
  std::map<std::string, std::string> owners;
  for (const std::string& name : names) {
    owners[name] = name;
  }
  for (const std::string& name : names) {
    check_name(models, name, name);
    refuse_dotted_name(models, name);
    const TomlTable table = models.table(name);
    ModelSettings& model = settings.models.emplace_back(read_model(table, name));
    for (const std::string& alias : model.aliases) {
      if (const auto [owner, is_new] = owners.emplace(alias, name); !is_new) {
        table.fail("aliases", cat(quote(alias), " is a name of ", owner->second, " already"));
      }
    }
    if (const auto enforce = (table.has("enforce") ? table : root).boolean("enforce")) {
      model.start.set_enforce(*enforce);
    }
    const bool sleeps = table.boolean("sleep").value_or(false);
    if (model.start.ByteSizeLong() > kLongestStart) {
      table.fail("command", cat("is, with env, longer than ", format_size(kLongestStart)));
    }
    if (root.error()) {
      return;
    }
    model.place = cat(printable(file), ":", table.line("command"), ": models.", name, ".command");
    Argv warnings;
    if (const Status done = complete_command(engines, sleeps, model, warnings); !done) {
      const std::string& message = done.error().message;
      table.fail(message.substr(0, message.find(':')), message.substr(message.find(':') + 2));
    }
    for (const std::string& warning : warnings) {
      settings.warnings.push_back(cat(model.place, ": ", warning));
    }
  }
}

// In the form in which find_route() compares them.
Argv private_paths_of(const cli::EngineTable& engines) {
  Argv found;
  for (const cli::Engine& engine : engines.engines) {
    Argv paths = engine.private_paths;
    paths.insert(paths.end(), {engine.sleep_path, engine.wake_path, engine.asleep_path});
    for (const std::string& path : paths) {
      const std::string plain = lowercase(path.substr(0, path.find('?')));
      const std::vector<std::string_view> parts = split(plain, "/");
      if (!parts.empty()) {
        found.push_back("/" + join({parts.begin(), parts.end()}, "/"));
      }
    }
  }
  return found;
}

}  // namespace

Result<Settings> parse_settings(const std::string& file, std::string_view text,
                                const cli::EngineTable& engines) {
  const TomlTable root = TomlTable::parse(text);
  std::vector<std::string_view> known = {"enforce", "models"};
  known.insert(known.end(), kServerKeys.begin(), kServerKeys.end());
  root.allow_only(known);
  Settings settings;
  if (const auto keys = root.text("api_key_file"); keys && keys->empty()) {
    root.fail("api_key_file", "is empty");
  } else if (keys) {
    check_word(root, "api_key_file", *keys);
    settings.api_key_file = std::filesystem::path(file).parent_path() / *keys;
  }
  read_listen(root, settings);
  std::ignore = root.boolean("enforce");
  settings.turn = read_span(root, "turn").value_or(settings.turn);
  settings.wait = read_span(root, "wait").value_or(settings.wait);
  settings.client_timeout = read_span(root, "client_timeout").value_or(settings.client_timeout);
  settings.max_waiting = root.count("max_waiting", 1, 100'000).value_or(settings.max_waiting);
  settings.max_connections =
      root.count("max_connections", 1, 100'000).value_or(settings.max_connections);
  settings.max_body = root.size("max_body").value_or(settings.max_body);
  if (settings.max_body < kKiB || settings.max_body > kMostBodyBytes) {
    root.fail("max_body", cat("must be from 1 KiB to ", format_size(kMostBodyBytes)));
  }
  settings.host_floor = root.size("host_floor");
  read_models(root, engines, file, settings);
  if (const auto& error = root.error()) {
    return invalid(error->message(file));
  }
  settings.private_paths = private_paths_of(engines);
  return settings;
}

Result<Argv> parse_keys(const std::string& file, std::string_view text) {
  text.remove_prefix(text.starts_with("\ufeff") ? 3 : 0);
  Argv keys;
  for (const std::string_view line : split(text, "\r\n")) {
    const std::string_view key = trim(line);
    if (key.empty() || key.starts_with('#')) {
      continue;
    }
    // The line may be a key, so it is not shown.
    if (std::ranges::any_of(key, [](char one) { return one < '!' || one > '~' || one == '"'; })) {
      return invalid(printable(file), ":", 1 + std::count(text.data(), line.data(), '\n'),
                     ": a line must be one key, in ASCII without spaces or quotes, or a comment ",
                     "that begins with #. Save the file as UTF-8");
    }
    keys.emplace_back(key);
  }
  if (keys.empty()) {
    return invalid(printable(file), ": has no key; write one on each line");
  }
  return keys;
}

}  // namespace gpuadmit::serve
