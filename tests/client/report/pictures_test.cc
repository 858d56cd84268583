#include "client/report/pictures.h"

#include <fstream>
#include <numeric>
#include <random>

#include "client/report/formats.h"
#include "client/report/picture_data.h"
#include "tests/client/made_job.h"

namespace planetrace::report {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::Field;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;
using testing::UnorderedElementsAre;

constexpr int64_t kPictureMs = 1'000'000'000;

// One job of ranks that make `steps` steps of 100 ms. Each works for 30 ms and then waits in an
// all-reduce, but for the slow one, which works for 90 ms.
std::unique_ptr<Profile> ProfileToDraw(int ranks, int slow_rank = -1, int steps = 20) {
  auto profile = std::make_unique<Profile>();
  profile->window = {0, 100 * kPictureMs * steps};
  profile->hosts = {{"node"}};
  Job& job = profile->jobs.emplace_back(Job{.name = "job"});
  for (int rank = 0; rank < ranks; ++rank) {
    ProcessProfile& process = profile->processes.emplace_back();
    process.rank = rank;
    process.label = absl::StrCat("rank ", rank);
    process.seen = profile->window;
    for (int i = 0; i < steps; ++i) {
      const Interval step{100 * kPictureMs * i, 100 * kPictureMs * (i + 1)};
      const Interval wait{step.start_ps + (rank == slow_rank ? 90 : 30) * kPictureMs, step.end_ps};
      process.steps.push_back({step, i, 0, wait.ps()});
      process.collectives.push_back({wait, i, 0, profile->names.Intern("all_reduce")});
    }
    job.members.push_back(rank);
  }
  return profile;
}

std::vector<int> ProcessesFromTo(int first, int last) {
  std::vector<int> processes(last - first + 1);
  std::iota(processes.begin(), processes.end(), first);
  return processes;
}

// With a star for those at fault.
template <typename Item>
std::string StarredLabel(const Item& item) {
  return item.label + (item.is_at_fault ? "*" : "");
}

std::vector<std::string> LaneLabels(const RankTimeline& timeline) {
  std::vector<std::string> labels;
  labels.reserve(timeline.lanes.size());
  for (const RankTimeline::Lane& lane : timeline.lanes) labels.push_back(StarredLabel(lane));
  return labels;
}

std::vector<std::string> ArrowTexts(const WaitGraph& graph) {
  std::vector<std::string> texts;
  texts.reserve(graph.arrows.size());
  for (const WaitGraph::Arrow& arrow : graph.arrows) {
    texts.push_back(absl::StrCat(StarredLabel(graph.nodes[arrow.from]), " > ",
                                 StarredLabel(graph.nodes[arrow.to]), ": ", arrow.where));
  }
  return texts;
}

// Each frame as its stack, with its own and its usual milliseconds.
std::vector<std::string> ComparedStacks(const FlameComparison& comparison) {
  std::vector<std::string> stacks;
  std::vector<std::string> texts;
  for (const FlameComparison::Frame& frame : comparison.frames) {
    stacks.push_back((frame.parent < 0 ? "" : stacks.at(frame.parent) + ";") +
                     ShortFrameName(frame.name));
    texts.push_back(
        absl::StrCat(stacks.back(), " ", frame.own_ns / 1e6, "/", frame.usual_ns / 1e6));
  }
  return texts;
}

void KillAt(ProcessProfile& process, int64_t time_ps) {
  process.ending = std::make_shared<Ending>(Ending{.time_ps = time_ps});
  process.ending->record.mutable_exit()->set_signal(9);
  process.ending->record.mutable_exit()->set_time_ns(1);
}

TEST(TimelinePicture, ShowsTypicalStepsOfAFaultThatIsAlwaysThere) {
  const auto profile = ProfileToDraw(4, /*slow_rank=*/2);
  const RankTimeline timeline =
      MakeRankTimeline(*profile, FindingAbout(*profile, {2}, "straggler")).value();
  EXPECT_THAT(LaneLabels(timeline), ElementsAre("rank 0", "rank 1", "rank 2*", "rank 3"));
  EXPECT_FALSE(timeline.incident);
  EXPECT_EQ(timeline.lanes[2].steps.size(), 4);
  EXPECT_EQ(timeline.lanes[2].waits.at(0).ps(), 10 * kPictureMs);
  EXPECT_EQ(timeline.lanes[3].waits.at(0).ps(), 70 * kPictureMs);
}

TEST(TimelinePicture, ShowsAHangWithTheStepsBeforeIt) {
  const auto profile = ProfileToDraw(3);
  Finding finding = FindingAbout(*profile, {1}, "absent");
  finding.when = {2000 * kPictureMs, profile->window.end_ps = 3000 * kPictureMs};
  for (const int i : {0, 2}) {
    profile->processes[i].open = {{{finding.when, 31, 0, profile->names.Intern("barrier")}}};
  }
  const RankTimeline timeline = MakeRankTimeline(*profile, finding).value();
  EXPECT_EQ(timeline.window.start_ps, 1600 * kPictureMs);
  EXPECT_EQ(timeline.window.end_ps, 3000 * kPictureMs);
  EXPECT_EQ(timeline.lanes[0].open_name, "barrier 31");
  EXPECT_EQ(timeline.lanes[1].open.ps(), 0);
}

TEST(TimelinePicture, ShowsEachDeathAndBlamesNoExample) {
  const auto profile = ProfileToDraw(3);
  KillAt(profile->processes[1], 1500 * kPictureMs);
  KillAt(profile->processes[2], 1700 * kPictureMs);
  Finding finding = FindingAbout(*profile, {1}, "died");
  const RankTimeline timeline = MakeRankTimeline(*profile, finding).value();
  EXPECT_THAT(LaneLabels(timeline), ElementsAre("rank 0", "rank 1*", "rank 2"));
  EXPECT_EQ(timeline.lanes[0].ending, "");
  EXPECT_THAT(timeline.lanes[1].ending, HasSubstr("SIGKILL"));
  EXPECT_EQ(timeline.lanes[2].end_ps, 1700 * kPictureMs);

  finding.ranks.clear();
  EXPECT_THAT(LaneLabels(MakeRankTimeline(*profile, finding).value()),
              ElementsAre("rank 0", "rank 1", "rank 2"));
}

TEST(TimelinePicture, ShowsWhenOneProcessCompiles) {
  const auto profile = ProfileToDraw(1);
  Finding finding{.kind = "recompilation", .when = {1010 * kPictureMs, 1025 * kPictureMs}};
  profile->processes[0].signs.compilations = {{{0, kPictureMs}}, {finding.when}};
  profile->processes[0].signs.compilations[1].function = profile->names.Intern("forward");
  const RankTimeline timeline = MakeRankTimeline(*profile, finding).value();
  ASSERT_EQ(timeline.lanes.at(0).compilations.size(), 1);
  EXPECT_EQ(timeline.lanes[0].compilations[0].start_ps, finding.when.start_ps);
  EXPECT_EQ(timeline.names.at(timeline.lanes[0].compilations[0].name), "forward");
}

TEST(TimelinePicture, FoldsOnlyRanksThatAreAlike) {
  const auto profile = ProfileToDraw(1024, /*slow_rank=*/300, /*steps=*/5);
  const RankTimeline timeline =
      MakeRankTimeline(*profile, FindingAbout(*profile, {700}, "straggler")).value();
  EXPECT_THAT(LaneLabels(timeline), testing::IsSupersetOf({"rank 300", "rank 700*"}));
  EXPECT_LE(timeline.lanes.size(), 20);
}

TEST(TimelinePicture, StaysSmallAndLosesNoRankAndNoWaiting) {
  std::mt19937 random(5);
  for (int round = 0; round < 20; ++round) {
    const int ranks = 2 + static_cast<int>(random() % 80);
    const auto profile = ProfileToDraw(ranks);
    for (ProcessProfile& process : profile->processes) {
      process.collectives.clear();
      const int64_t mean_ps = kPictureMs << (random() % 6);
      std::uniform_int_distribution<int64_t> length(1, 2 * mean_ps);
      for (int64_t at = 0; at < 1900 * kPictureMs; at += length(random)) {
        process.collectives.push_back({{at, at + length(random) / 2}});
      }
    }
    const std::vector<int> culprits =
        ProcessesFromTo(static_cast<int>(random() % ranks), ranks - 1);
    Finding finding = FindingAbout(*profile, culprits, "slow_steps");
    finding.when = profile->window;
    const RankTimeline timeline = MakeRankTimeline(*profile, finding).value();
    int processes = 0;
    size_t at_fault = 0;
    size_t waits = 0;
    for (const RankTimeline::Lane& lane : timeline.lanes) {
      processes += lane.processes;
      at_fault += lane.is_at_fault ? lane.processes : 0;
      waits += lane.waits.size();
      int64_t covered_ps = 0;
      for (const RankTimeline::Span& wait : lane.waits) covered_ps += wait.covered_ps;
      EXPECT_GE(covered_ps, lane.least_waited_ps);
      EXPECT_LE(covered_ps, lane.most_waited_ps);
    }
    EXPECT_EQ(processes, ranks);
    EXPECT_EQ(at_fault, culprits.size());
    EXPECT_LE(timeline.lanes.size(), 32);
    EXPECT_LE(waits, 10'000);
  }
}

TEST(WaitPicture, GivesARankThatWaitsAndIsAwaitedOneNode) {
  const auto profile = ProfileToDraw(6);
  Finding finding = FindingAbout(*profile, {5}, "absent");
  finding.waits = {{{0, 1, 2}, {3}, "all_reduce 7"}, {{3, 4}, {5}, "all_gather 2"}};
  EXPECT_THAT(ArrowTexts(MakeWaitGraph(*profile, finding).value()),
              ElementsAre("ranks 0-2 > rank 3: all_reduce 7", "rank 3 > rank 5*: all_gather 2",
                          "rank 4 > rank 5*: all_gather 2"));
}

TEST(WaitPicture, FoldsManyGroupsByTheirDistanceFromTheCulprit) {
  const auto profile = ProfileToDraw(1024, -1, /*steps=*/0);
  Finding finding = FindingAbout(*profile, {0}, "absent");
  finding.waits = {{ProcessesFromTo(1, 31), {0}, "tensor"}};
  for (int i = 1; i < 32; ++i) {
    finding.waits.push_back({ProcessesFromTo(32 * i, 32 * i + 31), {i}, absl::StrCat(i), 1.0 * i});
  }
  EXPECT_THAT(ArrowTexts(MakeWaitGraph(*profile, finding).value()),
              ElementsAre("ranks 1-31 > rank 0*: tensor", "ranks 32-1023 > ranks 1-31: 31"));
}

TEST(WaitPicture, KeepsACircleOfAnySizeClosed) {
  for (const int ranks : {2, 3, 10, 11, 1024}) {
    const auto profile = ProfileToDraw(ranks, -1, /*steps=*/0);
    Finding finding = FindingAbout(*profile, ProcessesFromTo(0, ranks - 1), "deadlock");
    for (int i = 0; i < ranks; ++i) finding.waits.push_back({{i}, {(i + 1) % ranks}, "recv"});
    const WaitGraph graph = MakeWaitGraph(*profile, finding).value();
    ASSERT_LE(graph.nodes.size(), 10);
    ASSERT_EQ(graph.arrows.size(), graph.nodes.size());
    int at = 0;
    int passed = 0;
    for (size_t i = 0; i < graph.nodes.size(); ++i) {
      passed += graph.nodes[at].processes;
      at = graph.arrows[at].to;
    }
    EXPECT_EQ(at, 0);
    EXPECT_EQ(passed, ranks);
  }
}

// Each rank spends 100 ms in `load` and 100 ms in `wait`. Rank 1 then loads on, and the rest wait.
std::unique_ptr<Profile> ScanSampledRanks(MadeJob& job, int ranks) {
  const std::string load =
      "t.py:1:4 main;/site-packages/a.py:1:2 next;/site-packages/a.py:5:6 pass;t.py:7:8 load";
  const std::string wait = "t.py:1:5 main;t.py:10:11 wait;libc.so futex";
  for (int rank = 0; rank < ranks; ++rank) {
    job.AddRank(rank);
    job.AddSamples(0, 100'000, load);
    job.AddSamples(100'000, 100'000, wait);
    job.AddSamples(200'000, 300'000, rank == 1 ? load : wait);
  }
  return *job.TryScan();
}

TEST(FlamePicture, ComparesTheCulpritWithTheMeanOfItsPeers) {
  MadeJob job;
  const auto profile = ScanSampledRanks(job, 3);
  Finding finding = FindingAbout(*profile, {1}, "straggler");
  finding.peers = {0, 2};
  const std::vector<FlameComparison> flames = CompareFlames(*profile, finding);
  ASSERT_EQ(flames.size(), 1);
  EXPECT_EQ(flames[0].usual_label, "the mean of 2 peers");
  EXPECT_THAT(ComparedStacks(flames[0]),
              UnorderedElementsAre("t.py:1 main 500/500", "t.py:1 main;a.py:1 next 400/100",
                                   "t.py:1 main;a.py:1 next;t.py:7 load 400/100",
                                   "t.py:1 main;t.py:10 wait 100/400"));

  finding.cause = RootCause::kLoader;
  for (ProcessProfile& process : profile->processes) process.worker_times = process.code_times;
  EXPECT_EQ(CompareFlames(*profile, finding).at(0).title, "Worker processes");
  finding.when = {200 * kPictureMs, 500 * kPictureMs};
  EXPECT_THAT(CompareFlames(*profile, finding),
              ElementsAre(Field(&FlameComparison::title, "Worker processes"),
                          Field(&FlameComparison::title, "During the incident")));
}

TEST(FlamePicture, ShowsTheRunningLinesOfAnIncident) {
  MadeJob job;
  const auto profile = ScanSampledRanks(job, 3);
  Finding finding = FindingAbout(*profile, {1}, "absent");
  finding.when = {250 * kPictureMs, 500 * kPictureMs};
  finding.waits = {{{0, 2}, {1}, "barrier"}};
  EXPECT_THAT(ComparedStacks(CompareFlames(*profile, finding).at(0)),
              testing::IsSupersetOf(
                  {"t.py:4 main;a.py:2 next;t.py:8 load 250/0", "t.py:5 main;t.py:11 wait 0/250"}));

  // With no peers it is compared with its other 250 ms.
  finding.waits.clear();
  EXPECT_THAT(ComparedStacks(CompareFlames(*profile, finding).at(0)),
              Contains("t.py:4 main;a.py:2 next;t.py:8 load 250/150"));
}

TEST(Pictures, AreLeftOutWhereTheDataIsMissing) {
  const auto profile = ProfileToDraw(4, -1, /*steps=*/0);
  Finding finding = FindingAbout(*profile, {1}, "stalled");
  finding.peers = {0, 2};
  finding.when = {0, kPictureMs};
  finding.waits = {{{0, 1}, {}, "barrier"}};
  EXPECT_THAT(MakePictures(*profile, {finding, Finding{.kind = "gpu_idle"}}), IsEmpty());
  EXPECT_THAT(MakePictures(Profile(), {Finding{.kind = "gpu_idle"}}), IsEmpty());
}

TEST(Pictures, ThatWouldNotFitAreDroppedWithANote) {
  const auto profile = ProfileToDraw(2, -1, /*steps=*/0);
  profile->window = {0, 800 * kPictureMs};
  for (int i = 0; i < 1600; ++i) {
    const NameId name = profile->names.Intern(absl::StrCat(i, std::string(600, '<')));
    const int64_t start_ps = i / 2 * kPictureMs;
    profile->processes[i % 2].collectives.push_back({{start_ps, start_ps + 5}, i, 0, name});
  }
  Report report{.findings = {FindingAbout(*profile, {1}, "slow_steps")}};
  report.findings[0].when = profile->window;
  report.pictures = MakePictures(*profile, report.findings);
  ASSERT_EQ(report.pictures.size(), 1);
  const MadeJob job;
  const std::filesystem::path path = job.scratch() / "report.html";
  const std::unique_ptr<OutputFile> output = *OutputFile::Create(path);
  WriteHtml(report, *output);
  ASSERT_TRUE(output->Commit().ok());
  std::ifstream file(path);
  const std::string page(std::istreambuf_iterator<char>(file), {});
  EXPECT_LT(page.size(), 5'000'000);
  EXPECT_THAT(page, HasSubstr("pictures are left out"));
  EXPECT_THAT(page, Not(HasSubstr(R"("timeline":{)")));
}

}  // namespace
}  // namespace planetrace::report
