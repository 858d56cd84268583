#include "client/discovery/port_forward_protocol.h"

#include <gmock/gmock.h>

#include <random>

#include "absl/strings/str_cat.h"

namespace planetrace {
namespace {

using ::testing::HasSubstr;
using namespace std::string_literals;

constexpr char kForwardOpens[] = "HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\n\r\n";

std::string ServerFrame(int first_byte, const std::string& payload) {
  std::string frame(1, static_cast<char>(first_byte));
  const uint64_t size = payload.size();
  const int size_bytes = size < 126 ? 0 : (size < 65536 ? 2 : 8);
  frame += static_cast<char>(size_bytes == 0 ? size : (size_bytes == 2 ? 126 : 127));
  for (int i = size_bytes - 1; i >= 0; --i) frame += static_cast<char>(size >> (8 * i));
  return frame + payload;
}

std::string OpenForward() {
  return kForwardOpens + ServerFrame(0x82, "\0\x07\x1d"s) + ServerFrame(0x82, "\1\x07\x1d"s);
}

std::string SomeBytes(std::mt19937& random, size_t count) {
  std::string bytes(count, '\0');
  for (char& byte : bytes) byte = static_cast<char>(random());
  return bytes;
}

PortForwardReader::Output FeedInPieces(PortForwardReader& reader, absl::string_view wire,
                                       std::mt19937& random) {
  PortForwardReader::Output all;
  while (!wire.empty()) {
    const absl::string_view piece = wire.substr(0, 1 + random() % (random() % 2 ? 5 : 5000));
    const PortForwardReader::Output output = reader.Feed(piece);
    all.data += output.data;
    all.reply += output.reply;
    wire.remove_prefix(piece.size());
  }
  return all;
}

TEST(PortForwardProtocol, DataArrivesWholeHoweverItIsCutIntoFramesAndReads) {
  for (int seed = 0; seed < 40; ++seed) {
    std::mt19937 random(seed);
    std::string wire = OpenForward();
    std::string sent;
    for (const size_t size : {0, 1, 124, 125, 126, 3000, 65534, 65535}) {
      const std::string data = SomeBytes(random, size);
      const std::string message = "\0"s + data;
      const size_t cut = random() % (message.size() + 1);
      wire += random() % 2 ? ServerFrame(0x82, message)
                           : ServerFrame(0x02, message.substr(0, cut)) + ServerFrame(0x8a, "") +
                                 ServerFrame(0x80, message.substr(cut));
      sent += data;
    }
    PortForwardReader reader;
    EXPECT_TRUE(FeedInPieces(reader, wire + ServerFrame(0x88, ""), random).data == sent) << seed;
    EXPECT_TRUE(reader.has_ended());
    EXPECT_EQ(reader.error(), "");
  }
}

TEST(PortForwardProtocol, SendsMaskedFramesOnTheDataChannel) {
  for (const auto& [size, header] : {std::pair<size_t, std::string>{124, "\x82\xfd"},
                                     {125, "\x82\xfe\0\x7e"s},
                                     {65535, "\x82\xff\0\0\0\0\0\1\0\0"s}}) {
    const std::string frame = PortForwardFrame(std::string(size, 'x'));
    ASSERT_EQ(frame.substr(0, header.size()), header);
    std::string payload = frame.substr(header.size() + 4);
    for (size_t i = 0; i < payload.size(); ++i) {
      payload[i] = static_cast<char>(payload[i] ^ frame[header.size() + i % 4]);
    }
    EXPECT_TRUE(payload == "\0"s + std::string(size, 'x'));
  }
}

TEST(PortForwardProtocol, AnswersAPing) {
  PortForwardReader reader;
  EXPECT_EQ(reader.Feed(OpenForward() + ServerFrame(0x89, "hi")).reply.substr(0, 2), "\x8a\x82");
}

TEST(PortForwardProtocol, EachKindOfFailureHasItsReason) {
  const std::string status = R"({"kind":"Status","message":"pods \"a\" not found"})";
  const std::pair<std::string, std::string> cases[] = {
      {absl::StrCat("HTTP/1.1 404 Not Found\r\ncontent-length: ", status.size(), "\r\n\r\n",
                    status),
       "pods \"a\" not found"},
      {"HTTP/1.1 404 Not Found\r\nTransfer-Encoding: chunked\r\n\r\n32\r\n" + status +
           "\r\n0\r\n\r\n",
       "pods \"a\" not found"},
      {"HTTP/1.1 502 Bad Gateway\r\nContent-Length: 6\r\n\r\nno {x\n", "502 Bad Gateway no {x"},
      {OpenForward() + ServerFrame(0x82, "\1refused") + ServerFrame(0x88, ""), "refused"},
      {OpenForward() + "\x82\x7f\x7f\xff\xff\xff\xff\xff\xff\xff", "malformed"},
      {std::string(70'000, 'x'), "xxx"}};
  std::mt19937 random(1);
  for (const auto& [wire, reason] : cases) {
    PortForwardReader reader;
    EXPECT_EQ(FeedInPieces(reader, wire, random).data, "");
    EXPECT_TRUE(reader.has_ended()) << reason;
    EXPECT_THAT(reader.error(), HasSubstr(reason));
  }
  PortForwardReader unanswered;
  unanswered.Finish();
  EXPECT_THAT(unanswered.error(), HasSubstr("closed the connection"));
}

TEST(PortForwardProtocol, NoiseGivesNoMoreThanCameIn) {
  for (int seed = 0; seed < 300; ++seed) {
    std::mt19937 random(seed);
    std::string noise = SomeBytes(random, 3000);
    for (char& byte : noise) byte = static_cast<char>(byte & (seed % 2 ? 0x03 : 0x7f));
    PortForwardReader reader;
    EXPECT_LT(FeedInPieces(reader, kForwardOpens + noise, random).data.size(), noise.size());
    reader.Finish();
    EXPECT_TRUE(reader.has_ended());
  }
}

}  // namespace
}  // namespace planetrace
