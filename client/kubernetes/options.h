// The flags of gpuadmit-kubelet-plugin.
#pragma once

#include <string>
#include <variant>

#include "core/base/units.h"

namespace gpuadmit::kubernetes {

struct Options {
  std::string node;
  std::string socket;
  std::string api_server;
  std::string credentials = "/var/run/secrets/kubernetes.io/serviceaccount";
  std::string kubelet_dir = "/var/lib/kubelet";
  std::string cdi_dir = "/var/run/cdi";
  std::string gpu_kind = "nvidia.com/gpu";
  Duration rise_delay = std::chrono::seconds(10);

  [[nodiscard]] std::string own_dir() const;
};

// Or the exit status, once the help or an error has been printed.
std::variant<Options, int> read_options(int argc, char** argv);

}  // namespace gpuadmit::kubernetes
