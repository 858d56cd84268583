#include <fcntl.h>
#include <gmock/gmock.h>
#include <google/protobuf/util/message_differencer.h>

#include <random>

#include "proto/xplane/annotation.h"
#include "proto/xplane/chunk_builder.h"
#include "proto/xplane/chunk_codec.h"
#include "proto/xplane/frame.h"
#include "proto/xplane/op_name.h"
#include "proto/xplane/xstat.h"
#include "tests/proto/xplane/xplane_chunks.h"

namespace planetrace {
namespace {

using tensorflow::profiler::XEvent;
using tensorflow::profiler::XPlane;
using tensorflow::profiler::XSpace;

XPlane ThroughStorage(const XPlane& plane) {
  std::vector<Chunk> chunks;
  EXPECT_TRUE(SplitIntoChunks(plane, [&](const Chunk& chunk) {
                chunks.push_back(*DecodeChunk(*EncodeChunk(chunk)));
                return absl::OkStatus();
              }).ok());
  return JoinChunks(chunks);
}

void ExpectSamePlane(XPlane expected, const XPlane& actual) {
  for (auto& line : *expected.mutable_lines()) {
    std::stable_sort(line.mutable_events()->pointer_begin(), line.mutable_events()->pointer_end(),
                     [](const XEvent* a, const XEvent* b) {
                       return StartsBefore({a->offset_ps(), a->duration_ps()},
                                           {b->offset_ps(), b->duration_ps()});
                     });
  }
  EXPECT_TRUE(google::protobuf::util::MessageDifferencer::Equals(expected, actual))
      << expected.name();
}

TEST(ChunkCodec, KeepsRealProfilesWhole) {
  for (const char* name : {"/jax_cpu_train.xplane.pb", "/tf_cpu_train.xplane.pb"}) {
    XSpace space;
    ASSERT_TRUE(space.ParseFromString(*ReadFile(std::string(TEST_DATA) + name, 1 << 20)));
    ASSERT_GT(space.planes_size(), 1);
    for (const XPlane& plane : space.planes()) ExpectSamePlane(plane, ThroughStorage(plane));
  }
}

TEST(ChunkCodec, KeepsEveryKindOfValueAcrossManyChunks) {
  std::mt19937_64 random(7);
  XPlane plane;
  for (const int64_t id : {int64_t{0}, int64_t{1}, int64_t{-5}}) {
    (*plane.mutable_event_metadata())[id].set_id(id);
    (*plane.mutable_event_metadata())[id].add_child_id(1);
    (*plane.mutable_stat_metadata())[id].set_id(id);
    (*plane.mutable_stat_metadata())[id].set_description("same name, another id");
  }
  auto& line = *plane.add_lines();
  for (size_t i = 0; i < 2 * ChunkBuilder::kMaxRows + 10; ++i) {
    XEvent& event = *line.add_events();
    event.set_metadata_id(static_cast<int64_t>(random() % 2));
    event.set_offset_ps(static_cast<int64_t>(random() >> 8) - (int64_t{1} << 55));
    event.set_duration_ps(static_cast<int64_t>(random() % 100000));
    if (i == 5) event.set_num_occurrences(12);
    for (uint64_t count = i % 16 == 0 ? random() % 4 : 0; count > 0; --count) {
      const auto kind = static_cast<StatKind>(random() % 7);
      const uint64_t bits = kind == StatKind::kDouble ? random() >> 2 : random();
      SetStatValue({kind, bits, kind == StatKind::kBytes ? "\xff" : "text"}, -5,
                   *event.add_stats());
    }
  }
  ExpectSamePlane(plane, ThroughStorage(plane));
}

TEST(ChunkBuilder, SortsRunsAndMendsText) {
  ChunkBuilder builder("plane");
  const uint32_t run = builder.RunOf({.id = 3});
  builder.Add(run, 2000, 1000, "child", {{"k\xff", StatValue::Text("cut \xe2\x82")}});
  builder.Add(run, 2000, 5000, "parent\xc0");
  EXPECT_EQ(builder.TypeOf("child"), 0);
  const Chunk chunk = builder.Finish();
  const std::vector<Row>& rows = chunk.runs[0].rows;
  EXPECT_EQ(chunk.types[rows[0].type].name, "parent\uFFFD");
  EXPECT_EQ(chunk.FindStat(rows[1], "k\uFFFD").value_or(StatValue()).text, "cut \uFFFD");
  EXPECT_EQ(builder.row_count(), 0);
}

TEST(ChunkCodec, RefusesAHugeClaimedSizeAtOnce) {
  // A zstd frame header that claims 2^40 bytes.
  const std::string frame("\x28\xb5\x2f\xfd\xe0\0\0\0\0\0\x01\0\0", 13);
  EXPECT_TRUE(absl::IsOutOfRange(DecodeChunk(frame).status()));
}

TEST(Frames, DamageLosesOneFrameOnly) {
  ChunkBuilder builder("plane");
  builder.Add(builder.RunOf({.timestamp_ns = 50}), 1000, 2000, "event");
  const std::string frame = *EncodeFrame(builder.Finish(), 4, 1);
  const auto folder = TemporaryFolder::Create();
  for (size_t at = 0; at < frame.size(); ++at) {
    std::string damaged = frame;
    damaged[at] ^= 0x41;
    File file = *File::Scratch(folder->path());
    ASSERT_TRUE(file.Append(absl::StrCat(frame, damaged, frame, frame.substr(0, at))).ok());
    const FrameIndex index = *IndexFrames(file);
    int readable = 0;
    for (const FrameLocation& location : index.frames) readable += ReadChunk(file, location).ok();
    EXPECT_EQ(readable, 2) << "byte " << at;
  }
}

std::string Parsed(absl::string_view text) {
  std::vector<NamedStat> stats;
  std::string result(ParseAnnotation(text, stats));
  for (const NamedStat& stat : stats) {
    absl::StrAppend(&result, "|", stat.key, ":", stat.value.ToString());
  }
  return result;
}

TEST(Annotation, SplitsOnlyWhatHasTheForm) {
  EXPECT_EQ(Parsed("op#a=1, b = x y#"), "op|a:1|b:x y");
  EXPECT_EQ(Parsed("op#shape=(1,2),s=\"a,b\",e=#"), "op|shape:(1,2)|s:\"a,b\"|e:");
  EXPECT_EQ(Parsed("Optimizer.step#SGD.step#k=1#"), "Optimizer.step#SGD.step|k:1");
  for (const char* text : {"", "#", "##", "item #3", "a#b#", "a#k=1", "x=1#", "a#k=1,b#"}) {
    EXPECT_EQ(Parsed(text), text);
  }
}

TEST(Annotation, TypesValuesNarrowestFirst) {
  EXPECT_EQ(ParseStatValue("-3").kind, StatKind::kInt64);
  EXPECT_EQ(ParseStatValue("18446744073709551615").kind, StatKind::kUint64);
  EXPECT_EQ(ParseStatValue("2.5e3").AsDouble(), 2500);
  for (const char* text : {"", "1x", "nan", "0x10"}) EXPECT_TRUE(ParseStatValue(text).is_text());
}

TEST(OpName, FollowsEachFrameworksForm) {
  const auto expect = [](const char* text, OpKind kind, const char* shown, const char* for_xprof) {
    const OpName op = ParseOpName(text);
    EXPECT_EQ(op.kind, kind) << text;
    EXPECT_EQ(op.DisplayName(), shown);
    EXPECT_EQ(op.ForXProf(), for_xprof);
  };
  expect("MEMCPYHtoD x", OpKind::kCopy, "MemcpyHToD", "MEMCPYHtoD x");
  expect("Iterator::Batch::Map", OpKind::kDataset, "Iterator::Map", "Iterator::Batch::Map");
  expect("dense/MatMul:MatMul", OpKind::kTensorFlow, "MatMul", "dense/MatMul:MatMul");
  expect("jit(f)/dot:dot_general", OpKind::kJax, "dot_general", "jit(f)/dot:dot_general");
  expect("aten::mm, seq = 5, op_id = 9", OpKind::kPyTorch, "aten::mm", "aten/mm:mm");
  expect("CONV_2D@12/0", OpKind::kLiteRt, "CONV_2D", "CONV_2D@12/0:conv_2d");
  expect("name:", OpKind::kUnknown, "name", "name:name");
  expect("3 Things ", OpKind::kUnknown, "3 Things", "3 Things :_3_things_");
}

TEST(OpName, KnowsGradients) {
  EXPECT_EQ(ForwardOpOfGradient("gradients/a/Conv2D_grad/Shape"), "a/Conv2D");
  EXPECT_EQ(ForwardOpOfGradient("a/Conv2D"), "");
}

}  // namespace
}  // namespace planetrace
