// Each chunk of a line may have its own anchor, and a session may be longer than one timeline.
#include <random>

#include "client/export/chrome_export.h"
#include "client/export/perfetto_export.h"
#include "client/export/xspace_export.h"
#include "client/report/formats.h"
#include "client/report/pprof.h"
#include "client/session/session.h"
#include "client/session/session_merger.h"
#include "proto/stream/event_stream.h"
#include "tests/client/made_job.h"

namespace planetrace::report {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

constexpr int64_t kSessionStartNs = SessionBuilder::kStartNs;

// Writes a chunk with one step of 2 ms and an operator inside it, at `time_ns` into the session.
// With `outer_ns`, it also holds a scope that began that long before and ends with the step.
void AddStepChunk(SessionBuilder& builder, int64_t anchor_ns, int64_t time_ns, int64_t number,
                  int64_t outer_ns = 0) {
  ChunkBuilder chunk(kHostPlane);
  const uint32_t run = chunk.RunOf({7, LineKind::kScopes, "main", kSessionStartNs + anchor_ns});
  const auto add = [&](int64_t start_ns, int64_t ns, const char* name,
                       const std::vector<NamedStat>& stats = {}) {
    chunk.Add(run, (start_ns - anchor_ns) * 1000, ns * 1000, name, stats);
  };
  add(time_ns + 1000, 5000, "aten::mm");
  add(time_ns, 2'000'000, "train", {Int(stat::kIsRoot, 1), Int(stat::kStepNumber, number)});
  if (outer_ns > 0) add(time_ns - outer_ns, outer_ns + 2'000'000, "epoch");
  builder.AddChunk(chunk.Finish());
}

Report ReportOnEachStep(Session& session, const Selection& selection = {}) {
  const Request request{.view = "steps", .each_step = true};
  Report report = Draft(**Scan(session, selection), request);
  Finish(request, nullptr, report);
  return report;
}

// What each export and the report make of a session, after it has been copied as `merge` does.
std::vector<std::string> AllOutputsOf(SessionBuilder& builder) {
  const std::filesystem::path folder = builder.scratch();
  EXPECT_TRUE(builder.Open().SaveAs(folder / "copy").ok());
  Session session = *Session::Open(folder / "copy");
  EXPECT_TRUE(ExportChrome(session, folder / "chrome").ok());
  EXPECT_TRUE(ExportPerfetto(session, folder / "perfetto").ok());
  EXPECT_TRUE(ExportXSpace(session, folder / "xspace", 1 << 30).ok());
  EXPECT_TRUE(ExportPprof(session, folder / "pprof").ok());
  const std::unique_ptr<OutputFile> page = *OutputFile::Create(folder / "report");
  WriteJson(Draft(**Scan(session), {.format = Format::kHtml}), *page);
  EXPECT_TRUE(page->Commit().ok());
  EXPECT_THAT(session.Shortfalls(), IsEmpty());
  std::vector<std::string> outputs;
  for (const char* name : {"chrome", "perfetto", "xspace", "pprof", "report"}) {
    outputs.push_back(*ReadFile(folder / name, 1 << 30));
  }
  return outputs;
}

TEST(Anchors, ChangeNoByteOfAnyExportOrReport) {
  // The same events are written with one anchor, and with any for each chunk. The last chunk holds
  // a scope that began 20 days before it.
  const auto outputs_with = [](int seed) {
    std::mt19937_64 random(seed);
    SessionBuilder builder;
    v1::HostClock& clock = *builder.AddHost("node").mutable_clock();
    clock.set_reference_ns(kSessionStartNs);
    clock.set_drift_ppb(20'000);
    builder.AddProcess(7, 0);
    for (int64_t day = 1; day <= 21; ++day) {
      const int64_t time_ns = day * kDayNs + day;
      const int64_t anchor_ns =
          time_ns - 5 * kDayNs + static_cast<int64_t>(random() % (10 * kDayNs));
      AddStepChunk(builder, seed == 0 ? 0 : anchor_ns, time_ns, day,
                   day == 21 ? 20 * kDayNs + 999 : 0);
    }
    return AllOutputsOf(builder);
  };
  const std::vector<std::string> expected = outputs_with(0);
  for (int seed = 1; seed <= 3; ++seed) {
    const std::vector<std::string> outputs = outputs_with(seed);
    for (size_t i = 0; i < expected.size(); ++i) EXPECT_TRUE(outputs[i] == expected[i]) << i;
  }
}

// A step on every tenth day, for longer than 64 bits of picoseconds hold.
Session WriteLongSession(SessionBuilder& builder) {
  builder.AddHost("node");
  builder.AddProcess(7, 0);
  for (int64_t day = 0; day <= 300; day += 10) {
    AddStepChunk(builder, day * kDayNs + 3'000'000, day * kDayNs, day);
  }
  builder.manifest().set_stop_ns(kSessionStartNs + 301 * kDayNs);
  return builder.Open();
}

TEST(LongSessions, AStreamGivesItsFirstTimelineAndSaysThatTheRestIsLeftOut) {
  SessionBuilder builder;
  Session session = WriteLongSession(builder);
  EventStream stream(session, 0);
  std::vector<int64_t> starts_ns;
  while (const Event* event = stream.Next()) {
    if (event->name() == "train") starts_ns.push_back(event->start_ps / 1000);
  }
  EXPECT_THAT(starts_ns, ElementsAre(0, 10 * kDayNs, 20 * kDayNs));
  EXPECT_THAT(session.Shortfalls(), ElementsAre(HasSubstr("holds 25 days")));
}

TEST(LongSessions, AChunkAcrossTheEndOfTheTimelineGivesWhatIsBeforeIt) {
  SessionBuilder builder;
  builder.AddHost("node");
  builder.AddProcess(7, 0);
  AddStepChunk(builder, 40 * kDayNs, 40 * kDayNs, 1, /*outer_ns=*/20 * kDayNs);
  Session session = builder.Open();
  EventStream stream(session, 0);
  EXPECT_EQ(stream.Next()->start_ps, 20 * kDayNs * 1000);
  EXPECT_EQ(stream.Next(), nullptr);
  EXPECT_THAT(session.Shortfalls(), ElementsAre(HasSubstr("left out")));
}

TEST(LongSessions, AReportReadsAnyPartWithItsTrueTimes) {
  SessionBuilder builder;
  Session session = WriteLongSession(builder);
  const Report part =
      ReportOnEachStep(session, {.from = absl::Hours(24 * 205), .to = absl::Hours(24 * 225)});
  EXPECT_THAT(part.missing, IsEmpty());
  EXPECT_EQ(part.from_ns, 205 * kDayNs);
  EXPECT_EQ(part.duration_ns, 20 * kDayNs);
  EXPECT_THAT(Rows(part, {"step", "total"}), ElementsAre("210|2000", "220|2000"));
  EXPECT_EQ(part.tables[0].rows[0].cells[part.tables[0].Find("start")], 210 * kDayNs);

  EXPECT_EQ(Scan(session, {.from = absl::Hours(24 * 302)}).status().code(),
            absl::StatusCode::kOutOfRange);
  const Report first = ReportOnEachStep(session);
  EXPECT_THAT(Rows(first, {"step"}), ElementsAre("0", "10", "20"));
  EXPECT_THAT(first.missing, ElementsAre(HasSubstr("--from 600h")));
}

TEST(LongSessions, ThatOverlapAreMergedWhole) {
  SessionBuilder first;
  SessionBuilder second;
  SessionMerger merger;
  ASSERT_TRUE(merger.Add(WriteLongSession(first)).ok());
  ASSERT_TRUE(merger.Add(WriteLongSession(second)).ok());
  const Session session = std::move(merger).Finish();
  ASSERT_TRUE(session.SaveAs(first.scratch() / "merged").ok());
  Session merged = *Session::Open(first.scratch() / "merged");
  const Report last = ReportOnEachStep(merged, {.from = absl::Hours(24 * 295)});
  EXPECT_THAT(last.missing, IsEmpty());
  EXPECT_THAT(Rows(last, {"host", "step"}), ElementsAre("node|300", "node-2|300"));
}

}  // namespace
}  // namespace planetrace::report
