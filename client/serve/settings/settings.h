// The file of models, read and checked. docs/serve.md describes its keys.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "client/cli/engines/table.h"
#include "client/serve/settings/orders.pb.h"

namespace gpuadmit::serve {

using cli::Argv;

inline constexpr std::size_t kLongestName = 200;
// Of all the requests that are held at once.
inline constexpr Bytes kMostBodyBytes = kGiB;

struct ModelSettings {
  std::string name;
  Argv aliases;
  Start start;
  bool pinned = false;
  std::optional<Duration> idle_timeout;
  std::string place;  // of its command in the file, for messages

  [[nodiscard]] bool sleeps() const { return !start.sleep_path().empty(); }
};

struct Settings {
  std::string address = "127.0.0.1";
  std::uint16_t port = 8000;
  std::string api_key_file;
  Duration turn = std::chrono::seconds(60);
  Duration wait = std::chrono::minutes(5);
  std::uint32_t max_waiting = 1024;
  std::uint32_t max_connections = 4096;
  Bytes max_body = 64 * kMiB;
  Duration client_timeout = std::chrono::seconds(10);
  std::optional<Bytes> host_floor;
  std::vector<ModelSettings> models;

  Argv private_paths;  // of all engines
  Argv keys;           // from api_key_file
  Argv warnings;
};

// `file` is for messages, and the place from which a relative api_key_file is found.
Result<Settings> parse_settings(const std::string& file, std::string_view text,
                                const cli::EngineTable& engines);
Result<Argv> parse_keys(const std::string& file, std::string_view text);

}  // namespace gpuadmit::serve
