#include "client/session/jobs.h"

#include <gmock/gmock.h>

#include <random>
#include <set>

#include "absl/strings/str_split.h"
#include "client/export/chrome_export.h"
#include "client/export/perfetto_export.h"
#include "proto/xplane/vocabulary.h"
#include "re2/re2.h"
#include "tests/support/session_builder.h"

namespace planetrace {
namespace {

struct JobMember {
  std::string job;
  int rank = 0;
  int world_size = 0;
  const char* role = kRankRole;
  int pid = 0;
};

void Describe(const JobMember& member, v1::Process& process) {
  process.set_job(member.job);
  process.set_rank(member.rank);
  process.set_world_size(member.world_size);
  process.set_role(member.role);
  process.set_pid(member.pid != 0 ? member.pid : 100 + member.rank);
}

v1::Manifest HostWith(const std::vector<JobMember>& members, const std::string& name = "node") {
  v1::Manifest manifest;
  v1::Host& host = *manifest.add_hosts();
  host.set_name(name);
  for (const JobMember& member : members) Describe(member, *host.add_processes());
  return manifest;
}

Chunk ThreadChunk(const std::string& thread_name, int64_t start_ps) {
  ChunkBuilder chunk(kHostPlane);
  const LineInfo line{7, LineKind::kScopes, thread_name, SessionBuilder::kStartNs};
  chunk.Add(chunk.RunOf(line), start_ps, 1000, "work");
  return chunk.Finish();
}

TEST(SplitJobs, TheHostThatSaysLocalhostJoinsTheOthers) {
  const auto job_of_first = [](const std::vector<JobMember>& members) {
    v1::Manifest manifest = HostWith(members);
    ReconcileJobNames(manifest);
    return manifest.hosts(0).processes(0).job();
  };
  const std::string local = "slurm-7/localhost:29500@gpu1";
  EXPECT_EQ(job_of_first({{local, 0, 2}, {"slurm-7/10.0.0.1:29500", 1, 2}}),
            "slurm-7/10.0.0.1:29500");
  EXPECT_EQ(job_of_first({{local, 0, 2}, {"slurm-8/gpu1:29500", 1, 2}}), local);
  EXPECT_EQ(job_of_first({{local, 0, 2}, {"slurm-7/gpu1:29501", 1, 2}}), local);
  EXPECT_EQ(job_of_first({{local, 0, 2}, {"slurm-7/gpu1:29500", 1, 3}}), local);
  EXPECT_EQ(job_of_first({{local, 0, 2}, {"slurm-7/gpu1:29500", 0, 2}}), local);
  EXPECT_EQ(job_of_first({{local, 0, 2}, {"slurm-7/localhost:29500@gpu2", 1, 2}}), local);
  EXPECT_EQ(job_of_first({{local, 0, 2}, {"slurm-7/a:29500", 1, 2}, {"slurm-7/b:29500", 1, 2}}),
            local);
  EXPECT_EQ(job_of_first({{"gpu1:5", 1, 2}, {"gpu1:5", 1, 16}}), "gpu1:5/world-of-2");
  EXPECT_EQ(job_of_first({{"gpu1:5", 1, 16}, {"gpu1:5", 1, 2}}), "gpu1:5");
}

TEST(MissingRanks, TheRangesAreExactlyTheAbsentRanks) {
  std::mt19937 random(1);
  for (int round = 0; round < 300; ++round) {
    const int world_size = 1 + static_cast<int>(random() % 30);
    std::vector<JobMember> members;
    std::set<int> absent;
    for (int rank = 0; rank < world_size; ++rank) {
      const bool is_here = random() % 3 != 0 || rank == round % world_size;
      members.push_back({"a", rank, world_size, is_here ? kRankRole : kWorkerRole});
      members.push_back({"b", rank, world_size});
      if (!is_here) absent.insert(rank);
    }
    std::set<int> named;
    for (const std::string& warning : MissingRankWarnings(HostWith(members))) {
      std::string list;
      ASSERT_TRUE(RE2::PartialMatch(warning, R"(ranks? (.*) of \d+ in the job a:)", &list));
      for (const absl::string_view range : absl::StrSplit(list, ", ")) {
        const std::vector<std::string> ends = absl::StrSplit(range, '-');
        for (int i = std::stoi(ends[0]); i <= std::stoi(ends.back()); ++i) named.insert(i);
      }
    }
    EXPECT_EQ(named, absent);
  }
}

TEST(MissingRanks, AHugeWorldIsOneRange) {
  EXPECT_THAT(MissingRankWarnings(HostWith({{"a", 0, INT32_MAX}})),
              testing::ElementsAre(testing::HasSubstr("ranks 1-2147483646 of 2147483647:")));
}

TEST(MissingRanks, RanksOfAnOlderDaemonCountForAnyJob) {
  EXPECT_THAT(MissingRankWarnings(HostWith({{"a", 0, 2}, {"", 1, 2, ""}})), testing::IsEmpty());
}

TEST(KnownJobs, RenamesOnlyWhatCannotBeTheSameJob) {
  const auto name_after = [](const std::vector<JobMember>& members, const std::string& host) {
    v1::Manifest added = HostWith(members, host);
    KnownJobs known;
    known.Add(HostWith({{"a", 0, 4}, {"a", 1, 4}, {"a#2", 0, 8}}, "node-2").hosts(0));
    known.KeepApart(added);
    return added.hosts(0).processes().rbegin()->job();
  };
  EXPECT_EQ(name_after({{"a", 2, 4}, {"a", 3, 4}}, "other"), "a");
  EXPECT_EQ(name_after({{"a", 0, 4}}, "node"), "a");
  EXPECT_EQ(name_after({{"b", 0, 4}}, "other"), "b");
  EXPECT_EQ(name_after({{"a", 0, 4}}, "other"), "a#3");
  EXPECT_EQ(name_after({{"a", 0, 4, kRankRole, 9}, {"a", -1, 0, kLauncherRole}}, "node"), "a#3");
  EXPECT_EQ(name_after({{"a", 5, 8}}, "other"), "a#2");
}

TEST(ChromePerRank, KeepsJobsApartAndCountsOnlyRanks) {
  SessionBuilder builder;
  builder.AddHost("node");
  const std::vector<JobMember> members = {{"a", -1, 0, kLauncherRole},
                                          {"a", 0, 0, kWorkerRole, 7},
                                          {"a", 0, 2},
                                          {"a", 1, 2},
                                          {"b", 0, 0, kRankRole, 8},
                                          {"b", 2, 0},
                                          {"", -1, 0, kOtherRole, 9}};
  for (const JobMember& member : members) {
    Describe(member, builder.AddProcess(0));
    builder.AddChunk(ThreadChunk("main", 0));
  }
  Session session = builder.Open();
  const std::filesystem::path folder = builder.scratch() / "out";
  const absl::StatusOr<std::vector<RankFile>> written = ExportChromePerRank(session, folder);
  ASSERT_TRUE(written.ok());
  std::map<std::string, std::string> stated;
  for (const RankFile& file : *written) {
    RE2::PartialMatch(*ReadFile(file.path, 1 << 20), R"("world_size": (\d+))",
                      &stated[file.path.lexically_relative(folder)]);
  }
  const std::map<std::string, std::string> expected = {
      {"job-1/rank-0.json", "2"}, {"job-1/rank-1.json", "2"},   {"job-2/rank-0.json", "3"},
      {"job-2/rank-2.json", "3"}, {"other/process-1.json", ""}, {"other/process-2.json", ""}};
  EXPECT_EQ(stated, expected);
  EXPECT_THAT(*ReadFile(folder / "job-1/rank-0.json", 1 << 20), testing::HasSubstr("(pid 7)"));
}

TEST(PerfettoExport, NamesATrackOnceWithItsLastName) {
  SessionBuilder builder;
  builder.AddHost("node");
  builder.AddProcess(1);
  builder.AddChunk(ThreadChunk("python3", 0));
  builder.AddChunk(ThreadChunk("pt_autograd", 1'000'000'000));
  Session session = builder.Open();
  ASSERT_TRUE(ExportPerfetto(session, builder.scratch() / "t.pftrace").ok());
  const std::string trace = *ReadFile(builder.scratch() / "t.pftrace", 1 << 20);
  EXPECT_THAT(trace, testing::HasSubstr("pt_autograd"));
  EXPECT_THAT(trace, testing::Not(testing::HasSubstr("python3")));
}

}  // namespace
}  // namespace planetrace
