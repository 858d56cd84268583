// A session that begins with the history has kernels and calls only in its later part.
#include "client/scan/gpu_time.h"
#include "client/session/session_merger.h"
#include "tests/client/made_job.h"

namespace planetrace::report {
namespace {

using enum LineKind;
using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

// Ten seconds, of which the first eight are history. The GPU is busy for 90% of the rest, and its
// tracer has started a second early.
void AddPastAndKernels(MadeJob& job, bool has_steps) {
  job.SetWindow(10'000'000, /*history_us=*/8'000'000);
  job.AddRank(0);
  for (int64_t i = 0; i < 10; ++i) {
    if (has_steps) job.AddStep(i, i * 1'000'000, 1'000'000);
    if (i >= 7) job.Add(kStream, i * 1'000'000, 900'000, "gemm");
  }
}

TEST(HistoryPart, GpuTimeCountsOnlyAfterIt) {
  for (const bool has_steps : {true, false}) {
    MadeJob job;
    AddPastAndKernels(job, has_steps);
    const std::unique_ptr<Profile> profile = *job.TryScan();
    const GpuSplit split = SplitGpuTime(*profile, profile->processes);
    EXPECT_EQ(split.compute_ns, 1.8e9);
    EXPECT_EQ(split.idle_ns, 0.2e9);
    const Report report = job.View({"summary"});
    EXPECT_THAT(Summaries(report), IsEmpty());
    EXPECT_THAT(report.notes, ElementsAre(HasSubstr("come from the history")));
    EXPECT_THAT(job.View({"kernels"}, {.from = absl::Seconds(8)}).notes, IsEmpty());
  }
}

TEST(HistoryPart, EachHostKeepsItsOwnThroughAMergeAndADelay) {
  MadeJob past;
  AddPastAndKernels(past, /*has_steps=*/true);
  MadeJob ordinary;
  ordinary.AddRank(1);
  ordinary.AddStep(0, 0, 2'000'000);
  ordinary.Add(kStream, 0, 1'000'000, "gemm");
  SessionMerger merger;
  ASSERT_TRUE(merger.Add(std::move(past.session())).ok());
  ASSERT_TRUE(merger.Add(std::move(ordinary.session())).ok());
  Session both = std::move(merger).Finish();
  both.Delay(60'000'000'000);
  ASSERT_TRUE(both.SaveAs(past.scratch() / "merged").ok());
  Session merged = *Session::Open(past.scratch() / "merged");
  const std::unique_ptr<Profile> profile = *Scan(merged, {});
  std::map<int, double> idle_ns;
  for (const ProcessProfile& process : profile->processes) {
    idle_ns[process.rank] = SplitGpuTime(*profile, {&process, 1}).idle_ns;
  }
  EXPECT_THAT(idle_ns, ElementsAre(std::pair(0, 0.2e9), std::pair(1, 1e9)));
}

TEST(HistoryPart, ItsSamplesCountEvenUnderACallThatSeemsToSpanIt) {
  MadeJob job;
  job.SetWindow(10'000'000, /*history_us=*/500'000);
  job.AddRank(0);
  job.AddSamples(0, 500'000, "job.py:1:2 main;job.py:5:6 stall");
  job.AddSamples(500'000, 9'500'000, "job.py:1:3 main");
  job.Add(kPython, 0, 10'000'000, "job.py:1 main");
  EXPECT_THAT(Rows(job.View({"code"}), {"name", "total"}),
              ElementsAre("job.py:1 main|1e+07", " job.py:5 stall|500000"));
}

TEST(HistoryPart, WithNothingAfterItNoTableAsksForAFlag) {
  MadeJob job;
  job.SetWindow(1'000'000, /*history_us=*/1'000'000);
  job.AddRank(0);
  job.AddStep(0, 0, 1'000'000, kSteps);
  for (const char* view : {"ops", "kernels", "scopes"}) {
    const Report report = job.View({view});
    EXPECT_THAT(report.tables[0].why_empty, HasSubstr("The history holds"));
    EXPECT_THAT(report.notes, Contains(HasSubstr("All of this comes from the history")));
  }
}

}  // namespace
}  // namespace planetrace::report
