#include "client/serve/http/body.h"

#include <rapidjson/error/en.h>
#include <rapidjson/memorystream.h>
#include <rapidjson/reader.h>

#include <cstring>
#include <optional>

#include "client/serve/http/hop_fields.h"
#include "core/base/text.h"

namespace gpuadmit::serve {
namespace {

Problem no_model(std::string_view why) {
  return {400, "no_model", cat(why, ". Name a model there, or use /models/NAME/v1/...")};
}

// Keeps nothing of the document but the model. Every body is read, so this is RapidJSON's reader,
// which is several times as fast as that of the library which writes our JSON.
class ModelFinder : public rapidjson::BaseReaderHandler<rapidjson::UTF8<>, ModelFinder> {
 public:
  bool Default() {
    is_next_ = false;
    return true;
  }
  bool String(const char* text, std::size_t size, bool /*copy*/) {
    if (is_next_) {
      model.emplace(text, size);
    }
    return Default();
  }
  bool RawNumber(const char* /*text*/, std::size_t /*size*/, bool /*copy*/) { return Default(); }
  bool Key(const char* text, std::size_t size, bool /*copy*/) {
    is_next_ = depth_ == 1 && std::string_view(text, size) == "model";
    if (is_next_) {
      model.reset();
    }
    return true;
  }
  bool StartObject() { return Default() && ++depth_ <= kDeepestJson; }
  bool StartArray() { return StartObject(); }
  bool EndObject(std::size_t /*size*/) { return depth_-- > 0; }
  bool EndArray(std::size_t size) { return EndObject(size); }

  std::optional<std::string> model;

 private:
  std::size_t depth_ = 0;
  bool is_next_ = false;
};

Result<std::string, Problem> model_in_json(std::string_view body) {
  body.remove_prefix(body.starts_with("\ufeff") ? 3 : 0);
  ModelFinder finder;
  rapidjson::MemoryStream stream(body.data(), body.size());
  // A number's value is of no use here, and version 1.1 can crash in working one out.
  // Python writes -Infinity, and its engines read it.
  constexpr unsigned kFlags =
      rapidjson::kParseNumbersAsStringsFlag | rapidjson::kParseNanAndInfFlag;
  rapidjson::ParseResult read = rapidjson::Reader().Parse<kFlags>(stream, finder);
  // The reader takes a NUL for the end.
  if (read && stream.Tell() < body.size()) {
    read.Set(rapidjson::kParseErrorDocumentRootNotSingular, stream.Tell());
  }
  if (read.Code() == rapidjson::kParseErrorTermination) {
    return Problem{400, "too_deep", cat("the body is nested more than ", kDeepestJson, " deep")};
  }
  if (read.IsError()) {
    return Problem{400, "bad_json",
                   cat("the body is not JSON, at byte ", read.Offset() + 1, ": ",
                       rapidjson::GetParseError_En(read.Code()))};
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
