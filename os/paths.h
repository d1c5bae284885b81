// Where the programs find each other.
#pragma once

#include <unistd.h>

#include <string>

#include "os/files.h"
#include "os/unix_socket.h"

namespace gpuadmit::os {

inline constexpr const char* kDefaultSocket = "/run/gpuadmit/gpuadmit.sock";
inline constexpr const char* kDefaultStateDir = "/var/lib/gpuadmit";
inline constexpr const char* kDefaultConfig = "/etc/gpuadmit/config.toml";
inline constexpr const char* kDefaultClassDir = "/etc/gpuadmit/classes";

// Tells the stand-in driver libraries where their machine is.
inline constexpr const char* kSimulationVariable = "GPUADMIT_SIM_DIR";

// gpuadmit's folder in one of the XDG base directories, which count only where they are absolute.
inline std::string xdg_directory(const char* variable, const std::string& otherwise) {
  const std::string base = environment_variable(variable);
  return (base.starts_with('/') ? base : otherwise) + "/gpuadmit";
}

// These two are those of `gpuadmitd --user`.
inline std::string user_config_directory() {
  return xdg_directory("XDG_CONFIG_HOME", environment_variable("HOME") + "/.config");
}
inline std::string user_socket() {
  return xdg_directory("XDG_RUNTIME_DIR", "/run/user/" + std::to_string(geteuid())) +
         "/gpuadmit.sock";
}

inline bool has_system_daemon() {
  return exists(kDefaultSocket) && !is_stale_socket(kDefaultSocket);
}

// The given socket, else GPUADMIT_SOCKET, else the default, unless only the user has a daemon.
inline std::string find_socket(const std::string& given) {
  std::string found = given.empty() ? environment_variable("GPUADMIT_SOCKET") : given;
  if (!found.empty()) {
    return found;
  }
  return exists(user_socket()) && !has_system_daemon() ? user_socket() : kDefaultSocket;
}

// A simulated machine lives beside its daemon's socket, where every client can find it.
inline std::string simulation_directory(const std::string& socket) {
  return absolute(socket) + ".sim";
}

// The build folder has the layout of an installation, so these hold in both.
inline std::string stand_in_directory() {
  return absolute(program_directory() + "/../lib/gpuadmit/sim");
}
inline std::string shipped_machines_directory() {
  return absolute(program_directory() + "/../share/gpuadmit/machines");
}

}  // namespace gpuadmit::os
