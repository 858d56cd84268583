#include <fstream>
#include <random>

#include "client/report/formats.h"
#include "client/scan/in_order.h"
#include "tests/client/made_job.h"

namespace planetrace::report {
namespace {

// Each rank has some of the job's scopes, kernels, calls and stacks, and meets them in an order of
// its own. So the ids of a batch's profile differ from the whole's.
class VariedJob : public MadeJob {
 public:
  explicit VariedJob(uint64_t seed) : random_(seed) {
    const int ranks = 6 + Below(3);
    for (int rank = 0; rank < ranks; ++rank) {
      if (rank % 3 == 0) AddHost(absl::StrCat("node", rank));
      AddRank(rank);
      AddTraining(rank);
      if (Below(2) == 0) continue;
      AddRank(rank).set_role(kWorkerRole);
      AddSamples(0, 5000 + Below(5000), absl::StrCat("data.py:1:2 load;", AnyOf("libz.so zip")));
    }
  }

 private:
  static constexpr int64_t kSteps = 6;
  static constexpr int64_t kStepUs = 200'000;

  int Below(int limit) { return static_cast<int>(random_() % limit); }
  std::string AnyOf(absl::string_view stem) { return absl::StrCat(stem, Below(4)); }

  void AddTraining(int rank) {
    const bool has_timed_calls = Below(2) == 0;
    const std::string made_file = absl::StrCat("/tmp/tmpabcdefg", rank, "/made.py:3 run");
    for (int64_t step = 0; step < kSteps; ++step) {
      const int64_t at = step * kStepUs;
      const int64_t work_us = 100'000 + Below(9000) + (rank == 4 ? 60'000 : 0);
      AddStep(step, at, kStepUs);
      Add(LineKind::kScopes, at + 10, work_us, AnyOf("layer"));
      if (has_timed_calls) Add(LineKind::kPython, at + 5, work_us + 20, made_file);
      AddSamples(at, work_us, absl::StrCat("job.py:1:2 main;job.py:5:6 ", AnyOf("work")));
      AddSamples(at + work_us, kStepUs - work_us, "job.py:1:3 main", Blocked(AnyOf("wait")));
      // One rank has enough launches for a histogram.
      for (int64_t i = 0; i < (rank == 2 ? 100 : 10); ++i) AddLaunch(at + 100 + i * 900);
      Add(LineKind::kCollectives, at + work_us + 100, kStepUs - work_us - 200, "all_reduce",
          {Text(stat::kCollective, "all_reduce"), Text(stat::kCommunicator, "world"),
           Int(stat::kCollectiveSequence, step), Text(stat::kGroupName, "dp")});
    }
    if (Below(2) == 0) {
      Add(LineKind::kFaults, 0, 20'000 + Below(1000), "CPU throttled", {Text("source", "cgroup")});
    }
    // A thread that only idles, on most ranks.
    if (has_timed_calls) {
      Add(LineKind::kPython, 0, kSteps * kStepUs, "job.py:20 watchdog", {}, 7);
      Add(LineKind::kPython, 10, kSteps * kStepUs - 10, "<built-in> sleep", {}, 7);
    }
    AddSamples(0, kSteps * kStepUs, rank == 5 ? "job.py:20:29 watchdog" : "job.py:20:21 watchdog",
               Blocked("nanosleep"), 7);
  }

  void AddLaunch(int64_t at_us) {
    const NamedStat id = Int(stat::kCorrelationId, ++launches_);
    Add(LineKind::kTorch, at_us, 50 + Below(200), AnyOf("aten::op"));
    if (Below(10) > 0) Add(LineKind::kCudaApi, at_us + 5, 1 + Below(40), "cudaLaunchKernel", {id});
    Add(LineKind::kStream, at_us + 60, 1 + Below(800), AnyOf("kernel"), {id});
  }

  std::mt19937_64 random_;
  int64_t launches_ = 0;
};

// Every view, and the findings.
std::string JsonOfScan(const std::filesystem::path& folder, const Selection& selection,
                       const Parallelism& parallelism) {
  Session session = *Session::Open(folder);
  const Request request{.format = Format::kHtml};
  Report report = Draft(**Scan(session, selection, parallelism), request);
  Finish(request, nullptr, report);
  const TemporaryFolder scratch = *TemporaryFolder::Create();
  const std::unique_ptr<OutputFile> output = *OutputFile::Create(scratch.path() / "report.json");
  WriteJson(report, *output);
  EXPECT_TRUE(output->Commit().ok());
  return *ReadFile(scratch.path() / "report.json", 1 << 30);
}

constexpr Parallelism kOneBatch{.threads = 1, .min_batch_bytes = UINT64_MAX};

TEST(Batches, GiveTheReportOfOneBatchOnAnyNumberOfThreads) {
  for (uint64_t seed = 0; seed < 6; ++seed) {
    VariedJob job(seed);
    job.session();
    const std::filesystem::path folder = job.scratch() / "session";
    Selection selection{.idle_threads = seed % 3 == 1};
    if (seed % 3 == 2) selection.from = absl::Milliseconds(150);
    const std::string expected = JsonOfScan(folder, selection, kOneBatch);
    ASSERT_THAT(expected, testing::HasSubstr("made.py"));
    for (const size_t threads : {1, 2, 5}) {
      EXPECT_EQ(JsonOfScan(folder, selection, {threads, seed % 2 * 3000}), expected)
          << "seed " << seed << ", threads " << threads;
    }
  }
}

TEST(Batches, WarnOfDamageInOneOrder) {
  VariedJob job(1);
  const Session& session = job.session();
  int damaged = 0;
  for (int host = 0; host < session.host_count(); ++host) {
    std::fstream file(session.stream(host).path);
    for (const FrameLocation& frame : session.stream(host).frames) {
      file.seekp(static_cast<std::streamoff>(frame.chunk_offset)) << "none";
      ++damaged;
    }
  }
  const std::filesystem::path folder = job.scratch() / "session";
  const std::string expected = JsonOfScan(folder, {}, kOneBatch);
  ASSERT_THAT(expected, testing::HasSubstr("is damaged at byte"));
  EXPECT_EQ(JsonOfScan(folder, {}, {5, 0}), expected);
  EXPECT_EQ(Scan(job.session(), {}, {5, 0}).value()->missing.size(), damaged);
}

TEST(Batches, AFullTreeKeepsAllTime) {
  Names names;
  Tree whole;
  const NameId name = names.Intern("name");
  for (NodeId node = kRoot; !whole.overflowed();) node = whole.Child(node, name);
  Tree later;
  MemoryBudget budget;
  const NodeId outer = later.Child(kRoot, name);
  for (const NodeId node : {outer, later.Child(outer, kOtherNames)}) {
    later[node].self_ps = 5000;
    later[node].calls.Add(5000, budget);
  }
  const std::vector<NodeId> ids = whole.Merge(later, {kNoName, kOtherNames, name});
  EXPECT_EQ(ids.back(), ids[outer]);
  EXPECT_EQ(whole[ids[outer]].self_ps, 10'000);
  EXPECT_EQ(whole[ids[outer]].calls.count(), 1);
}

TEST(RunInOrder, FinishesInOrderAndRunsOnlySoFarAhead) {
  constexpr size_t kTasks = 500;
  for (const size_t threads : {1, 2, 5}) {
    std::vector<int> works(kTasks);
    std::atomic<size_t> finished = 0;
    RunInOrder(
        kTasks, threads,
        [&](size_t task) {
          EXPECT_LT(task, finished + 2 * threads);
          ++works[task];
        },
        [&](size_t task) {
          EXPECT_EQ(works[task], 1);
          EXPECT_EQ(task, finished++);
        });
    EXPECT_EQ(finished, kTasks);
  }
}

}  // namespace
}  // namespace planetrace::report
