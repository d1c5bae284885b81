// Gives a command its connection to the daemon, and prints its result as text or JSON.
#pragma once

#include <string>
#include <vector>

#include "client/connection.h"

namespace gpuadmit::cli {

// Results go to stdout. Progress, warnings and errors go to stderr.
void print(std::string_view text);
void say(std::string_view line);
// For one who holds a grant, and so must go on if nobody reads stderr. It waits only a moment, and
// the text is written whenever that is possible.
void write_in_passing(std::string text);
inline void say_in_passing(const std::string& line) { write_in_passing(line + "\n"); }

class Console {
 public:
  Console(const std::string& socket, bool as_json) : daemon(socket), json(as_json) {}

  // Prints the message with --json, and otherwise the text.
  void show(const google::protobuf::Message& message, std::string_view text) const;
  // The same, but it returns if stdout cannot be written.
  Status try_show(const google::protobuf::Message& message, std::string_view text) const;
  void fail(int exit_status, const std::string& message) const;
  // Shows a response that holds this refusal, and returns the exit status.
  [[nodiscard]] int refuse(const google::protobuf::Message& response, const v1::Refusal& refusal,
                           std::string_view hint = "") const;

  // After a new sample.
  Result<v1::GetStatusResponse> fresh_status(const std::stop_token& stop = {});
  // Every page of a list.
  template <class Request>
  auto list(Request request, const detail::CallOptions& options = {}) {
    auto all = daemon.call(request, options);
    while (all && !all->next_page_token().empty()) {
      request.set_page_token(all->next_page_token());
      all->clear_next_page_token();
      auto page = daemon.call(request, options);
      if (!page) {
        return page;
      }
      all->MergeFrom(*page);
    }
    return all;
  }

  detail::Connection daemon;
  const bool json;
};

}  // namespace gpuadmit::cli
