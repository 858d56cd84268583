// The socket to the Python package, whose side is in planetrace/tables/_decoder.py.
//
// Python sends requests, one a line. It gets back messages:
//
//   u32 size of the JSON, little-endian | a JSON object | the buffers whose sizes that lists
//
// Each buffer is padded to a multiple of 8 bytes, so that Arrow can use it where it lies.
#pragma once

#include <rapidjson/stringbuffer.h>
#include <rapidjson/writer.h>

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"

namespace planetrace::tables {

// A JSON object that is being written.
class Message {
 public:
  Message() { writer_.StartObject(); }

  void Add(const char* key, absl::string_view text);
  void Add(const char* key, int64_t number);
  void Add(const char* key, const std::vector<std::string>& texts);
  void Add(const char* key, const std::vector<int64_t>& numbers);

  absl::string_view Finish();

 private:
  void WriteText(absl::string_view text);

  rapidjson::StringBuffer json_;
  rapidjson::Writer<rapidjson::StringBuffer> writer_{json_};
};

class Channel {
 public:
  explicit Channel(int socket) : socket_(socket) {}

  // From now on, the program ends as by SIGPIPE as soon as the other side has gone. It then leaves
  // no scratch files, even if Python was killed in the middle of a long import.
  void EndWithPeer() const;

  // Empty once the other side has gone.
  std::optional<std::string> ReadLine() const;

  // A failure is kept for `status`.
  void Send(Message& message, std::span<const absl::string_view> buffers = {});
  const absl::Status& status() const { return status_; }

 private:
  void Write(absl::string_view data);

  int socket_;
  absl::Status status_;
};

}  // namespace planetrace::tables
