#include "tests/client/made_job.h"

namespace planetrace::report {
namespace {

using enum LineKind;
using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::UnorderedElementsAre;

NamedStat Launch(int id) { return Int(stat::kCorrelationId, id); }

// A forward op on the main thread, and its backward op on autograd's; each launches a kernel.
void AddTrainingStep(MadeJob& job) {
  job.AddRank(0);
  job.Add(kPython, 0, 1000, "/a/train.py:1 main");
  job.Add(kPython, 10, 100, "/a/model.py:5 forward");
  job.Add(kScopes, 15, 90, "layer");
  job.Add(kTorch, 20, 50, "aten::mm", {Int(stat::kSequenceNumber, 7), Int(stat::kTorchThread, 1)});
  job.Add(kCudaApi, 30, 10, "cudaLaunchKernel", {Launch(1)});
  job.Add(kStream, 200, 300, "gemm", {Launch(1)});
  job.Add(kPython, 200, 500, "<built-in> run_backward");
  const std::vector<NamedStat> link = {Int(stat::kSequenceNumber, 7), Int(stat::kForwardThread, 1)};
  job.Add(kTorch, 210, 80, "evaluate: MmBackward0", link, 2);
  job.Add(kTorch, 220, 60, "MmBackward0", link, 2);
  job.Add(kCudaApi, 230, 10, "cudaLaunchKernel", {Launch(2)}, 2);
  job.Add(kStream, 500, 400, "gemm", {Launch(2)});
}

TEST(CodeView, ChargesBackwardWorkAndKernelsToTheForwardFrame) {
  MadeJob job;
  AddTrainingStep(job);
  EXPECT_THAT(
      Rows(job.View({"code"}), {"name", "count", "total", "self", "device", "gradient"}),
      ElementsAre("/a/train.py:1 main|1|1080|400|700|80", " <built-in> run_backward|1|500|500|0|0",
                  " /a/model.py:5 forward (gradient)|1|80|80|400|80",
                  " /a/model.py:5 forward|1|100|100|300|0"));
}

TEST(CodeView, MovesBackwardWorkOutOfTheFrameThatRanIt) {
  MadeJob job;
  job.AddRank(0);
  job.Add(kPython, 0, 10, "m.py:1 view_only");
  job.Add(kTorch, 1, 5, "aten::select", {Int(stat::kSequenceNumber, 7)});
  job.Add(kPython, 10, 20, "m.py:2 forward");
  job.Add(kTorch, 11, 5, "aten::mm", {Int(stat::kSequenceNumber, 7)});
  job.Add(kPython, 100, 100, "<built-in> run_backward");
  job.Add(kTorch, 110, 70, "Back", {Int(stat::kSequenceNumber, 7), Int(stat::kForwardThread, 1)});
  job.Add(kPython, 120, 15, "m.py:3 hook");
  EXPECT_THAT(
      Rows(job.View({"code"}), {"name", "total"}),
      ElementsAre("m.py:2 forward (gradient)|70", " m.py:3 hook|15", "<built-in> run_backward|30",
                  "m.py:2 forward|20", "m.py:1 view_only|10"));
}

TEST(OpsView, HasHostAndDeviceRows) {
  MadeJob job;
  AddTrainingStep(job);
  EXPECT_THAT(Rows(job.View({"ops"}), {"name", "on", "count", "total", "self"}),
              UnorderedElementsAre("MmBackward0|device|1|400|400", "aten::mm|device|1|300|300",
                                   "MmBackward0|host|1|60|50", "aten::mm|host|1|50|40",
                                   "layer|host|1|90|40", "evaluate: MmBackward0|host|1|80|20",
                                   "cudaLaunchKernel|host|2|20|20"));
  EXPECT_THAT(Rows(job.View({"kernels"}), {"name", "count", "total", "mean", "p50", "p99"}),
              ElementsAre("gemm|2|700|350|300|400"));
}

TEST(ScopesView, PlacesKernelsThatComeEarlyOrHaveNoLaunch) {
  MadeJob job;
  job.AddRank(0);
  job.Add(kScopes, 0, 100, "net/dense/MatMul:MatMul");
  job.Add(kStream, 9, 5, "early", {Launch(1)});
  job.Add(kCudaApi, 10, 1, "launch", {Launch(1)});
  job.Add(kStream, 20, 7, "old", {Launch(99), Text("level 0", "a"), Text("level 1", "b")});
  job.Add(kStream, 30, 2, "orphan");
  job.AddRank(1);
  job.Add(kStream, 40, 1, "same id in another process", {Launch(1)});
  EXPECT_THAT(Rows(job.View({"scopes"}), {"name", "total", "device"}),
              ElementsAre("net|100|5", " dense|100|5", "  MatMul|100|5", "   launch|1|0", "a|0|7",
                          " b|0|7", "(no scope)|0|3"));
}

TEST(Summary, SplitsGpuTimeWithoutCountingOverlapTwice) {
  MadeJob job;
  job.AddRank(0).set_dropped(5);
  job.Add(kStream, 0, 100, "gemm", {}, 1);
  job.Add(kStream, 50, 100, "gemm", {}, 2);
  job.Add(kStream, 100, 250, "ncclDevKernel_AllReduce", {}, 3);
  job.Add(kStream, 300, 80, "MemcpyHToD", {}, 4);
  job.Add(kStream, 990, 10, "gemm", {}, 1);
  const Report report = job.View({"summary"});
  EXPECT_THAT(Rows(report.tables[2], {"part", "time"}),
              ElementsAre("compute|160", "communication|200", "copy|30", "idle|610"));
  EXPECT_THAT(report.Headline(), HasSubstr("5 events in 1 ms, 5 dropped"));
  ASSERT_EQ(report.findings.size(), 2);
  EXPECT_EQ(report.findings[0].summary, "GPUs are idle for 61% of the time");
  EXPECT_THAT(report.findings[1].evidence, Contains(HasSubstr("ncclDevKernel_AllReduce")));
}

TEST(StepsView, PrefersOwnStepsAndLeavesOutCutOnes) {
  MadeJob job;
  job.AddRank(0);
  job.Add(kScopes, 0, 5, "train",
          {Int(stat::kIsRoot, 1), Int(stat::kStepNumber, 0), Text(stat::kCut, "start")});
  job.AddStep(1, 10, 100);
  job.AddStep(2, 110, 200);
  for (int i = 0; i < 5; ++i) job.AddStep(i, 20 * i, 20, kSteps);
  job.AddRank(1);
  job.AddStep(0, 0, 50, kSteps);
  EXPECT_THAT(Rows(job.View({"steps"}), {"process", "count", "mean", "max"}),
              ElementsAre("rank 0|2|150|200", "rank 1|1|50|50"));
  EXPECT_THAT(Rows(job.View({.view = "steps", .each_step = true}, {.to = absl::Microseconds(200)}),
                   {"process", "step", "total"}),
              ElementsAre("rank 0|1|100", "rank 1|0|50"));
}

TEST(Selection, CountsOnlyTheChosenHostsRanksAndTime) {
  MadeJob job;
  for (int rank = 0; rank < 4; ++rank) {
    if (rank % 2 == 0) job.AddHost(absl::StrCat("n", rank / 2));
    job.AddRank(rank);
    job.Add(kScopes, 0, 100, "outer");
    job.Add(kScopes, 10, 10, "before");
    job.Add(kScopes, 40, 20, "across");
  }
  const auto view = [&](const Selection& selection) {
    return Rows(job.View({"scopes"}, selection), {"name", "count", "total", "self"});
  };
  EXPECT_EQ(view({.hosts = {"n1"}})[0], "outer|2|200|140");
  EXPECT_EQ(view({.hosts = {"n1"}, .ranks = {{1, 2}}})[0], "outer|1|100|70");
  EXPECT_THAT(view({.from = absl::Microseconds(50), .to = absl::Microseconds(80)}),
              ElementsAre("outer|4|120|80", " across|4|40|40"));
  EXPECT_THAT(job.TryScan({.hosts = {"n7"}}).status().ToString(), HasSubstr("it has n0, n1"));
  EXPECT_FALSE(job.TryScan({.ranks = {{4, 9}}}).ok());
  EXPECT_THAT(job.TryScan({.from = absl::Seconds(1)}).status().ToString(), HasSubstr("100 us"));
}

TEST(Arrangement, ChangesWhatIsShownButNoTotal) {
  MadeJob job;
  job.AddRank(0);
  job.Add(kScopes, 0, 100, "a");
  job.Add(kScopes, 0, 60, "b");
  job.Add(kScopes, 0, 55, "c");
  for (int i = 0; i < 3; ++i) job.Add(kScopes, 60 + 10 * i, 10, "d");
  const auto view = [&](const Arrangement& how, size_t top = 0) {
    return Rows(job.View({.view = "scopes", .arrangement = how, .top = top}), {"name", "total"});
  };
  const Patterns b = *Patterns::Compile({"^b$"});
  EXPECT_THAT(view({.start = b}), ElementsAre("b|60", " c|55"));
  EXPECT_THAT(view({.trim = b}), ElementsAre("a|100", " b|60", " d|30"));
  EXPECT_THAT(view({.hide = b}), ElementsAre("a|100", " c|55", " d|30"));
  EXPECT_THAT(view({.show = *Patterns::Compile({"a", "c"})}), ElementsAre("a|100", " c|55"));
  EXPECT_THAT(view({.start = b, .max_depth = 1}), ElementsAre("b|60"));
  EXPECT_THAT(view({.min_time_ns = 56'000}), ElementsAre("a|100", " b|60"));
  EXPECT_THAT(view({.order_by = "count"}), ElementsAre("a|100", " d|30", " b|60", "  c|55"));
  EXPECT_THAT(view({.order_by = "self"}, 1), ElementsAre("a|100", " b|60", "  c|55"));
  EXPECT_THAT(view({}, 2), ElementsAre("a|100", " b|60"));
}

TEST(Baseline, PairsMovedFunctionsAndComparesByStep) {
  MadeJob before;
  MadeJob after;
  before.AddRank(0);
  after.AddRank(0);
  for (int i = 0; i < 4; ++i) {
    before.AddStep(i, 100 * i, 100);
    before.Add(kPython, 100 * i, 50, "/old/t.py:10 load");
    before.Add(kPython, 100 * i + 50, 5, "/old/t.py:20 gone");
  }
  for (int i = 0; i < 2; ++i) {
    after.AddStep(i, 200 * i, 200);
    after.Add(kPython, 200 * i, 100, "/new/t.py:12 load");
    after.Add(kPython, 200 * i + 100, 20, "/new/t.py:30 added");
  }
  EXPECT_THAT(Rows(after.View({"code"}, {}, &before),
                   {"name", "total", "baseline_total", "total_change", "change_per_step"}),
              ElementsAre("/new/t.py:12 load|200|200|0|50", "/new/t.py:30 added|40|0|40|20",
                          "/old/t.py:20 gone|0|20|-20|-5"));
  EXPECT_EQ(after.View({"summary"}, {}, &before).findings.at(0).summary,
            "Steps take 100% more time than in the baseline");
}

TEST(Steps, AHostThatRunsAheadIsTimedByItsGpu) {
  MadeJob job;
  job.AddRank(0);
  for (int64_t i = 0, host_us = 0; i < 20; ++i) {
    const int64_t us = i % 10 == 9 ? 1000 * (i + 1) - host_us : 10;  // Every tenth waits.
    job.AddStep(i % 10, std::exchange(host_us, host_us + us), us);
    job.Add(kStream, 1000 * i, 800, "gemm", {Int(stat::kStepNumber, i % 10)});
    job.Add(kStream, 1000 * i + 800, 200, "ncclDevKernel", {Int(stat::kStepNumber, i % 10)});
  }
  const Report steps = job.View({"steps"});
  EXPECT_THAT(Rows(steps, {"count", "p50", "max", "mean_in_collectives"}),
              ElementsAre("20|1000|1000|200"));
  EXPECT_THAT(steps.notes, Contains(HasSubstr("runs ahead")));
}

TEST(Findings, LoadingBetweenStepsCounts) {
  MadeJob job;
  job.AddRank(0);
  for (int i = 0; i < 200; ++i) {
    job.Add(kTorch, 100'000 * i, 70'000, "enumerate(DataLoader)#__next__");
    job.AddStep(i, 100'000 * i + 70'000, 30'000);
  }
  EXPECT_EQ(job.View({"summary"}).findings.at(0).summary,
            "Getting the next batch takes 70% of the step time");
}

TEST(Limits, NamesThatNeverRepeatLoseNoTime) {
  constexpr int kEvents = 210'000;
  MadeJob job;
  job.AddRank(0);
  job.Add(kScopes, 0, kEvents, "all");
  for (int i = 0; i < kEvents; ++i) job.Add(kScopes, i, 1, absl::StrCat("item ", i));
  const Report report = job.View({.view = "scopes", .top = 2});
  EXPECT_THAT(Rows(report, {"name", "self"}), ElementsAre("all|0", HasSubstr("(other names)|100")));
  EXPECT_THAT(report.notes, Contains(HasSubstr("too many distinct names")));
}

}  // namespace
}  // namespace planetrace::report
