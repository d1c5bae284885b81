#include "client/kubernetes/objects.h"

#include <google/protobuf/util/json_util.h>

namespace gpuadmit::kubernetes {

std::string to_json(const google::protobuf::Message& message) {
  std::string text;
  invariant(google::protobuf::util::MessageToJsonString(message, &text).ok(), "it has a JSON form");
  return text;
}

Status parse_json(const std::string& text, google::protobuf::Message& message) {
  google::protobuf::util::JsonParseOptions options;
  options.ignore_unknown_fields = true;
  if (!google::protobuf::util::JsonStringToMessage(text, &message, options).ok()) {
    return invalid(quote(text), " is not the JSON of a ", message.GetDescriptor()->name());
  }
  return Done{};
}

bool is_object_name(std::string_view text) {
  return !text.empty() && text.size() <= 253 && !text.starts_with('.') &&
         text.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-.") == std::string_view::npos;
}

bool is_uid(std::string_view text) {
  return is_object_name(text) && text.size() <= 40 && text.find('.') == std::string_view::npos;
}

std::optional<Bytes> parse_quantity(std::string_view text) {
  const std::size_t digits = std::min(text.size(), text.find_first_not_of("0123456789"));
  const std::string_view suffix = text.substr(digits);
  const bool is_binary = suffix.size() == 2 && suffix[1] == 'i';
  const std::string_view units = is_binary ? "KMGTPE" : "kMGTPE";
  Bytes base = is_binary ? 1024 : 1000;
  std::optional<std::uint8_t> power;
  if (suffix.empty()) {
    power = 0;
  } else if (suffix[0] == 'e') {
    base = 10;
    power = parse_integer<std::uint8_t>(suffix.substr(1));
  } else if ((is_binary || suffix.size() == 1) && units.find(suffix[0]) < units.size()) {
    power = units.find(suffix[0]) + 1;
  }
  const std::optional<Bytes> number = parse_integer<Bytes>(text.substr(0, digits));
  if (!number || !power) {
    return std::nullopt;
  }
  Bytes value = *number;
  for (unsigned step = 0; step < *power; ++step) {
    value = saturating_mul(value, base);
  }
  return value;
}

}  // namespace gpuadmit::kubernetes
