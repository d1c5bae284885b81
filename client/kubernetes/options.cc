#include "client/kubernetes/options.h"

#include <CLI/CLI.hpp>

#include "client/kubernetes/log.h"
#include "client/kubernetes/objects.h"
#include "os/files.h"
#include "version.h"

namespace gpuadmit::kubernetes {
namespace {

constexpr int kUsageError = 2;

// The kubelet sets these in every pod.
std::string api_server_of_pod() {
  const std::string host = os::environment_variable("KUBERNETES_SERVICE_HOST");
  const std::string port = os::environment_variable("KUBERNETES_SERVICE_PORT");
  const bool is_ipv6 = host.find(':') != std::string::npos;
  return host.empty() ? "" : cat("https://", is_ipv6 ? cat("[", host, "]") : host, ":", port);
}

Status check(Options& options, const std::string& rise_delay) {
  if (!is_object_name(options.node)) {
    return invalid("--node: ", quote(options.node), " is not a node's name");
  }
  if (options.api_server.empty()) {
    return invalid("this is no pod, so name the API server with --api-server");
  }
  if (!options.api_server.starts_with("https://")) {
    return invalid("--api-server: ", quote(options.api_server), " does not start with https://");
  }
  options.api_server.erase(options.api_server.find_last_not_of('/') + 1);
  if (split(options.gpu_kind, "/").size() != 2) {
    return invalid("--gpu-kind: ", quote(options.gpu_kind), " is not like nvidia.com/gpu");
  }
  const Result<Duration> delay = parse_duration(rise_delay);
  if (!delay) {
    return prefixed("--rise-delay", delay.error());
  }
  options.rise_delay = *delay;
  options.kubelet_dir = os::absolute(options.kubelet_dir);
  return Done{};
}

}  // namespace

std::string Options::own_dir() const { return cat(kubelet_dir, "/plugins/", kDriver); }

std::variant<Options, int> read_options(int argc, char** argv) {
  Options options{.api_server = api_server_of_pod()};
  std::string rise_delay = format_duration(options.rise_delay);
  CLI::App app("Offers this host's GPU memory to Kubernetes, and takes a grant for each claim.",
               "gpuadmit-kubelet-plugin");
  app.set_version_flag("--version", cat("gpuadmit-kubelet-plugin ", kVersion));
  const auto add = [&](const char* flag, const char* kind, std::string& value, const char* help) {
    return app.add_option(flag, value, help)->type_name(kind)->capture_default_str();
  };
  add("--node", "NAME", options.node, "This node's name")->required();
  add("--socket", "PATH", options.socket, "The daemon's socket");
  add("--api-server", "URL", options.api_server, "Default: the one that a pod is told of");
  add("--credentials", "DIR", options.credentials, "Has the files token and ca.crt");
  add("--kubelet-dir", "DIR", options.kubelet_dir, "The kubelet's root, at its path on the host");
  add("--cdi-dir", "DIR", options.cdi_dir, "Where the container runtime looks for CDI files");
  add("--gpu-kind", "KIND", options.gpu_kind, "The CDI kind that has each GPU by its UUID");
  add("--rise-delay", "TIME", rise_delay, "How long memory must be free before it is published");
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kUsageError;
  }
  if (const Status checked = check(options, rise_delay); !checked) {
    say("error: ", checked.error().message);
    return kUsageError;
  }
  return options;
}

}  // namespace gpuadmit::kubernetes
