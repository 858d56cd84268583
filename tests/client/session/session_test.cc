#include "client/session/session.h"

#include <gmock/gmock.h>

#include <random>
#include <set>

#include "client/export/xspace_export.h"
#include "proto/stream/event_stream.h"
#include "proto/xplane.pb.h"
#include "proto/xplane/vocabulary.h"
#include "tests/support/session_builder.h"

namespace planetrace {
namespace {

using testing::HasSubstr;

constexpr int64_t kStartNs = SessionBuilder::kStartNs;

Chunk OneEvent(absl::string_view plane, int64_t time_ns, const std::vector<NamedStat>& stats = {}) {
  ChunkBuilder builder(plane);
  builder.Add(builder.RunOf({7, LineKind::kScopes, "", time_ns}), 0, 1'000'000, "event", stats);
  return builder.Finish();
}

Chunk GpuChunk(const std::string& uuid) {
  ChunkBuilder builder("/device:GPU:0");
  builder.AddPlaneStat({stat::kGpuUuid, StatValue::Text(uuid)});
  builder.Add(builder.RunOf({7, LineKind::kStream, "Stream #7", kStartNs}), 0, 5, "kernel");
  return builder.Finish();
}

tensorflow::profiler::XSpace ReadXSpace(const std::filesystem::path& path) {
  tensorflow::profiler::XSpace space;
  EXPECT_TRUE(space.ParseFromString(*ReadFile(path, 1 << 30)));
  return space;
}

TEST(EventStream, MergesOverlappingChunksByStart) {
  std::mt19937 random(1);
  SessionBuilder builder;
  builder.AddHost("a");
  builder.AddProcess(1);
  std::multiset<int64_t> written;
  for (int i = 0; i < 30; ++i) {
    ChunkBuilder chunk(kHostPlane);
    for (int j = 0; j < 50; ++j) {
      const int64_t start_ps = int64_t{i} * 10'000 + static_cast<int64_t>(random() % 100'000);
      chunk.Add(chunk.RunOf({j % 4, LineKind::kScopes, "", kStartNs}), start_ps, 10, "event");
      written.insert(start_ps);
    }
    builder.AddChunk(chunk.Finish());
  }
  Session session = builder.Open();
  EventStream stream(session, 0);
  std::vector<int64_t> read;
  while (const Event* event = stream.Next()) read.push_back(event->start_ps);
  EXPECT_EQ(read, std::vector<int64_t>(written.begin(), written.end()));
  EXPECT_EQ(stream.tracks().size(), 4);
}

// Each chunk is needed at once for its long scope, and together they are past the memory limit.
TEST(EventStream, BringsBackChunksThatItSetAside) {
  constexpr int kChunks = 20;
  SessionBuilder builder;
  builder.AddHost("a");
  builder.AddProcess(1);
  for (int i = 0; i < kChunks; ++i) {
    ChunkBuilder chunk(kHostPlane);
    chunk.AddString(std::string(8 << 20, 'x'));
    for (const int start_ps : {i, 100 + 3 * i, 101 + 3 * i, 102 + 3 * i}) {
      const LineInfo line{start_ps == 101 + 3 * i ? 2 : 1, LineKind::kScopes, "", kStartNs};
      chunk.Add(chunk.RunOf(line), start_ps, 1, absl::StrCat(start_ps));
    }
    builder.AddChunk(chunk.Finish());
  }
  Session session = builder.Open();
  EventStream stream(session, 0);
  for (int i = 0; i < 4 * kChunks; ++i) {
    const Event* event = stream.Next();
    ASSERT_NE(event, nullptr);
    EXPECT_EQ(event->start_ps, i < kChunks ? i : 100 + i - kChunks);
    EXPECT_EQ(event->name(), absl::StrCat(event->start_ps));
  }
  EXPECT_EQ(stream.Next(), nullptr);
}

TEST(EventStream, UndoesOffsetAndDrift) {
  SessionBuilder builder;
  v1::HostClock& clock = *builder.AddHost("a").mutable_clock();
  clock.set_offset_ns(3'600'000'000'000);
  clock.set_reference_ns(kStartNs + clock.offset_ns());
  clock.set_drift_ppb(30'000);
  builder.AddProcess(1);
  builder.AddChunk(OneEvent(kHostPlane, clock.reference_ns() + 10'000'300'009));
  Session session = builder.Open();
  EventStream stream(session, 0);
  EXPECT_NEAR(stream.Next()->start_ps, 10e12, 1000);
}

TEST(XSpaceExport, KeepsLinesCorrelationsAndCardsApart) {
  SessionBuilder builder;
  for (const char* name : {"a", "b"}) {
    builder.AddHost(name);
    for (int rank = 0; rank < 2; ++rank) {
      builder.AddProcess(1, rank);
      builder.AddChunk(OneEvent(kHostPlane, kStartNs, {{stat::kCorrelationId, StatValue::Int(5)}}));
      builder.AddChunk(GpuChunk(name[0] == 'a' ? "shared" : absl::StrCat("own", rank)));
    }
  }
  Session session = builder.Open();
  const auto space = ReadXSpace(ExportXSpace(session, builder.scratch() / "all.pb")->paths[0]);
  std::map<std::string, std::set<int64_t>> lines;
  std::set<int64_t> correlations;
  for (const auto& plane : space.planes()) {
    for (const auto& line : plane.lines()) {
      lines[plane.name()].insert(line.id());
      for (const auto& stat : line.events(0).stats()) correlations.insert(stat.int64_value());
    }
  }
  EXPECT_EQ(correlations.size(), 4);
  EXPECT_EQ(lines[kHostPlane].size(), 4);
  EXPECT_EQ(lines["/device:GPU:0"].size(), 2);
  EXPECT_EQ(lines["/device:GPU:1"].size(), 1);
  EXPECT_EQ(lines["/device:GPU:2"].size(), 1);
}

TEST(XSpaceExport, RefusesMoreCardsThanXProfHasIds) {
  SessionBuilder builder;
  for (int host = 0; host < 2; ++host) {
    builder.AddHost(absl::StrCat("host", host));
    for (int card = 0; card < 251; ++card) {
      builder.AddProcess(card + 1);
      builder.AddChunk(GpuChunk(absl::StrCat(host, "/", card)));
    }
  }
  Session session = builder.Open();
  EXPECT_THAT(ExportXSpace(session, builder.scratch() / "all.pb").status().ToString(),
              HasSubstr("--format xprof"));
  EXPECT_EQ(ExportXProf(session, builder.scratch() / "logs")->paths.size(), 2);
}

TEST(XSpaceExport, KeepsAHostsNameInsideTheLogdir) {
  SessionBuilder builder;
  builder.AddHost("../../escape");
  Session session = builder.Open();
  EXPECT_EQ(ExportXProf(session, builder.scratch())->paths[0],
            builder.scratch() / "plugins/profile/session/_.._.._escape.xplane.pb");
}

}  // namespace
}  // namespace planetrace
