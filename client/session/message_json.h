// Protobuf's JSON mapping, for the messages of session.proto: those with numbers, text, booleans,
// other such messages, lists, and maps by text. Protobuf's own code converts by way of the binary
// form, and takes seconds for a session of 10,000 processes.
#pragma once

#include <google/protobuf/message.h>

#include <string>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"

namespace planetrace {

// Indented, with the fields' own names, and also with the fields that hold their default.
std::string ToJson(const google::protobuf::Message& message);

// Keys that `message` does not know are ignored. The error names the place or the key.
absl::Status FromJson(absl::string_view json, google::protobuf::Message& message);

}  // namespace planetrace
