// The steps from a command to what is started inside its grant, in the order of the methods.
#pragma once

#include "client/cli/console.h"
#include "client/cli/run/launch.h"
#include "client/cli/run/limit_server.h"
#include "client/reachable.h"

namespace gpuadmit::cli {

class Launcher {
 public:
  Launcher(const Arguments& arguments, Console& console, std::stop_token stop)
      : arguments_(arguments), console_(console), stop_(std::move(stop)) {}

  // What is wrong with the command is told even where there is no daemon.
  Status check_command(const Result<v1::GetStatusResponse>& status);
  Status make_request(const Result<v1::GetStatusResponse>& status);
  Result<v1::AcquireResponse> acquire();
  // `limit` is null where the grant is not enforced.
  Result<Launch> prepare(const v1::Grant& grant, const LimitServer* limit,
                         std::uint64_t restarts = 0);

  [[nodiscard]] const Preflight& preflight() const { return preflight_; }
  [[nodiscard]] AcquireRequest& request() { return request_; }

 private:
  Status check_setting_early(const std::vector<std::string>& allowed) const;

  const Arguments& arguments_;
  Console& console_;
  const std::stop_token stop_;
  Preflight preflight_;
  std::optional<detail::Reachable> reachable_;
  AcquireRequest request_;
};

}  // namespace gpuadmit::cli
