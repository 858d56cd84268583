#include <gmock/gmock.h>

#include <random>

#include "proto/xplane/chunk_builder.h"
#include "proto/xplane/chunk_codec.h"
#include "proto/xplane/sample.h"
#include "proto/xplane/stack_table_builder.h"
#include "proto/xplane/stack_table_codec.h"

namespace planetrace {
namespace {

std::vector<StackFrame> RandomStack(std::mt19937& random) {
  static constexpr absl::string_view kTexts[] = {"", "f", "g", "/a.py", "größe", "libz.so"};
  static constexpr int32_t kLines[] = {0, 1, 7, -1, INT32_MAX, INT32_MIN};
  std::vector<StackFrame> frames(random() % 6);
  for (StackFrame& frame : frames) {
    frame = {static_cast<FrameKind>(random() % 3), kTexts[random() % 6], kTexts[random() % 6],
             kLines[random() % 6], kLines[random() % 6]};
  }
  return frames;
}

TEST(StackTable, EqualStacksShareANumberAndTheirCallers) {
  StackTableBuilder builder;
  const StackFrame main{.function = "main", .line = 1};
  const uint32_t first = builder.StackOf({{main, {.function = "f", .line = 2}}});
  const uint32_t other_line = builder.StackOf({{main, {.function = "f", .line = 3}}});
  EXPECT_EQ(builder.StackOf({{main, {.function = "f", .line = 2}}}), first);
  EXPECT_NE(other_line, first);
  EXPECT_EQ(builder.table().CallerOf(other_line), builder.table().CallerOf(first));
  EXPECT_EQ(builder.StackOf({}), 0U);
}

TEST(StackTable, AnySamplesComeBackFromAChunkAsTheyWentIn) {
  for (int seed = 0; seed < 50; ++seed) {
    std::mt19937 random(seed);
    ChunkBuilder rows("plane");
    StackTableBuilder stacks;
    std::vector<std::pair<Sample, std::vector<StackFrame>>> written;
    const uint32_t run = rows.RunOf({.id = 1, .kind = LineKind::kSamples});
    for (int i = 0; i < 40; ++i) {
      const std::vector<StackFrame> frames = RandomStack(random);
      const Sample sample{static_cast<ThreadActivity>(random() % 4), stacks.StackOf(frames),
                          random() % 9 + 1, random() % 2 == 0 ? "futex" : "",
                          static_cast<uint32_t>(random() % 3)};
      rows.Add(run, i, 1, NameOf(sample.activity), StatsOf(sample));
      written.emplace_back(sample, frames);
    }
    rows.chunk().stacks = stacks.Finish();
    const Chunk chunk = *DecodeChunk(*EncodeChunk(rows.Finish()));
    for (size_t i = 0; i < written.size(); ++i) {
      ASSERT_EQ(ReadSample(chunk, chunk.runs[0].rows[i]), written[i].first) << seed;
      ASSERT_EQ(chunk.stacks.FramesOf(written[i].first.stack), written[i].second) << seed;
    }
  }
}

TEST(StackTable, ADamagedTableIsRefusedOrSafeToWalk) {
  int refused = 0;
  for (int seed = 0; seed < 500; ++seed) {
    std::mt19937 random(seed);
    StackTableBuilder builder;
    while (builder.table().nodes.size() < 10) builder.StackOf(RandomStack(random));
    v1::EncodedChunk::Stacks encoded;
    EncodeStackTable(builder.table(), encoded);
    auto& column = *std::array{encoded.mutable_frame_functions(), encoded.mutable_frame_files(),
                               encoded.mutable_node_callers(), encoded.mutable_node_frames(),
                               encoded.mutable_frame_kinds()}[seed % 5];
    column[static_cast<int>(random() % column.size())] = random() >> random() % 32;

    const absl::StatusOr<StackTable> table = DecodeStackTable(encoded);
    refused += !table.ok();
    for (uint32_t stack = 1; table.ok() && table->Has(stack); ++stack) {
      ASSERT_LT(table->CallerOf(stack), stack);
      ASSERT_LE(table->InnermostOf(stack).kind, FrameKind::kUnknown);
    }
  }
  EXPECT_GT(refused, 100);
}

TEST(StackTable, ARowWhoseStackIsMissingIsNoSample) {
  ChunkBuilder builder("plane");
  builder.Add(builder.RunOf({.kind = LineKind::kSamples}), 0, 1, "running", StatsOf({.stack = 1}));
  const Chunk chunk = builder.Finish();
  EXPECT_EQ(ReadSample(chunk, chunk.runs[0].rows[0]), std::nullopt);
}

}  // namespace
}  // namespace planetrace
