#include "client/requests.h"

#include <google/protobuf/unknown_field_set.h>

#include "core/base/check.h"
#include "proto/convert.h"

namespace gpuadmit::detail {

// The library has no reflection, so the fields are set by number through the wire format.
Result<v1::AcquireRequest> to_api(const std::vector<RequestField>& fields) {
  google::protobuf::UnknownFieldSet encoded;
  for (const auto& [number, name, value] : fields) {
    std::vector<std::string> texts;
    if (const auto* integer = std::get_if<std::uint64_t>(&value)) {
      encoded.AddVarint(number, *integer);
    } else if (const auto* duration = std::get_if<Duration>(&value)) {
      if (*duration < Duration::zero()) {
        return invalid(name, ": must not be negative");
      }
      encoded.AddVarint(number, static_cast<std::uint64_t>(duration->count()));
    } else if (const auto* capability = std::get_if<Capability>(&value)) {
      texts = {format_capability(*capability)};
    } else if (const auto* one = std::get_if<std::string>(&value)) {
      texts = {*one};
    } else if (const auto* several = std::get_if<std::vector<std::string>>(&value)) {
      texts = *several;
    }
    for (const std::string& text : texts) {
      if (!is_utf8(text)) {
        return invalid(name, ": must be UTF-8");
      }
      encoded.AddLengthDelimited(number, text);
    }
  }
  std::string wire;
  v1::AcquireRequest request;
  invariant(encoded.SerializeToString(&wire) && request.ParseFromString(wire), "a request parses");
  return request;
}

Ending ending_of(const v1::Refusal& refusal) {
  return refusal.has_ending() ? from_api(refusal.ending()) : Ending{.message = refusal.message()};
}

Failure refused(const v1::Refusal& refusal) {
  const std::string& arithmetic = refusal.arithmetic();
  Failure refused(failure(ErrorCode::kRefused, "refused: ", refusal.message(),
                          arithmetic.empty() ? "" : "\n",
                          arithmetic.substr(0, arithmetic.size() - 1)));
  refused.refusal = from_api(refusal);
  return refused;
}

}  // namespace gpuadmit::detail
