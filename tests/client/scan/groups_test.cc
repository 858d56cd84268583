#include "tests/client/made_job.h"

namespace planetrace::report {
namespace {

constexpr int64_t kGroupsWindowUs = 2'000'000;

// An event of the tracer of torch.distributed, in a group of ranks 0 to 2.
void AddIssued(MadeJob& job, const char* name, int sequence, int64_t start_us, int64_t us,
               std::vector<NamedStat> stats = {}) {
  stats.insert(stats.end(), {Text(stat::kCollective, name), Int(stat::kCommunicator, 7),
                             Int(stat::kCollectiveSequence, sequence), Text(stat::kGroupName, "dp"),
                             Text(stat::kGroupRanks, "0-2"), Int(stat::kCommunicatorSize, 3)});
  job.Add(LineKind::kCollectives, start_us, us, name, stats);
}

void AddGroupProgress(MadeJob& job, int communicator, const char* members, int entered) {
  job.Add(LineKind::kCollectives, 100'000, 0, "group progress",
          {Int(stat::kCommunicator, communicator), Text(stat::kGroupRanks, members),
           Int("last_entered", entered), Int("last_finished", entered)});
}

TEST(Groups, ACollectiveThatTwoTracersSawCountsOnceAndKeepsItsFacts) {
  MadeJob job;
  job.AddRank(0);
  AddIssued(job, "all_reduce", 41, 100, 50,
            {Int(stat::kCollectiveBytes, 64), Text(stat::kCollectiveType, "float16")});
  job.Add(LineKind::kRanges, 110, 45, "gloo:all_reduce");
  AddIssued(job, "barrier", 42, 200, 900, {Text(stat::kCut, "stop")});
  const std::unique_ptr<Profile> profile = *job.TryScan();

  const ProcessProfile& process = profile->processes[0];
  ASSERT_EQ(process.collectives.size(), 1);
  const Collective& item = process.collectives[0];
  const analysis::Names& names = profile->names;
  EXPECT_EQ(absl::StrCat(names[item.group], " ", names[item.members], " ", item.sequence, " ",
                         item.bytes, " ", names[item.type]),
            "dp 0-2 41 64 float16");
  ASSERT_EQ(process.groups.size(), 1);
  EXPECT_EQ(process.groups[0].last_entered, 42);
  EXPECT_EQ(process.groups[0].last_finished, 41);
}

TEST(Groups, MembersOfACommunicatorAreJoinedOnlyIfAllWereCaptured) {
  MadeJob job;
  for (const auto& [rank, own_rank] : {std::pair{5, 0}, {2, 1}}) {
    job.AddRank(rank);
    for (const int size : {2, 3}) {
      job.Add(LineKind::kNccl, size, 0, "AllReduce",
              {Int(stat::kCommunicator, size), Int(stat::kCollectiveSequence, 0),
               Int(stat::kCommunicatorRank, own_rank), Int(stat::kCommunicatorSize, size)});
    }
  }
  const std::unique_ptr<Profile> profile = *job.TryScan();
  for (const ProcessProfile& process : profile->processes) {
    ASSERT_EQ(process.collectives.size(), 2);
    EXPECT_EQ(profile->names[process.collectives[0].members], "5,2");
    EXPECT_EQ(process.collectives[1].members, analysis::kNoName);
  }
}

TEST(Groups, OnlyAMemberThatHasNotEnteredIsAbsent) {
  for (const int entered : {8, 9}) {
    MadeJob job;
    job.SetWindow(kGroupsWindowUs, 0);
    for (int rank = 0; rank < 4; ++rank) {
      job.AddRank(rank);
      if (rank < 2) {
        AddIssued(job, "broadcast", 9, 0, kGroupsWindowUs, {Text(stat::kCut, "start and stop")});
      } else {
        AddGroupProgress(job, rank == 2 ? 7 : 8, rank == 2 ? "0-2" : "3", rank == 2 ? entered : 0);
      }
    }
    EXPECT_THAT(Verdicts(job.View({"stragglers"})),
                testing::ElementsAre(entered == 8 ? "absent 2" : "stalled "));
  }
}

TEST(Groups, AReceiveThatStaysPostedWhileTheJobGoesOnIsNoHang) {
  MadeJob job;
  for (int rank = 0; rank < 3; ++rank) {
    job.AddRank(rank);
    if (rank == 0) {
      AddIssued(job, "recv", 1, 0, kGroupsWindowUs,
                {Int("peer", 1), Text(stat::kCut, "start and stop")});
    }
    for (int i = 0; i < 19; ++i) AddIssued(job, "all_reduce", i + 1, 100'000L * (i + 1), 500);
  }
  EXPECT_THAT(job.View({"stragglers"}).findings, testing::IsEmpty());
}

}  // namespace
}  // namespace planetrace::report
