#include "client/cli/console.h"

#include <unistd.h>

#include <future>
#include <thread>

#include "client/cli/commands.h"
#include "client/cli/output.pb.h"
#include "core/base/check.h"
#include "core/base/text.h"
#include "os/files.h"
#include "proto/json.h"

namespace gpuadmit::cli {
namespace {

Status try_print(std::string_view text) {
  const Status written = os::write_all(STDOUT_FILENO, text);
  return written ? written : prefixed("cannot print", written.error());
}

void exit_unless(const Status& printed) {
  if (!printed) {
    say("gpuadmit: " + printed.error().message);
    _exit(kError);
  }
}

}  // namespace

void print(std::string_view text) { exit_unless(try_print(text)); }

void say(std::string_view line) { std::ignore = os::write_all(STDERR_FILENO, cat(line, "\n")); }

void write_in_passing(std::string text) {
  std::packaged_task<void()> write(
      [text = std::move(text)] { std::ignore = os::write_all(STDERR_FILENO, text); });
  const std::future<void> written = write.get_future();
  std::thread(std::move(write)).detach();
  written.wait_for(std::chrono::milliseconds(250));
}

void Console::show(const google::protobuf::Message& message, std::string_view text) const {
  exit_unless(try_show(message, text));
}

Status Console::try_show(const google::protobuf::Message& message, std::string_view text) const {
  return try_print(json ? to_json(message) + "\n" : text);
}

void Console::fail(int exit_status, const std::string& message) const {
  say("gpuadmit: " + message);
  ErrorOutput output;
  output.mutable_error()->set_exit_status(static_cast<std::uint32_t>(exit_status));
  output.mutable_error()->set_message(message);
  show(output, "");
}

int Console::refuse(const google::protobuf::Message& response, const v1::Refusal& refusal,
                    std::string_view hint) const {
  show(response, "");
  if (!json) {
    const std::string text =
        cat("refused: ", printable(refusal.message()), refusal.waiting_can_help() ? hint : "", "\n",
            refusal.reason() == v1::Refusal::QUOTA ? "" : refusal.arithmetic());
    say(trim(text));
  }
  if (refusal.waiting_can_help()) {
    return kRefusedForNow;
  }
  return refusal.reason() == v1::Refusal::GRANT_ENDED ? kError : kNeverFits;
}

Result<v1::GetStatusResponse> Console::fresh_status(const std::stop_token& stop) {
  v1::GetStatusRequest request;
  request.set_fresh(true);
  return daemon.call(request, {stop});
}

}  // namespace gpuadmit::cli
