#include "client/serve/http/body.h"

#include <cstring>
#include <nlohmann/json.hpp>
#include <optional>

#include "client/serve/http/hop_fields.h"
#include "core/base/text.h"

namespace gpuadmit::serve {
namespace {

using nlohmann::json;

Problem no_model(std::string_view why) {
  return {400, "no_model", cat(why, ". Name a model there, or use /models/NAME/v1/...")};
}

// Keeps nothing of the document but the model.
class ModelFinder : public json::json_sax_t {
 public:
  bool null() override { return other(); }
  bool boolean(bool /*value*/) override { return other(); }
  bool number_integer(json::number_integer_t /*value*/) override { return other(); }
  bool number_unsigned(json::number_unsigned_t /*value*/) override { return other(); }
  bool number_float(double /*value*/, const std::string& /*text*/) override { return other(); }
  bool binary(json::binary_t& /*value*/) override { return other(); }
  bool string(std::string& value) override {
    if (std::exchange(is_next_, false)) {
      model = std::move(value);
    }
    return true;
  }
  bool key(std::string& name) override {
    is_next_ = depth_ == 1 && name == "model";
    if (is_next_) {
      model.reset();
    }
    return true;
  }
  bool start_object(std::size_t /*size*/) override { return descend(); }
  bool start_array(std::size_t /*size*/) override { return descend(); }
  bool end_object() override { return depth_-- > 0; }
  bool end_array() override { return depth_-- > 0; }
  bool parse_error(std::size_t position, const std::string& /*token*/,
                   const json::exception& error) override {
    // The library's text goes on to repeat the body.
    const std::string_view text = error.what();
    const std::size_t cause = text.find(" - ");
    problem = {
        400, "bad_json",
        cat("the body is not JSON, at byte ", position,
            cause == std::string_view::npos
                ? ""
                : ": " + printable(
                             text.substr(cause + 3, text.find(';') - cause - 3).substr(0, 160)))};
    return false;
  }

  std::optional<std::string> model;
  std::optional<Problem> problem;

 private:
  bool other() {
    is_next_ = false;
    return true;
  }
  bool descend() {
    if (++depth_ > kDeepestJson) {
      problem = {400, "too_deep", cat("the body is nested more than ", kDeepestJson, " deep")};
    }
    return other() && !problem;
  }

  std::size_t depth_ = 0;
  bool is_next_ = false;
};

Result<std::string, Problem> model_in_json(std::string_view body) {
  ModelFinder finder;
  json::sax_parse(body, &finder);
  if (finder.problem) {
    return *finder.problem;
  }
  if (!finder.model) {
    return no_model("the body has no \"model\" that is a string");
  }
  return *std::move(finder.model);
}

// Of a field's value such as `form-data; name="model"`.
std::string parameter(std::string_view value, const char* name) {
  value.remove_prefix(std::min(value.find(';'), value.size()));
  for (const auto& [key, text] : http::param_list({value.data(), value.size()})) {
    if (boost::beast::iequals(key, name)) {
      return std::string(text);
    }
  }
  return "";
}

// In linear time, whatever the body holds.
std::size_t find_in(std::string_view body, std::string_view part) {
  const void* found = memmem(body.data(), body.size(), part.data(), part.size());
  return found == nullptr ? std::string_view::npos
                          : static_cast<std::size_t>(static_cast<const char*>(found) - body.data());
}

bool is_model_part(std::string_view head) {
  for (const std::string_view line : split(head, "\r\n")) {
    if (lowercase(line.substr(0, 20)) == "content-disposition:") {
      return parameter(line, "name") == "model";
    }
  }
  return false;
}

Result<std::string, Problem> model_in_form(std::string_view content_type, std::string_view body) {
  constexpr std::size_t kMostParts = 1000;
  constexpr std::size_t kLongestPartHead = 8 * kKiB;
  const std::string boundary = parameter(content_type, "boundary");
  const std::string delimiter = "\r\n--" + boundary;
  const auto broken = [](std::string_view why) {
    return Problem{400, "bad_form", cat("the multipart body ", why)};
  };
  const std::size_t first =
      boundary.empty() ? std::string_view::npos : find_in(body, delimiter.substr(2));
  if (first == std::string_view::npos) {
    return broken("does not have the boundary that its Content-Type must name");
  }
  std::optional<std::string_view> model;
  body.remove_prefix(first + delimiter.size() - 2);
  for (std::size_t parts = 1; !body.starts_with("--"); ++parts) {
    const std::size_t end = find_in(body, delimiter);
    if (end == std::string_view::npos || parts > kMostParts) {
      return broken(parts > kMostParts ? cat("has more than ", kMostParts, " parts")
                                       : "ends before its last boundary");
    }
    const std::string_view part = body.substr(0, end);
    const std::size_t gap = part.substr(0, kLongestPartHead).find("\r\n\r\n");
    if (gap != std::string_view::npos && is_model_part(part.substr(0, gap))) {
      model = part.substr(gap + 4);
    }
    body.remove_prefix(end + delimiter.size());
  }
  if (!model) {
    return no_model("the form has no part \"model\"");
  }
  return std::string(*model);
}

}  // namespace

Result<std::string, Problem> model_in_body(std::string_view content_type, std::string_view body) {
  if (body.empty()) {
    return no_model("the request has neither a body nor ?model=");
  }
  // Whatever else it claims to be: curl -d calls JSON a form.
  constexpr boost::beast::string_view kForm("multipart/form-data", 19);
  const bool is_form = boost::beast::iequals(
      {content_type.data(), std::min(content_type.size(), kForm.size())}, kForm);
  return is_form ? model_in_form(content_type, body) : model_in_json(body);
}

}  // namespace gpuadmit::serve
