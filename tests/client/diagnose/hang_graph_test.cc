// Hangs of jobs whose collectives have groups and sequence numbers.
#include <numeric>
#include <random>

#include "absl/strings/str_join.h"
#include "client/diagnose/hangs/hangs.h"
#include "tests/client/made_job.h"

namespace planetrace::report {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::ElementsAreArray;
using testing::HasSubstr;
using testing::IsEmpty;

// Ranks that each run a program of blocking calls for as far as they can, and then hang.
class HangingJob {
 public:
  enum class Library { kGloo, kNccl };
  struct Call {
    int group = 0;
    std::string name = "all_reduce";
    int64_t bytes = 64;
    int peer = kNoRank;  // A rank of the job. Only group 0, the world, has transfers.
  };

  explicit HangingJob(int size) : programs(size), groups(1, std::vector<int>(size)) {
    std::iota(groups[0].begin(), groups[0].end(), 0);
  }

  int AddGroup(std::vector<int> members) {
    groups.push_back(std::move(members));
    return static_cast<int>(groups.size()) - 1;
  }
  void AddCollective(const Call& call) {
    for (const int rank : groups[call.group]) programs[rank].push_back(call);
  }
  void AddTransfer(int from, int to) {
    programs[from].push_back({.name = "send", .peer = to});
    programs[to].push_back({.name = "recv", .peer = from});
  }

  std::vector<Finding> Findings() {
    Run();
    MadeJob made;
    for (int rank = 0; rank < std::ssize(programs); ++rank) {
      if (!uncaptured.contains(rank)) Write(rank, made);
    }
    const std::unique_ptr<Profile> profile = *made.TryScan();
    return FindingsOnHangs(*profile, profile->jobs.at(0));
  }
  bool Waits(int rank) const { return done_[rank] < programs[rank].size(); }

  std::vector<std::vector<Call>> programs;  // A rank that gets to the end of its own is stuck.
  std::vector<std::vector<int>> groups;
  std::set<int> uncaptured;
  Library library = Library::kGloo;

 private:
  static constexpr int64_t kStartUs = 1'500'000;
  static constexpr int64_t kEndUs = 6'000'000;

  bool TryCallOf(int rank) {
    const Call& call = programs[rank][done_[rank]];
    const bool is_transfer = call.peer != kNoRank;
    const std::vector<int> members =
        is_transfer ? std::vector{rank, call.peer} : groups[call.group];
    for (const int other : members) {
      if (!Waits(other)) return false;
      const Call& its = programs[other][done_[other]];
      const bool fits =
          is_transfer ? other == rank || (its.peer == rank && its.name != call.name)
                      : its.group == call.group && its.name == call.name && its.bytes == call.bytes;
      if (!fits) return false;
    }
    for (const int other : members) ++done_[other];
    return true;
  }

  void Run() {
    done_.assign(programs.size(), 0);
    for (bool moves = true; std::exchange(moves, false);) {
      for (int rank = 0; rank < std::ssize(programs); ++rank) {
        while (Waits(rank) && TryCallOf(rank)) moves = true;
      }
    }
  }

  void AddEvent(MadeJob& made, int rank, int group, int64_t start_us, int64_t us,
                const std::string& name, std::vector<NamedStat> stats) const {
    const std::vector<int>& members = groups[group];
    const std::string label = absl::StrCat(group);
    const std::string list = absl::StrJoin(members, ",");
    stats.insert(
        stats.end(),
        {Int(stat::kCommunicator, 100 + group), Text(stat::kGroupName, label),
         Text(stat::kGroupRanks, list), Int(stat::kCommunicatorSize, std::ssize(members)),
         Int(stat::kCommunicatorRank, std::ranges::find(members, rank) - members.begin())});
    made.Add(library == Library::kGloo ? LineKind::kCollectives : LineKind::kNccl, start_us, us,
             name, stats);
  }

  void Write(int rank, MadeJob& made) const {
    made.AddRank(rank).set_world_size(static_cast<int>(programs.size()));
    const bool is_gloo = library == Library::kGloo;
    std::map<std::tuple<int, std::string, int>, int64_t> counts;
    for (size_t i = 0; i < done_[rank] + (Waits(rank) ? 1 : 0); ++i) {
      const Call& call = programs[rank][i];
      const bool is_transfer = call.peer != kNoRank;
      if (is_transfer && !is_gloo) continue;
      const int64_t count =
          ++counts[{call.group, is_gloo && !is_transfer ? "" : call.name, call.peer}];
      std::vector<NamedStat> stats = {Text(stat::kCollective, call.name),
                                      Int(stat::kCollectiveSequence, is_gloo ? count : count - 1),
                                      Int(stat::kCollectiveBytes, call.bytes)};
      if (is_transfer) stats.push_back(Int("peer", call.peer));
      const bool is_open = is_gloo && i == done_[rank];
      if (is_open) stats.push_back(Text(stat::kCut, "stop"));
      const int64_t start_us = kStartUs + 1000 * static_cast<int64_t>(i);
      AddEvent(made, rank, call.group, start_us, is_open ? kEndUs - start_us : (is_gloo ? 500 : 0),
               call.name, stats);
    }
    for (int group = 0; is_gloo && group < std::ssize(groups); ++group) {
      if (std::ranges::count(groups[group], rank) == 0) continue;
      AddEvent(made, rank, group, kEndUs - 1000, 0, "group progress",
               {Int("last_entered", counts[{group, "", kNoRank}])});
    }
    made.AddSamples(0, kEndUs,
                    Waits(rank) ? "t.py:1:2 main;libcudart.so cudaStreamSynchronize"
                                : "t.py:1:3 main;t.py:10:12 log_metrics",
                    Blocked("futex"));
  }

  std::vector<size_t> done_;
};

// Random groups, and a program that would run to its end.
HangingJob RandomHealthyJob(std::mt19937& random, bool has_transfers) {
  const int size = 3 + static_cast<int>(random() % 10);
  HangingJob job(size);
  std::vector<int> ranks = job.groups[0];
  for (int i = 0; i < 4; ++i) {
    std::ranges::shuffle(ranks, random);
    job.AddGroup({ranks.begin(), ranks.begin() + 2 + static_cast<int>(random() % (size - 2))});
  }
  job.AddCollective({});
  for (int i = 0; i < 30; ++i) {
    std::ranges::shuffle(ranks, random);
    if (has_transfers && random() % 3 == 0) {
      job.AddTransfer(ranks[0], ranks[1]);
    } else {
      job.AddCollective({static_cast<int>(random() % 5), i % 2 == 0 ? "all_reduce" : "all_gather"});
    }
  }
  job.AddCollective({});
  return job;
}

std::vector<int> RanksAtFault(const std::vector<Finding>& findings) {
  std::set<int> ranks;
  for (const Finding& finding : findings) ranks.insert(finding.ranks.begin(), finding.ranks.end());
  return {ranks.begin(), ranks.end()};
}

TEST(WaitGraph, NamesThePlantedRankAndNoOtherWhateverTheGroups) {
  for (int seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    HangingJob job = RandomHealthyJob(random, /*has_transfers=*/seed % 4 < 2);
    if (seed % 2 == 1) job.library = HangingJob::Library::kNccl;
    const int size = static_cast<int>(job.programs.size());
    const int planted = static_cast<int>(random() % size);
    job.programs[planted].resize(1 + random() % (job.programs[planted].size() - 1));
    const std::vector<Finding> findings = job.Findings();
    ASSERT_EQ(findings.size(), 1);
    EXPECT_EQ(findings[0].kind, "absent");
    EXPECT_THAT(findings[0].ranks, ElementsAre(planted));
    EXPECT_THAT(findings[0].summary, HasSubstr("t.py:12 log_metrics"));
    if (seed % 2 == 0) {
      EXPECT_EQ(findings[0].peers.size(), size - 1);
    }
  }
}

TEST(WaitGraph, BlamesNoVictimForRanksThatWereNotCaptured) {
  for (int seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    HangingJob job = RandomHealthyJob(random, /*has_transfers=*/true);
    if (seed % 2 == 1) job.library = HangingJob::Library::kNccl;
    const int planted = static_cast<int>(random() % job.programs.size());
    job.programs[planted].resize(1 + random() % (job.programs[planted].size() - 1));
    job.uncaptured = {planted, static_cast<int>(random() % job.programs.size())};
    const std::vector<Finding> findings = job.Findings();
    EXPECT_THAT(RanksAtFault(findings), IsEmpty());
    if (seed % 2 == 1) continue;
    ASSERT_EQ(findings.size(), 1);
    EXPECT_EQ(findings[0].kind, "stalled");
    EXPECT_THAT(findings[0].evidence, Contains(HasSubstr("which nobody captured")));
  }
}

TEST(WaitGraph, NamesTheRankThatCallsSomethingElse) {
  for (int seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    HangingJob job = RandomHealthyJob(random, /*has_transfers=*/false);
    if (seed % 2 == 1) job.library = HangingJob::Library::kNccl;
    const int planted = static_cast<int>(random() % job.programs.size());
    HangingJob::Call& call = job.programs[planted].back();
    call = seed % 4 < 2 ? HangingJob::Call{.name = "broadcast"} : HangingJob::Call{.bytes = 128};
    const std::vector<Finding> findings = job.Findings();
    ASSERT_EQ(findings.size(), 1);
    EXPECT_EQ(findings[0].kind, "mismatch");
    EXPECT_THAT(findings[0].ranks, ElementsAre(planted));
  }
}

TEST(WaitGraph, SeesThatARankHasSkippedACollective) {
  HangingJob job(4);
  for (int step = 0; step < 5; ++step) {
    job.AddCollective({.name = "barrier"});
    job.AddCollective({});
  }
  job.programs[2].erase(job.programs[2].begin() + 6);
  const Finding finding = job.Findings().at(0);
  EXPECT_THAT(finding.summary,
              HasSubstr("Rank 2 on node calls all_reduce where the others call barrier"));
  EXPECT_THAT(finding.evidence, Contains(HasSubstr("has skipped one and runs ahead")));
}

TEST(WaitGraph, ATieBlamesNobodyAndNeitherDoesAMajorityThatUncapturedRanksCouldTurn) {
  for (const int size : {4, 5}) {
    HangingJob job(size);
    job.AddCollective({});
    job.programs[0][0].name = job.programs[1][0].name = "barrier";
    if (size == 5) job.uncaptured = {0};
    if (size == 5) job.uncaptured.insert(4);
    const std::vector<Finding> findings = job.Findings();
    ASSERT_EQ(findings.size(), 1);
    EXPECT_EQ(findings[0].kind, "mismatch");
    EXPECT_THAT(findings[0].ranks, IsEmpty());
  }
}

TEST(WaitGraph, ACircleIsADeadlockAndThoseThatWaitForItAreVictims) {
  HangingJob job(5);
  for (int rank = 0; rank < 3; ++rank)
    job.programs[rank] = {{.name = "recv", .peer = (rank + 1) % 3}};
  job.AddCollective({});
  const Finding finding = job.Findings().at(0);
  EXPECT_EQ(finding.kind, "deadlock");
  EXPECT_THAT(finding.ranks, ElementsAre(0, 1, 2));
  EXPECT_THAT(finding.peers, ElementsAre(3, 4));
}

// Either order of the two groups leaves one of the pair alone, so only the earlier steps tell.
TEST(WaitGraph, TheOneRankThatTakesTwoGroupsInTheOtherOrderIsAtFault) {
  for (const auto library : {HangingJob::Library::kGloo, HangingJob::Library::kNccl}) {
    for (const bool world_is_first : {true, false}) {
      HangingJob job(4);
      job.library = library;
      const int pair = job.AddGroup({0, 1});
      for (int step = 0; step < 3; ++step) {
        job.AddCollective({world_is_first ? 0 : pair});
        job.AddCollective({world_is_first ? pair : 0});
      }
      std::swap(job.programs[1][4], job.programs[1][5]);
      const Finding finding = job.Findings().at(0);
      EXPECT_EQ(finding.kind, "deadlock");
      EXPECT_THAT(finding.ranks, ElementsAre(1));
    }
  }
}

TEST(WaitGraph, ACircleShowsInTheKernelsThatRunThoughAllHaveQueuedBoth) {
  MadeJob job;
  for (int rank = 0; rank < 3; ++rank) {
    job.AddRank(rank);
    for (const int group : {5, 6}) {
      std::vector<NamedStat> stats = {Text(stat::kCollective, "AllReduce"),
                                      Int(stat::kCommunicator, group),
                                      Int(stat::kCollectiveSequence, 9)};
      job.Add(LineKind::kNccl, group, 0, "AllReduce", stats);
      if ((rank == 2) != (group == 6)) continue;
      stats.push_back(Text(stat::kCut, "stop"));
      job.Add(LineKind::kStream, 10, 3'000'000, "ncclDevKernel_AllReduce", stats);
    }
  }
  const Finding finding = job.View({}).findings.at(0);
  EXPECT_EQ(finding.kind, "deadlock");
  EXPECT_THAT(finding.ranks, ElementsAre(2));
}

// In each of ten steps, four hosts queue a call in each of two groups, and then all wait for their
// GPUs. Rank 1 takes the groups in the other order in the steps `crossed`.
std::vector<std::string> VerdictsOnQueues(const std::set<int>& crossed) {
  constexpr int64_t kStepUs = 100'000;
  MadeJob job;
  for (int rank = 0; rank < 4; ++rank) {
    job.AddRank(rank).set_world_size(4);
    for (int step = 0; step < 10; ++step) {
      job.AddStep(100 + step, step * kStepUs, kStepUs);
      for (const int group : {1, 2}) {
        const int place = rank == 1 && crossed.contains(step) ? 3 - group : group;
        job.Add(LineKind::kNccl, step * kStepUs + place, 0, "AllReduce",
                {Text(stat::kCollective, "AllReduce"), Int(stat::kCommunicator, group),
                 Int(stat::kCollectiveSequence, step)});
      }
    }
    job.AddSamples(10 * kStepUs, 5'000'000, "t.py:1:2 main;libcudart.so cudaStreamSynchronize");
  }
  return Verdicts(job.View({}));
}

TEST(WaitGraph, ACircleShowsInTheOrderOfQueuesUnlessTheJobHasOutlivedThat) {
  EXPECT_THAT(VerdictsOnQueues({9}), ElementsAre("deadlock 1"));
  EXPECT_THAT(VerdictsOnQueues({8, 9}), ElementsAre("deadlock 1"));
  EXPECT_THAT(VerdictsOnQueues({}), ElementsAre("stalled "));
  EXPECT_THAT(VerdictsOnQueues({4}), ElementsAre("stalled "));
  EXPECT_THAT(VerdictsOnQueues({4, 9}), ElementsAre("stalled "));
}

TEST(WaitGraph, ManyRanksThatAreAbsentAlikeGiveOneFindingWithFewArrows) {
  constexpr int kStages = 16;
  constexpr int kWidth = 8;
  HangingJob job(kStages * kWidth);
  for (int rank = 0; rank < (kStages - 1) * kWidth; ++rank) job.AddTransfer(rank, rank + kWidth);
  for (int rank = 0; rank < kWidth; ++rank) job.programs[rank].clear();
  const std::vector<Finding> findings = job.Findings();
  ASSERT_EQ(findings.size(), 1);
  EXPECT_THAT(findings[0].ranks, ElementsAreArray(job.groups[0].data(), kWidth));
  EXPECT_LE(findings[0].waits.size(), 6);
  EXPECT_EQ(findings[0].waits[0].waiting.size(), kWidth);
  EXPECT_EQ(findings[0].peers.size(), (kStages - 1) * kWidth);
}

// Every host has queued collectives 5 and 6. The GPU of rank 1 has not got past 5.
Finding FindingOnRankThatFellBehind(LineKind line, const std::string& name) {
  MadeJob job;
  job.SetWindow(3'000'000, 0);
  for (int rank = 0; rank < 4; ++rank) {
    job.AddRank(rank).set_world_size(4);
    for (const int sequence : {5, 6}) {
      const int group = sequence;
      const bool is_open = rank == 1 || sequence == 6;
      std::vector<NamedStat> stats = {
          Text(stat::kCollective, "all_reduce"), Int(stat::kCommunicator, group),
          Int(stat::kCollectiveSequence, sequence), Text(stat::kGroupRanks, "0-3")};
      if (is_open) stats.push_back(Text(stat::kCut, "stop"));
      job.Add(line, sequence, is_open ? 3'000'000 : 1, name, stats, /*line=*/group);
    }
  }
  return job.View({}).findings.at(0);
}

TEST(WaitGraph, ARankWhoseGpuHasStoppedIsAtFaultThoughItHasEnteredEverything) {
  const Finding finding = FindingOnRankThatFellBehind(LineKind::kStream, "ncclDevKernel_AllReduce");
  EXPECT_THAT(finding.ranks, ElementsAre(1));
  EXPECT_EQ(finding.cause, RootCause::kGpu);
}

TEST(WaitGraph, NoGpuIsBlamedOnGloo) {
  const Finding finding = FindingOnRankThatFellBehind(LineKind::kCollectives, "all_reduce");
  EXPECT_THAT(finding.ranks, ElementsAre(1));
  EXPECT_EQ(finding.cause, RootCause::kUnknown);
  EXPECT_THAT(finding.summary, testing::Not(HasSubstr("GPU")));
}

}  // namespace
}  // namespace planetrace::report
