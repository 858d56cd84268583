#include "proto/xplane/chunk_codec.h"

#include <gtest/gtest.h>
#include <zstd.h>

#include <random>

#include "absl/strings/str_cat.h"
#include "proto/chunk.pb.h"
#include "proto/xplane/chunk_builder.h"

namespace planetrace {
namespace {

// Numbers of every length, in several shapes that each type changes between.
Chunk ChunkOfRandomNumbers(uint64_t seed) {
  std::mt19937_64 random(seed);
  const auto of_up_to = [&](int bits) {
    const uint64_t number = random() >> (64 - bits);
    return number >> random() % bits;
  };
  ChunkBuilder builder("plane");
  for (uint64_t i = random() % 600; i > 0; --i) {
    const std::string text = absl::StrCat("text", random() % 200);
    std::vector<NamedStat> stats = {{"a", StatValue::Uint(of_up_to(64))},
                                    {"b", StatValue::Text(text)},
                                    {"c", {StatKind::kDouble, of_up_to(64)}},
                                    {"d", {StatKind::kString, 0, text}}};
    stats.resize(random() % 5);
    builder.Add(builder.RunOf({.id = static_cast<int64_t>(random() % 3)}),
                static_cast<int64_t>(of_up_to(60)), static_cast<int64_t>(of_up_to(60)),
                absl::StrCat("event", of_up_to(9)), stats);
  }
  return builder.Finish();
}

std::vector<std::string> RowsAsText(const Chunk& chunk) {
  std::vector<std::string> rows;
  for (const Run& run : chunk.runs) {
    for (const Row& row : run.rows) {
      std::string& text = rows.emplace_back(absl::StrCat(
          run.line.id, " ", row.start_ps, " ", row.duration_ps, " ", chunk.types[row.type].name));
      chunk.ForEachStat(row, [&](const NamedStat& stat) {
        absl::StrAppend(&text, " ", stat.key, "=", stat.value.bits, stat.value.text);
      });
    }
  }
  return rows;
}

std::string MessageOfChunk(const Chunk& chunk) {
  const std::string packed = *EncodeChunk(chunk);
  std::string message(ZSTD_getFrameContentSize(packed.data(), packed.size()), '\0');
  ZSTD_decompress(message.data(), message.size(), packed.data(), packed.size());
  return message;
}

absl::StatusOr<Chunk> ChunkOfMessage(absl::string_view message) {
  std::string packed(ZSTD_compressBound(message.size()), '\0');
  packed.resize(ZSTD_compress(packed.data(), packed.size(), message.data(), message.size(), 1));
  return DecodeChunk(packed);
}

TEST(ChunkCodec, NumbersOfAnyLengthComeBack) {
  for (uint64_t seed = 0; seed < 100; ++seed) {
    const Chunk chunk = ChunkOfRandomNumbers(seed);
    EXPECT_EQ(RowsAsText(*DecodeChunk(*EncodeChunk(chunk))), RowsAsText(chunk)) << seed;
    // Protobuf's own writer puts the fields in another order.
    v1::EncodedChunk encoded;
    ASSERT_TRUE(encoded.ParseFromString(MessageOfChunk(chunk)));
    EXPECT_EQ(RowsAsText(*ChunkOfMessage(encoded.SerializeAsString())), RowsAsText(chunk)) << seed;
  }
}

TEST(ChunkCodec, RefusesColumnsThatDoNotFit) {
  const std::string message = MessageOfChunk(ChunkOfRandomNumbers(1));
  const auto is_refused = [&](auto damage) {
    v1::EncodedChunk encoded;
    encoded.ParseFromString(message);
    damage(encoded);
    return absl::IsDataLoss(ChunkOfMessage(encoded.SerializeAsString()).status());
  };
  EXPECT_FALSE(is_refused([](auto&) {}));
  EXPECT_TRUE(is_refused([](auto& chunk) { chunk.mutable_start_column()->RemoveLast(); }));
  EXPECT_TRUE(is_refused([](auto& chunk) { chunk.add_duration_column(1); }));
  EXPECT_TRUE(is_refused([](auto& chunk) { chunk.mutable_value_column()->RemoveLast(); }));
  EXPECT_TRUE(is_refused([](auto& chunk) { chunk.set_type_column(0, chunk.types_size()); }));
  EXPECT_TRUE(is_refused([](auto& chunk) { chunk.set_shape_column(0, chunk.shapes_size() + 1); }));
  EXPECT_TRUE(is_refused([](auto& chunk) {
    for (int64_t& value : *chunk.mutable_value_column()) value = chunk.strings_size();
  }));
  // The last column is cut short, and then its last number has no end.
  EXPECT_TRUE(absl::IsDataLoss(ChunkOfMessage(message.substr(0, message.size() - 1)).status()));
  std::string endless = message;
  endless.back() = '\x80';
  EXPECT_TRUE(absl::IsDataLoss(ChunkOfMessage(endless).status()));
}

}  // namespace
}  // namespace planetrace
