// The messages of objects.proto as JSON, and the quantities in them.
#pragma once

#include "client/kubernetes/objects.pb.h"
#include "core/base/check.h"
#include "core/base/units.h"

namespace gpuadmit::kubernetes {

inline constexpr const char* kDriver = "gpuadmit";
inline constexpr const char* kTurnOnSharing =
    "turn on the feature gate DRAConsumableCapacity in the API server, the scheduler and the "
    "kubelet";

std::string to_json(const google::protobuf::Message& message);
// Unknown keys are passed over.
Status parse_json(const std::string& text, google::protobuf::Message& message);

template <class Message>
Result<Message> from_json(const Result<std::string>& text) {
  GPUADMIT_TRY(text);
  Message message;
  GPUADMIT_TRY(parse_json(*text, message));
  return message;
}

// Whether it could name a node, a namespace or a claim, and so is safe in a URL.
bool is_object_name(std::string_view text);
// Whether it could be an object's UID, and so is safe as the name of a file or a CDI device.
bool is_uid(std::string_view text);
// A whole number as the API server writes it: "10Gi", "1k", "12e6" or "7".
std::optional<Bytes> parse_quantity(std::string_view text);

}  // namespace gpuadmit::kubernetes
