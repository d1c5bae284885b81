// An API message as the JSON that the programs print.
#pragma once

#include <string>

namespace google::protobuf {
class Message;
}

namespace gpuadmit {

// Unlike protobuf's own mapping: keys are the fields' names, 64-bit integers are numbers, every
// field is there (null where absent) but for the other arms of a oneof and page tokens, and the
// text is ASCII, so that no label can steer a terminal.
std::string to_json(const google::protobuf::Message& message, bool one_line = false);

}  // namespace gpuadmit
