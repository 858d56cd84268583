#include "client/discovery/port_forward_protocol.h"

#include <rapidjson/document.h>

#include <algorithm>

#include "absl/random/random.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "proto/base/text.h"
#include "re2/re2.h"

namespace planetrace {
namespace {

enum Opcode : uint8_t { kContinuation = 0, kBinary = 2, kClose = 8, kPing = 9, kPong = 10 };
enum PortChannel : uint8_t { kDataChannel = 0, kErrorChannel = 1 };

constexpr uint8_t kLastFrameBit = 0x80;  // Of a frame's first byte.
constexpr uint8_t kOpcodeBits = 0x0f;
constexpr uint8_t kMaskedBit = 0x80;  // Of its second byte, whose other bits are the size or these:
constexpr uint8_t kSizeIn2Bytes = 126;
constexpr uint8_t kSizeIn8Bytes = 127;

constexpr size_t kMaxFrameBytes = 4 << 20;  // Container runtimes send 32 KiB.
constexpr size_t kMaxHttpAnswerBytes = 64 << 10;
constexpr size_t kMaxForwardErrorBytes = 2000;
constexpr absl::string_view kHeadersEnd = "\r\n\r\n";

// Unlike RandomBytes, this opens no file, so it is cheap enough for every frame.
std::string FreshBytes(size_t count) {
  static thread_local absl::BitGen random;
  std::string bytes(count, '\0');
  for (char& byte : bytes) byte = static_cast<char>(random());
  return bytes;
}

// A client must mask what it sends.
std::string MaskedFrame(Opcode opcode, absl::string_view payload) {
  std::string frame(1, static_cast<char>(kLastFrameBit | opcode));
  const uint64_t size = payload.size();
  int size_bytes = 0;
  if (size < kSizeIn2Bytes) {
    frame += static_cast<char>(kMaskedBit | size);
  } else {
    size_bytes = size <= UINT16_MAX ? 2 : 8;
    frame += static_cast<char>(kMaskedBit | (size_bytes == 2 ? kSizeIn2Bytes : kSizeIn8Bytes));
  }
  while (size_bytes-- > 0) frame += static_cast<char>(size >> (8 * size_bytes));
  const std::string mask = FreshBytes(4);
  frame += mask;
  for (size_t i = 0; i < size; ++i) frame += static_cast<char>(payload[i] ^ mask[i % 4]);
  return frame;
}

// The API server refuses with a Status object. kubectl and proxies on the way use plain text.
std::string ReasonOfRefusal(absl::string_view answer) {
  const size_t headers_end = answer.find(kHeadersEnd);
  const std::string body(headers_end == answer.npos ? "" : answer.substr(headers_end));
  // Looking for the brace also skips the size that a chunked body begins with.
  if (const size_t brace = body.find('{'); brace != body.npos) {
    rapidjson::Document status;
    status.Parse<rapidjson::kParseIterativeFlag | rapidjson::kParseStopWhenDoneFlag>(&body[brace]);
    if (status.IsObject() && status.HasMember("message") && status["message"].IsString()) {
      return status["message"].GetString();
    }
  }
  std::string reason = absl::StrCat(answer.substr(0, answer.find('\r')), " ", body);
  std::ranges::replace_if(reason, absl::ascii_isspace, ' ');
  absl::RemoveExtraAsciiWhitespace(&reason);
  return reason.empty() ? "kubectl proxy closed the connection" : reason;
}

}  // namespace

std::string PortForwardRequest(const std::string& kube_namespace, const std::string& pod,
                               int port) {
  return absl::StrCat("GET /api/v1/namespaces/", kube_namespace, "/pods/", pod,
                      "/portforward?ports=", port,
                      " HTTP/1.1\r\n"
                      "Host: localhost\r\n"
                      "User-Agent: planetrace/" PLANETRACE_VERSION
                      "\r\n"
                      "Connection: Upgrade\r\n"
                      "Upgrade: websocket\r\n"
                      "Sec-WebSocket-Version: 13\r\n"
                      "Sec-WebSocket-Protocol: v4.channel.k8s.io\r\n"
                      "Sec-WebSocket-Key: ",
                      absl::Base64Escape(FreshBytes(16)), kHeadersEnd);
}

std::string PortForwardFrame(absl::string_view data) {
  return MaskedFrame(kBinary, absl::StrCat(std::string(1, kDataChannel), data));
}

PortForwardReader::Output PortForwardReader::Feed(absl::string_view bytes) {
  absl::StrAppend(&unread_, bytes);
  absl::string_view rest = unread_;
  Output output;
  while (!has_ended_ && (is_open_ ? ReadFrame(rest, output) : ReadAnswer(rest))) {
  }
  unread_.erase(0, unread_.size() - rest.size());
  if (unread_.empty()) unread_.shrink_to_fit();
  return output;
}

void PortForwardReader::Finish() {
  if (!has_ended_) Fail(is_open_ ? error_ : ReasonOfRefusal(unread_));
}

void PortForwardReader::Fail(std::string error) {
  has_ended_ = true;
  error.resize(std::min(error.size(), kMaxForwardErrorBytes));
  error_ = ValidUtf8(error);
}

bool PortForwardReader::ReadAnswer(absl::string_view& rest) {
  static const LazyRE2 kContentLength = {R"((?i)\ncontent-length: *(\d+))"};
  const size_t headers_end = rest.find(kHeadersEnd);
  bool is_whole = false;
  if (headers_end != rest.npos) {
    const size_t body_start = headers_end + kHeadersEnd.size();
    if (absl::StartsWith(rest, "HTTP/1.1 101")) {
      rest.remove_prefix(body_start);
      return is_open_ = true;
    }
    size_t length = 0;
    is_whole = RE2::PartialMatch(std::string(rest.substr(0, headers_end)), *kContentLength, &length)
                   ? rest.size() - body_start >= length
                   : absl::EndsWith(rest, "\r\n0\r\n\r\n");
  }
  if (is_whole || rest.size() > kMaxHttpAnswerBytes) Fail(ReasonOfRefusal(rest));
  return false;
}

bool PortForwardReader::ReadFrame(absl::string_view& rest, Output& output) {
  if (rest.size() < 2) return false;
  const uint8_t opcode = static_cast<uint8_t>(rest[0]) & kOpcodeBits;
  uint64_t size = static_cast<uint8_t>(rest[1]);
  const bool is_masked = (size & kMaskedBit) != 0;
  size_t header_bytes = 2;
  if (size == kSizeIn2Bytes || size == kSizeIn8Bytes) {
    header_bytes += size == kSizeIn2Bytes ? 2 : 8;
    if (rest.size() < header_bytes) return false;
    size = 0;
    for (size_t i = 2; i < header_bytes; ++i) size = size << 8 | static_cast<uint8_t>(rest[i]);
  }
  if (is_masked || size > kMaxFrameBytes) {
    Fail("the API server sent a malformed WebSocket frame");
    return false;
  }
  if (rest.size() < header_bytes + size) return false;
  const absl::string_view payload = rest.substr(header_bytes, size);
  rest.remove_prefix(header_bytes + size);

  if (opcode == kClose) {
    Finish();
  } else if (opcode == kPing) {
    output.reply = MaskedFrame(kPong, payload);  // Only the latest needs an answer.
  } else if (opcode != kPong) {
    if (opcode != kContinuation) channel_.reset();
    ReadPayload(payload, output);
  }
  return true;
}

void PortForwardReader::ReadPayload(absl::string_view payload, Output& output) {
  if (payload.empty()) return;
  if (!channel_) {
    channel_ = static_cast<uint8_t>(payload.front());
    payload.remove_prefix(1);
  }
  if (*channel_ > kErrorChannel) return;
  const size_t skipped = std::min(port_bytes_left_[*channel_], payload.size());
  port_bytes_left_[*channel_] -= skipped;
  payload.remove_prefix(skipped);
  if (*channel_ == kDataChannel) {
    absl::StrAppend(&output.data, payload);
  } else {
    absl::StrAppend(&error_, payload.substr(0, kMaxForwardErrorBytes - error_.size()));
  }
}

}  // namespace planetrace
