#include "client/serve/keeper/engine_routes.h"

#include <algorithm>
#include <functional>
#include <nlohmann/json.hpp>

#include "client/cli/run/readiness.h"
#include "client/serve/keeper/ports.h"
#include "core/base/check.h"
#include "os/sleep.h"

namespace gpuadmit::serve {
namespace {

using Clock = std::chrono::steady_clock;

// As long as a recall's usual grace.
constexpr Duration kSleepLimit = std::chrono::seconds(30);
constexpr Duration kPollLimit = std::chrono::seconds(30);

cli::Url url_of(const Start& start, const std::string& target) {
  return {"127.0.0.1", cat(start.port()), target};
}

// Asks so often that it finds out no more than about 1% late.
Status poll(const cli::Url& url, Duration limit, const std::stop_token& stop,
            const std::function<bool(const cli::Answer&)>& is_awaited) {
  const auto begun = Clock::now();
  for (Duration spent{};;) {
    const auto answer = cli::ask(url, std::clamp(limit - spent, Duration(100), kPollLimit));
    if (answer && is_awaited(*answer)) {
      return Done{};
    }
    spent = std::chrono::ceil<Duration>(Clock::now() - begun);
    if (spent >= limit ||
        !os::sleep_for(std::clamp(spent / 100, Duration(2), Duration(250)), stop)) {
      return failure(ErrorCode::kLimitReached, "after ", format_duration(limit), ", ", url.target,
                     " on port ", url.port,
                     answer ? cat(" still answers ", answer->status, " ", quote(answer->body))
                            : " does not answer");
    }
  }
}

Status set_sleeping(const Start& start, bool to_sleep, Duration limit,
                    const std::stop_token& stop) {
  const auto end = Clock::now() + limit;
  const cli::Url url =
      url_of(start, start.prefix() + (to_sleep ? start.sleep_path() : start.wake_path()));
  const std::optional<cli::Answer> answer = cli::ask(url, limit, "{}");
  if (!answer || !answer->is_ok()) {
    return failure(ErrorCode::kInternal, url.target,
                   answer ? cat(" answered ", answer->status, " ", quote(answer->body))
                          : cat(" has not answered; it had ", format_duration(limit)));
  }
  if (start.asleep_path().empty()) {
    return Done{};
  }
  return poll(url_of(start, start.prefix() + start.asleep_path()),
              std::chrono::ceil<std::chrono::seconds>(end - Clock::now()), stop,
              [&](const cli::Answer& state) {
                const auto said = nlohmann::json::parse(state.body, nullptr, false);
                return said.contains("is_sleeping") && said["is_sleeping"] == to_sleep;
              });
}

}  // namespace

Status await_ready(const Start& start, const std::stop_token& stop) {
  const Status ready = poll(url_of(start, start.ready_path()), Duration(start.start_timeout_ms()),
                            stop, &cli::Answer::is_ok);
  if (!ready) {
    return prefixed("its engine was not ready within start_timeout", ready.error());
  }
  // Only a socket that is bound to every address has this one too.
  if (is_listened_on("127.0.0.2", start.port())) {
    return invalid("its engine listens on every address, so other hosts could reach it without a ",
                   "key. Make its command listen on 127.0.0.1");
  }
  return Done{};
}

Status put_to_sleep(const Start& start, const std::stop_token& stop) {
  return set_sleeping(start, true, kSleepLimit, stop);
}

Status wake_up(const Start& start, const std::stop_token& stop) {
  return set_sleeping(start, false, Duration(start.start_timeout_ms()), stop);
}

}  // namespace gpuadmit::serve
