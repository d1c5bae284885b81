#include "client/serve/http/route.h"

#include <algorithm>

#include "client/serve/settings/settings.h"
#include "core/base/text.h"

namespace gpuadmit::serve {
namespace {

using Kind = Route::Kind;

// A percent sign without two digits stands for itself, as it does for the engines.
std::string decoded(std::string_view text) {
  std::string plain;
  for (std::size_t at = 0; at < text.size(); ++at) {
    const auto byte = text[at] == '%' && at + 2 < text.size()
                          ? parse_integer<unsigned char>(text.substr(at + 1, 2), 16)
                          : std::nullopt;
    plain += byte ? static_cast<char>(*byte) : text[at];
    at += byte ? 2U : 0U;
  }
  return plain;
}

std::string_view path_of(std::string_view target) { return target.substr(0, target.find('?')); }

// As "/a/b": decoded, in lower case and with single slashes, since some engine may read it so.
std::string normalized_path(std::string_view target) {
  std::string plain;
  for (const char letter : "/" + lowercase(decoded(path_of(target)))) {
    if (letter != '/' && letter != '\\') {
      plain += letter;
    } else if (!plain.ends_with('/')) {
      plain += '/';
    }
  }
  return plain.substr(0, plain.size() - (plain.ends_with('/') ? 1 : 0));
}

bool is_unsafe(std::string_view target) {
  const std::string path = normalized_path(target) + "/";
  return !target.starts_with('/') || cli::contains(target, "#") || cli::contains(path, "/./") ||
         cli::contains(path, "/../") ||
         std::ranges::any_of(path, [](unsigned char one) { return one < ' ' || one == 0x7f; });
}

std::string model_in_query(std::string_view target) {
  std::string model;
  if (const std::size_t mark = target.find('?'); mark != std::string_view::npos) {
    for (const std::string_view pair : split(target.substr(mark + 1), "&")) {
      model = pair.starts_with("model=") ? decoded(pair.substr(6)) : model;
    }
  }
  return model;
}

// `rest` is "NAME/ROUTE?QUERY".
Route route_by_name(std::string_view rest, const std::function<bool(std::string_view)>& is_model) {
  const std::string_view path = path_of(rest);
  std::size_t length = std::min(path.find('/'), path.size());
  for (std::size_t end = length; end < path.size() && end <= 3 * kLongestName;) {
    end = std::min(path.find('/', end + 1), path.size());
    length = is_model(decoded(path.substr(0, end))) ? end : length;
  }
  return {Kind::kEngine, decoded(path.substr(0, length)),
          cat(length == path.size() ? "/" : "", rest.substr(length))};
}

}  // namespace

Result<Route, Problem> find_route(std::string_view target,
                                  const std::function<bool(std::string_view)>& is_model,
                                  const std::vector<std::string>& private_paths) {
  if (is_unsafe(target)) {
    return Problem{
        400, "bad_path",
        cat(quote(target), " must begin with /, and may have no . or .. as a part, no # ",
            "and no control character")};
  }
  const std::string_view path = path_of(target);
  if (path == "/health" || path == "/metrics") {
    return Route{path == "/health" ? Kind::kHealth : Kind::kMetrics};
  }
  if (path == "/v1/models" || path == "/v1/models/") {
    return Route{Kind::kAllModels};
  }
  if (constexpr std::string_view kOne = "/v1/models/"; path.starts_with(kOne)) {
    return Route{Kind::kOneModel, decoded(path.substr(kOne.size()))};
  }
  Route route;
  if (path.starts_with("/v1/")) {
    route = {Kind::kEngine, model_in_query(target), std::string(target)};
  } else if (constexpr std::string_view kNamed = "/models/"; path.starts_with(kNamed)) {
    route = route_by_name(target.substr(kNamed.size()), is_model);
    route.is_named = true;
  } else {
    return Problem{404, "unknown_route",
                   cat("there is no route ", quote(path), "; there are /v1/..., /models/NAME/..., ",
                       "/health and /metrics")};
  }
  // An engine may have a prefix of its own before its routes.
  const std::string plain = normalized_path(route.target);
  for (const std::string& closed : private_paths) {
    if (plain.ends_with(closed)) {
      return Problem{403, "private_route",
                     cat(closed, " is not forwarded: an engine must sleep and wake only when its ",
                         "memory is accounted for")};
    }
  }
  return route;
}

}  // namespace gpuadmit::serve
