// The parts of a step, the collectives view, and the text of `why`.
#include <fstream>
#include <random>

#include "client/diagnose/bus_bandwidth.h"
#include "client/report/formats.h"
#include "client/report/views.h"
#include "tests/client/made_job.h"

namespace planetrace::report {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::StartsWith;

void AddGlooCollective(MadeJob& job, int64_t start_us, int64_t us, int group, int sequence,
                       int members = 2) {
  const std::string name = absl::StrCat("g", group);
  job.Add(LineKind::kCollectives, start_us, us, "all_reduce",
          {Text(stat::kCollective, "all_reduce"), Int(stat::kCommunicator, group),
           Int(stat::kCollectiveSequence, sequence), Int(stat::kCollectiveBytes, 1'000'000),
           Int(stat::kCommunicatorSize, members), Text(stat::kGroupName, name)});
}

TEST(StepParts, WaitingComesOutOfThePhaseThatItFellIn) {
  for (const bool waits_in_forward : {false, true}) {
    MadeJob job;
    for (int rank = 0; rank < 2; ++rank) {
      job.AddRank(rank);
      for (int step = 0; step < 6; ++step) {
        const int64_t at = step * 10'000;
        job.AddStep(100 + step, at, 10'000);
        job.Add(LineKind::kPhases, at, 1000, std::string(kLoadingPhase));
        job.Add(LineKind::kPhases, at + 1000, 4000, std::string(kForwardPhase));
        job.Add(LineKind::kPhases, at + 5000, 4000, std::string(kBackwardPhase));
        job.Add(LineKind::kPhases, at + 9000, 500, std::string(kOptimizerPhase));
        AddGlooCollective(job, at + (waits_in_forward ? 2000 : 6000), 3000, 1, step + 1);
      }
    }
    EXPECT_THAT(Rows(StepPartsTable(**job.TryScan()), {"part", "time"}),
                ElementsAre("loading|1000", waits_in_forward ? "forward|1000" : "forward|4000",
                            waits_in_forward ? "backward|4000" : "backward|1000", "optimizer|500",
                            "exposed communication|3000", "other|500"));
  }
}

TEST(StepParts, LeaveOutStartUpAndAFinalHang) {
  MadeJob job;
  job.SetWindow(2'000'000, 0);
  for (int rank = 0; rank < 2; ++rank) {
    job.AddRank(rank);
    job.AddStep(0, 0, 100'000);
    for (int64_t step = 1; step <= 7; ++step) {
      const int64_t at = 90'000 + step * 10'000;
      const int64_t us = step < 7 ? 10'000 : 1'500'000;
      job.AddStep(step, at, us);
      job.Add(LineKind::kStream, at, 8000, "gemm");
      job.Add(LineKind::kStream, at + 8000, us - 8000, "ncclDevKernel_AllReduce");
    }
  }
  const Table table = StepPartsTable(**job.TryScan({.to = absl::Seconds(1)}));
  EXPECT_THAT(Rows(table, {"part", "time"}),
              ElementsAre("exposed communication|2000", "other|8000"));
}

TEST(Lives, HaveTheirOwnStepTimesAndANote) {
  MadeJob job;
  job.SetWindow(2'000'000, 0);
  for (int64_t life = 0; life < 2; ++life) {
    v1::Process& process = job.AddRank(0);
    process.set_job("a");
    if (life == 0) process.mutable_exit()->set_time_ns(SessionBuilder::kStartNs + 500'000'000);
    for (int64_t i = 0; i < 6; ++i) {
      job.AddStep(100 + i, life * 1'000'000 + i * 20'000, (life + 1) * 10'000);
    }
  }
  const Report report = job.View({});
  ASSERT_EQ(report.jobs.size(), 2);
  EXPECT_THAT(report.GainOf({.job = report.jobs[0].name, .speedup = 2}),
              HasSubstr("10 ms to 5 ms"));
  EXPECT_THAT(report.GainOf({.job = report.jobs[1].name, .speedup = 2}),
              HasSubstr("20 ms to 10 ms"));
  EXPECT_THAT(report.notes_on_findings, Contains(HasSubstr("was restarted 1 time")));
}

TEST(StepParts, AlwaysAddUpToTheMeanStep) {
  const absl::string_view phases[] = {kLoadingPhase, kForwardPhase, kBackwardPhase,
                                      kOptimizerPhase};
  for (int seed = 0; seed < 30; ++seed) {
    std::mt19937 random(seed);
    MadeJob job;
    for (int rank = 0; rank < 2; ++rank) {
      job.AddRank(rank);
      for (int step = 0; step < 5; ++step) {
        const int64_t at = step * 1000;
        job.AddStep(step, at, 500 + random() % 500);
        for (int i = 0; i < 4 && seed % 3 != 0; ++i) {
          job.Add(LineKind::kPhases, at + 250 * i, random() % 250,
                  std::string(phases[random() % 4]));
        }
        AddGlooCollective(job, at + random() % 1000, random() % 1500, 1, step + 1);
        if (seed % 2 == 0)
          job.Add(LineKind::kStream, at, random() % 900, "ncclDevKernel_AllReduce");
      }
    }
    const std::unique_ptr<Profile> profile = *job.TryScan();
    const Table table = StepPartsTable(*profile);
    double sum_ns = 0;
    for (const TableRow& row : table.rows) {
      EXPECT_GE(row.cells[table.Find("time")], 0) << seed;
      sum_ns += row.cells[table.Find("time")];
    }
    EXPECT_NEAR(sum_ns, profile->step_times.mean_ns(), 1) << seed;
  }
}

TEST(BusBandwidth, HasTheFactorOfEachKindInAnySpelling) {
  const auto factor = [](const char* name) { return BusBytesPerSecond(name, 1000, 4, 1e12); };
  EXPECT_EQ(factor("all_reduce"), 1.5);
  EXPECT_EQ(factor("ncclDevKernel_AllReduce_Sum_f32_RING_LL"), 1.5);
  EXPECT_EQ(factor("_allgather_base"), 0.75);
  EXPECT_EQ(factor("ReduceScatter"), 0.75);
  EXPECT_EQ(factor("all_to_all"), 0.75);
  EXPECT_EQ(factor("broadcast"), 1);
  EXPECT_TRUE(std::isnan(factor("barrier")));
  EXPECT_TRUE(std::isnan(BusBytesPerSecond("all_reduce", -1, 4, 1)));
  EXPECT_TRUE(std::isnan(BusBytesPerSecond("all_reduce", 1, 4, 0)));
}

TEST(CollectivesView, LeavesOutWaitingAndComparesAGroupWithItsPeers) {
  MadeJob job;
  for (int rank = 0; rank < 6; ++rank) {
    job.AddRank(rank);
    const int group = 1 + rank / 2;
    for (int i = 0; i < 5; ++i) {
      const int64_t transfer_us = group == 3 ? 4000 : group == 1 && i == 4 ? 2000 : 1000;
      const int64_t wait_us = rank % 2 == 0 ? 5000 : 0;
      AddGlooCollective(job, i * 20'000 + 5000 - wait_us, wait_us + transfer_us, group, i + 1);
    }
  }
  EXPECT_THAT(Rows(job.View({"collectives"}), {"group", "count", "p50", "bus_bandwidth",
                                               "worst_bus_bandwidth", "peers_p50", "max_over_p50"}),
              ElementsAre("g3|5|4000|2.5e+08|2.5e+08|1000|0", "g1|5|1000|1e+09|5e+08|2500|1",
                          "g2|5|1000|1e+09|1e+09|2500|0"));
}

std::vector<std::string> BriefOf(const Report& report, size_t width = 100) {
  const TemporaryFolder folder = *TemporaryFolder::Create();
  const std::unique_ptr<OutputFile> output = *OutputFile::Create(folder.path() / "brief");
  WriteBrief(report, width, *output);
  EXPECT_TRUE(output->Commit().ok());
  std::ifstream file(folder.path() / "brief");
  std::vector<std::string> lines;
  for (std::string line; std::getline(file, line);) lines.push_back(line);
  return lines;
}

TEST(Brief, HasVerdictEvidenceGainAdviceAndChecksInThatOrder) {
  Report report{.missing = {"node-3: failed"}, .step_ns = {{"a", 85e6}}};
  report.findings = {{.summary = "Rank 2 is slow",
                      .evidence = {"It is \033[1mlate."},
                      .job = "a",
                      .speedup = 85.0 / 45,
                      .advice = "Mend it."},
                     {.summary = "Memory grows"}};
  report.verdict = {.checked = {"Stragglers: 4 processes.", "GC pauses: 4 processes."},
                    .not_checked = {"Idle GPUs: there is none."}};
  EXPECT_THAT(BriefOf(report),
              ElementsAre("Rank 2 is slow", Not(HasSubstr("\033")), "",
                          "Mending it makes steps 1.9 times as fast: 85 ms to 45 ms.",
                          "Advice: Mend it.", "", "Also:        Memory grows",
                          "Checked:     stragglers; GC pauses", "Not checked: idle GPUs",
                          "Missing:     node-3: failed", StartsWith("Looked at:")));
  report.findings.clear();
  EXPECT_THAT(BriefOf(report), Contains("Not checked: Idle GPUs: there is none."));
}

TEST(Brief, AnyReportFitsOneScreenAndSaysThatSomethingIsMissing) {
  for (int seed = 0; seed < 100; ++seed) {
    std::mt19937 random(seed);
    const auto sentence = [&] {
      std::string text = "Word";
      for (size_t n = random() % 80; n > 0; --n)
        text += " " + std::string(random() % (seed + 1), 'x');
      return text;
    };
    const auto sentences = [&] {
      std::vector<std::string> list(random() % 12);
      for (std::string& text : list) text = sentence();
      return list;
    };
    Report report{.events = 123'456'789,
                  .samples = 1'234'567,
                  .missing = sentences(),
                  .notes_on_findings = sentences()};
    for (const std::string& summary : sentences()) {
      report.findings.push_back(
          {.summary = summary, .evidence = sentences(), .speedup = 2, .advice = sentence()});
    }
    report.verdict = {sentence(), sentences(), sentences()};
    const size_t width = 60 + random() % 41;
    const std::vector<std::string> lines = BriefOf(report, width);
    EXPECT_LE(lines.size(), 24) << seed;
    for (const std::string& line : lines) EXPECT_LE(line.size(), width) << seed;
    EXPECT_EQ(testing::Value(lines, Contains(StartsWith("Missing:"))), !report.missing.empty())
        << seed;
    EXPECT_EQ(testing::Value(lines, Contains(StartsWith("Note:"))),
              !report.notes_on_findings.empty())
        << seed;
    EXPECT_THAT(lines.back(), testing::EndsWith(" dropped")) << seed;
    for (const std::string& line : lines) {
      EXPECT_TRUE(!line.starts_with("Also:") || line.ends_with(" (2.00x)")) << line;
    }
    EXPECT_EQ(testing::Value(lines, Contains(StartsWith("Advice:"))), !report.findings.empty())
        << seed;
  }
}

}  // namespace
}  // namespace planetrace::report
