#include "client/serve/http/pages.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "client/serve/http/hop_fields.h"
#include "core/base/text.h"

// clang-format off
#include <boost/beast/http/status.hpp>
// clang-format on

namespace gpuadmit::serve {
namespace {

using Json = nlohmann::ordered_json;

std::string text_of_json(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n";
}

Json entry_of(const Model& model, std::int64_t created) {
  return {{"id", model.settings().name}, {"object", "model"},
          {"created", created},          {"owned_by", "gpuadmit"},
          {"state", model.state_name()}, {"aliases", model.settings().aliases}};
}

// A model's name has nothing that a label would need to escape.
class Metrics {
 public:
  explicit Metrics(const Pool& pool) : pool_(pool) {}

  void family(std::string_view name, std::string_view type, std::string_view help) {
    text += fmt::format("# HELP gpuadmit_serve_{0} {2}\n# TYPE gpuadmit_serve_{0} {1}\n", name,
                        type, help);
  }
  template <class Read>
  void samples(std::string_view name, std::string_view labels, Read read) {
    for (const Model* model : pool_.listed()) {
      text += fmt::format("gpuadmit_serve_{}{{model=\"{}\"{}}} {}\n", name, model->settings().name,
                          labels, read(*model));
    }
  }
  template <class Read>
  void plain(std::string_view name, std::string_view help, Read read) {
    family(name, name.ends_with("_total") ? "counter" : "gauge", help);
    samples(name, "", read);
  }

  std::string text;

 private:
  const Pool& pool_;
};

}  // namespace

std::string Page::text(const Request& request) const {
  return cat("HTTP/1.1 ", status, " ", text_of(http::obsolete_reason(http::int_to_status(status))),
             "\r\n", fields, "X-Content-Type-Options: nosniff\r\nContent-Length: ", body.size(),
             request.keeps_alive ? "" : "\r\nConnection: close", "\r\n\r\n",
             request.method == "HEAD" ? "" : body);
}

Page page_of(const Problem& problem) {
  const char* type = problem.status == 401  ? "authentication_error"
                     : problem.status < 500 ? "invalid_request_error"
                                            : "server_error";
  Page page{text_of_json({{"error",
                           {{"message", problem.message},
                            {"type", type},
                            {"param", nullptr},
                            {"code", problem.code}}}}),
            problem.status};
  if (problem.retry_after > Duration::zero()) {
    page.fields +=
        cat("Retry-After: ", std::chrono::ceil<std::chrono::seconds>(problem.retry_after).count(),
            "\r\n");
  }
  page.fields += problem.status == 401 ? "WWW-Authenticate: Bearer\r\n" : "";
  page.fields += problem.status == 405 ? "Allow: GET, HEAD\r\n" : "";
  return page;
}

Problem unknown_model(const Pool& pool, std::string_view name) {
  Argv names;
  for (const Model* model : pool.listed()) {
    names.push_back(model->settings().name);
    names.insert(names.end(), model->settings().aliases.begin(), model->settings().aliases.end());
  }
  return {404, "model_not_found",
          cat("there is no model ", quote(name), "; there are: ", join(names, ", "))};
}

Page health_page() { return {text_of_json({{"status", "ok"}})}; }

Page models_page(const Pool& pool, const Model* only, std::int64_t created) {
  if (only != nullptr) {
    return {text_of_json(entry_of(*only, created))};
  }
  Json entries = Json::array();
  for (const Model* model : pool.listed()) {
    entries.push_back(entry_of(*model, created));
  }
  return {text_of_json({{"object", "list"}, {"data", entries}})};
}

Page metrics_page(const Pool& pool, std::size_t connections) {
  Metrics out(pool);
  out.plain("requests_total", "Requests for the model.",
            [](const Model& one) { return one.counts().requests; });
  out.plain("requests_unloaded_total", "Those that found it not loaded.",
            [](const Model& one) { return one.counts().found_unloaded; });
  out.plain("requests_turned_away_total", "Those that never reached its engine.",
            [](const Model& one) { return one.counts().turned_away; });
  out.plain("requests_in_flight", "Requests that its engine has now.",
            [](const Model& one) { return one.in_flight(); });
  out.plain("requests_waiting", "Requests that wait for it.",
            [](const Model& one) { return one.queued(); });
  out.plain("cold_starts_total", "Starts of its engine.",
            [](const Model& one) { return one.counts().starts.begun; });
  out.plain("wakes_total", "Wakes from sleep.",
            [](const Model& one) { return one.counts().wakes.begun; });
  out.plain("failures_total", "Failed starts and crashes of its engine.",
            [](const Model& one) { return one.counts().failures; });
  out.family("load_seconds", "summary", "Time from having the memory to being ready.");
  for (const auto& [kind, member] :
       {std::pair("start", &Model::Counts::starts), std::pair("wake", &Model::Counts::wakes)}) {
    const std::string label = cat(",kind=\"", kind, "\"");
    out.samples("load_seconds_sum", label,
                [loads = member](const Model& one) { return (one.counts().*loads).time.count(); });
    out.samples("load_seconds_count", label,
                [loads = member](const Model& one) { return (one.counts().*loads).done; });
  }
  out.family("model_state", "gauge", "1 for the model's present state.");
  for (const std::string_view state :
       {"stopped", "waiting", "loading", "ready", "unloading", "asleep", "failed"}) {
    out.samples("model_state", cat(",state=\"", state, "\""),
                [state](const Model& one) { return one.state_name() == state ? 1 : 0; });
  }
  out.family("connections", "gauge", "Open connections of clients.");
  return {cat(out.text, "gpuadmit_serve_connections ", connections, "\n"), 200,
          "Content-Type: text/plain; version=0.0.4; charset=utf-8\r\n"};
}

}  // namespace gpuadmit::serve
