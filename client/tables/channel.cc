#include "client/tables/channel.h"

#include <poll.h>
#include <unistd.h>

#include <bit>
#include <csignal>
#include <thread>

#include "proto/base/status.h"
#include "proto/base/text.h"

namespace planetrace::tables {

static_assert(std::endian::native == std::endian::little);

void Message::WriteText(absl::string_view text) {
  const std::string valid = ValidUtf8(text);
  writer_.String(valid.data(), static_cast<rapidjson::SizeType>(valid.size()));
}

void Message::Add(const char* key, absl::string_view text) {
  writer_.Key(key);
  WriteText(text);
}

void Message::Add(const char* key, int64_t number) {
  writer_.Key(key);
  writer_.Int64(number);
}

void Message::Add(const char* key, const std::vector<std::string>& texts) {
  writer_.Key(key);
  writer_.StartArray();
  for (const std::string& text : texts) WriteText(text);
  writer_.EndArray();
}

void Message::Add(const char* key, const std::vector<int64_t>& numbers) {
  writer_.Key(key);
  writer_.StartArray();
  for (const int64_t number : numbers) writer_.Int64(number);
  writer_.EndArray();
}

absl::string_view Message::Finish() {
  writer_.EndObject();
  return {json_.GetString(), json_.GetSize()};
}

void Channel::EndWithPeer() const {
  std::thread([socket = socket_] {
    pollfd watched{.fd = socket, .events = POLLHUP};
    while (poll(&watched, 1, -1) < 0) {
      if (errno != EINTR) return;
    }
    kill(getpid(), SIGPIPE);
  }).detach();
}

std::optional<std::string> Channel::ReadLine() const {
  std::string line;
  while (true) {
    char byte = 0;
    const ssize_t count = read(socket_, &byte, 1);
    if (count < 0 && errno == EINTR) continue;
    if (count != 1) return std::nullopt;
    if (byte == '\n') return line;
    line += byte;
  }
}

void Channel::Send(Message& message, std::span<const absl::string_view> buffers) {
  constexpr char kPadding[8] = {};
  std::vector<int64_t> sizes;
  sizes.reserve(buffers.size());
  for (const absl::string_view buffer : buffers) sizes.push_back(std::ssize(buffer));
  message.Add("buffers", sizes);
  const absl::string_view json = message.Finish();
  const auto size = static_cast<uint32_t>(json.size());
  Write({reinterpret_cast<const char*>(&size), sizeof size});
  Write(json);
  for (const absl::string_view buffer : buffers) {
    Write(buffer);
    Write({kPadding, -buffer.size() % sizeof kPadding});
  }
}

void Channel::Write(absl::string_view data) {
  while (!data.empty() && status_.ok()) {
    const ssize_t count = write(socket_, data.data(), data.size());
    if (count >= 0) {
      data.remove_prefix(count);
    } else if (errno != EINTR) {
      status_ = ErrnoError("cannot send the tables");
    }
  }
}

}  // namespace planetrace::tables
