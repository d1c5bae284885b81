#include "proto/json.h"

#include <google/protobuf/descriptor.h>
#include <google/protobuf/message.h>

#include <nlohmann/json.hpp>

namespace gpuadmit {
namespace {

using Field = google::protobuf::FieldDescriptor;
using Json = nlohmann::ordered_json;
using google::protobuf::Message;

Json object(const Message& message);

// `i` is negative for a field that is not repeated.
Json value(const Message& m, const Field* f, int i) {
  const google::protobuf::Reflection& r = *m.GetReflection();
  switch (f->cpp_type()) {
    case Field::CPPTYPE_INT32:
      return i < 0 ? r.GetInt32(m, f) : r.GetRepeatedInt32(m, f, i);
    case Field::CPPTYPE_INT64:
      return i < 0 ? r.GetInt64(m, f) : r.GetRepeatedInt64(m, f, i);
    case Field::CPPTYPE_UINT32:
      return i < 0 ? r.GetUInt32(m, f) : r.GetRepeatedUInt32(m, f, i);
    case Field::CPPTYPE_UINT64:
      return i < 0 ? r.GetUInt64(m, f) : r.GetRepeatedUInt64(m, f, i);
    case Field::CPPTYPE_DOUBLE:
      return i < 0 ? r.GetDouble(m, f) : r.GetRepeatedDouble(m, f, i);
    case Field::CPPTYPE_FLOAT:
      return i < 0 ? r.GetFloat(m, f) : r.GetRepeatedFloat(m, f, i);
    case Field::CPPTYPE_BOOL:
      return i < 0 ? r.GetBool(m, f) : r.GetRepeatedBool(m, f, i);
    case Field::CPPTYPE_ENUM:
      return std::string((i < 0 ? r.GetEnum(m, f) : r.GetRepeatedEnum(m, f, i))->name());
    case Field::CPPTYPE_STRING:
      return i < 0 ? r.GetString(m, f) : r.GetRepeatedString(m, f, i);
    case Field::CPPTYPE_MESSAGE:
      return object(i < 0 ? r.GetMessage(m, f) : r.GetRepeatedMessage(m, f, i));
  }
  return nullptr;
}

Json object(const Message& message) {
  const google::protobuf::Reflection& reflection = *message.GetReflection();
  Json json = Json::object();
  for (int index = 0; index < message.GetDescriptor()->field_count(); ++index) {
    const Field* field = message.GetDescriptor()->field(index);
    const std::string name(field->name());
    if (name == "next_page_token") {
      continue;
    }
    if (field->is_map()) {
      std::map<std::string, Json> sorted;
      for (int i = 0; i < reflection.FieldSize(message, field); ++i) {
        Json entry = value(message, field, i);
        sorted[entry["key"].get<std::string>()] = entry["value"];
      }
      json[name] = sorted;
    } else if (field->is_repeated()) {
      Json& items = json[name] = Json::array();
      for (int i = 0; i < reflection.FieldSize(message, field); ++i) {
        items.push_back(value(message, field, i));
      }
    } else if (!field->has_presence() || reflection.HasField(message, field)) {
      json[name] = value(message, field, -1);
    } else if (field->real_containing_oneof() == nullptr) {
      json[name] = nullptr;
    }
  }
  return json;
}

}  // namespace

std::string to_json(const Message& message, bool one_line) {
  return object(message).dump(one_line ? -1 : 2, ' ', true, Json::error_handler_t::replace);
}

}  // namespace gpuadmit
