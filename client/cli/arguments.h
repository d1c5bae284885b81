// The command line, parsed.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "client/client.h"

namespace gpuadmit::cli {

class Console;

struct Arguments {
  Result<int> (*command)(const Arguments&, Console&) = nullptr;
  bool is_run = false;
  std::string socket;
  bool json = false;

  std::string device;
  std::string grant_id;
  std::vector<std::string> waiter_ids;
  Bytes size = 0;
  std::optional<Duration> ttl;
  std::optional<Duration> wait;
  AcquireRequest request;
  bool dry_run = false;
  Bytes keep_bytes = 0;
  bool can_stop = false;
  double worth = 0;

  bool watch = false;
  bool mine = false;
  bool csv = false;
  std::string by = "user";
  bool all = false;
  bool follow = false;
  std::optional<Duration> since;
  std::optional<std::uint32_t> last;
  bool clear_fault = false;
  std::vector<std::string> was_reset;
  std::string nvidia_smi;
  std::string config;
  bool write = false;
  bool force = false;

  std::vector<std::string> argv;  // the command to run
  std::string engine;
  std::optional<bool> enforce;  // default: as the daemon's config says
  std::string ready_url;
  bool ignore_faults = false;
  bool requeue = false;
  std::string notify_socket;  // systemd's, where it waits to hear that the command is ready
};

// Or the exit status, after printing the help, the version or what is wrong.
Result<Arguments, int> parse_arguments(std::vector<std::string> words);

}  // namespace gpuadmit::cli
