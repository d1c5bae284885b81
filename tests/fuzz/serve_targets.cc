// The targets for what `gpuadmit serve` reads: its files, requests, and the engines' replies.
#include <nlohmann/json.hpp>

#include "client/serve/http/body.h"
#include "client/serve/http/reply_relay.h"
#include "client/serve/http/route.h"
#include "client/serve/settings/settings.h"
#include "core/base/check.h"
#include "tests/fuzz/targets.h"

namespace gpuadmit::fuzz {
namespace {

bool models(std::string_view text) {
  const Result<serve::Settings> settings = serve::parse_settings("file", text, shipped_table());
  for (const serve::ModelSettings& model : settings ? settings->models : serve::Settings().models) {
    check_message(model.name);
    invariant(model.start.bytes() > 0 && model.start.ready_path().starts_with('/') &&
                  model.name.find_first_of("\"\\ ") == std::string::npos,
              "a model can be started, and named in a metric");
  }
  return accepted(settings);
}

bool keys(std::string_view text) {
  const Result<cli::Argv> read = serve::parse_keys("file", text);
  for (const std::string& key : read ? *read : cli::Argv()) {
    check_message(key);
  }
  return accepted(read);
}

// Feeds the text in pieces of at most `step` bytes.
std::optional<serve::Request> read_request(std::string_view text, std::size_t step) {
  serve::RequestReader reader;
  reader.reset(kKiB);
  serve::Request request;
  for (std::string input;;) {
    const auto progress = reader.read(input, request);
    if (accepted(progress) && *progress == serve::RequestReader::Progress::kWhole) {
      return request;
    }
    if (!progress || (*progress == serve::RequestReader::Progress::kNeedsMore && text.empty())) {
      return std::nullopt;
    }
    input += text.substr(0, step);
    text.remove_prefix(std::min(step, text.size()));
  }
}

bool request(std::string_view text) {
  const auto whole = read_request(text, text.size());
  const auto slow = read_request(text, 3);
  if (whole) {
    const std::string head = whole->head(whole->target, true);
    invariant(head.find("\r\n\r\n") == head.size() - 4, "the engine sees one head");
    const auto again = read_request(head + whole->body, kKiB);
    invariant(again && again->target == whole->target && again->body == whole->body,
              "the engine reads the same request");
    invariant(!slow || slow->body == whole->body, "it does not matter how the bytes arrive");
  }
  return whole.has_value();
}

std::optional<std::string> relayed(std::string_view text, std::size_t step) {
  const serve::Request request{.method = "POST", .keeps_alive = true};
  serve::ReplyRelay relay(request);
  std::string output;
  for (std::string input; !text.empty(); text.remove_prefix(std::min(step, text.size()))) {
    input += text.substr(0, step);
    const auto progress = relay.relay(input, output);
    if (!accepted(progress) || *progress == serve::ReplyRelay::Progress::kWhole) {
      return progress ? std::optional(output) : std::nullopt;
    }
  }
  return relay.finish(output) ? std::optional(output) : std::nullopt;
}

bool reply(std::string_view text) {
  const auto output = relayed(text, 7);
  invariant(!output || relayed(*output, kKiB), "what the client gets is a whole reply");
  return output.has_value();
}

bool route(std::string_view text) {
  const auto found = serve::find_route(
      text, [](std::string_view name) { return name == "a" || name == "org/a"; }, {"/sleep"});
  if (found && found->kind == serve::Route::Kind::kEngine) {
    const std::string path = found->target.substr(0, found->target.find('?')) + "/";
    invariant(path.starts_with('/') && !path.ends_with("/sleep/") && !cli::contains(path, "/../"),
              "no private route is reached");
  }
  return accepted(found);
}

bool json_body(std::string_view text) {
  const auto model = serve::model_in_body("", text);
  const auto other = nlohmann::json::parse(text, nullptr, false);
  invariant(!model || other.is_discarded() || other.at("model") == *model,
            "it is the model that the engine will see");
  return accepted(model);
}

// The first line is the Content-Type's parameters.
bool form_body(std::string_view text) {
  const std::string type = cat("multipart/form-data", text.substr(0, text.find('\n')));
  const auto model = serve::model_in_body(type, text.substr(text.find('\n') + 1));
  invariant(!model || cli::contains(text, cat("\r\n\r\n", *model, "\r\n--")), "it is a whole part");
  return accepted(model);
}

}  // namespace

std::vector<Target> serve_targets() {
  return {
      {"models",
       models,
       {"listen = '[::1]:80'\nturn = '1m'\nmax_body = '1MiB'\n[models.'a.1']\nmem = '8GiB..9GiB'\n"
        "command = ['vllm', 'serve', 'm', '--port', '{port}']\nsleep = true\naliases = ['b']\n",
        "[models.a]\nmem = '1GiB'\ncommand = ['x']\nenv = {P = '{port}', N = 1}\ndevice = 0\n"
        "ready_path = '/up'\nengine = 'ollama'\npinned = true\n"}},
      {"keys", keys, {"\xef\xbb\xbf# all\r\nsk-one\n  two \n"}},
      {"request",
       request,
       {"POST /v1/x HTTP/1.1\r\nHost: h\r\nAuthorization: Bearer k\r\nContent-Length: 2\r\n\r\n{}",
        "POST /x HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n2;a=b\r\n{}\r\n0\r\nX: y\r\n\r\n",
        "GET /x HTTP/1.1\r\nConnection: upgrade, x\r\nX: 1\r\nUpgrade: websocket\r\n\r\n"}},
      {"reply",
       reply,
       {"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}",
        "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\n{}\r\n0\r\n\r\n",
        "HTTP/1.0 500 No\r\nConnection: close\r\n\r\ntext"}},
      {"route",
       route,
       {"/models/org/a/sleep/x?y=%2F", "/v1/a%2eb/.../slee?model=a", "/v1/models/org%2Fa"}},
      {"json_body", json_body, {R"({"a": [{"model": 1}, null, 2.5], "mod\u0065l": "m\n"})"}},
      {"form_body",
       form_body,
       {"; boundary=\"b\"\n--b\r\nContent-Disposition: form-data; name=\"f\"; filename=x\r\n\r\n-"
        "\r\n--b\r\ncontent-disposition: form-data; name=model\r\n\r\na\r\n--b--\r\n"}},
  };
}

}  // namespace gpuadmit::fuzz
