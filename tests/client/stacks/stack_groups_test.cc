#include "client/stacks/stack_groups.h"

#include <gtest/gtest.h>

#include <deque>
#include <map>
#include <random>
#include <set>

namespace planetrace {
namespace {

// Main threads at random lines of two jobs, with states and native leaves that differ by chance.
TEST(StackGroups, FollowTheJobsOwnFramesAloneAndPutTheOddOnesFirst) {
  constexpr absl::string_view kLeaves[] = {"sched_yield", "clock_gettime", "poll"};
  std::mt19937 random(1);
  for (int round = 0; round < 200; ++round) {
    const FrameKind own_kind = round % 2 == 0 ? FrameKind::kPython : FrameKind::kNative;
    std::deque<v1::Process> processes;
    std::vector<ThreadStack> threads;
    std::map<std::pair<std::string, int32_t>, size_t> expected;
    for (int rank = static_cast<int>(random() % 24); rank >= 0; --rank) {
      v1::Process& process = processes.emplace_back();
      process.set_job(random() % 2 == 0 ? "a" : "b");
      process.set_role("rank");
      process.set_rank(rank);
      const auto line = static_cast<int32_t>(random() % 4 == 0 ? 1 + random() % 3 : 9);
      threads.push_back({.process = &process,
                         .is_main = true,
                         .activity = static_cast<ThreadActivity>(random() % 4),
                         .frames = {{FrameKind::kNative, "start", "/lib/libc.so.6"},
                                    {own_kind, "train", "/src/job", 1, line},
                                    {FrameKind::kNative, kLeaves[random() % 3], "libcuda.so"}}});
      ++expected[{process.job(), line}];
    }

    const std::vector<StackGroup> groups = GroupStacks(threads);
    ASSERT_EQ(groups.size(), expected.size());
    std::set<std::string> jobs_past_their_odd_groups;
    for (const StackGroup& group : groups) {
      const std::string& job = group.process().job();
      EXPECT_EQ(group.threads.size(), (expected[{job, group.typical->frames[1].line}]));
      EXPECT_EQ(group.is_odd, 2 * group.threads.size() < group.peers);
      EXPECT_FALSE(group.is_idle || (group.is_odd && jobs_past_their_odd_groups.contains(job)));
      if (!group.is_odd) jobs_past_their_odd_groups.insert(job);
    }
  }
}

// Which of the ranks' threads are odd. Each is in the two functions of `library` that it is given.
std::vector<int> OddRanks(absl::string_view library,
                          const std::vector<std::pair<const char*, const char*>>& functions) {
  std::deque<v1::Process> processes;
  std::vector<ThreadStack> threads;
  threads.reserve(functions.size());
  for (const auto& [caller, callee] : functions) {
    v1::Process& process = processes.emplace_back();
    process.set_role("rank");
    process.set_rank(static_cast<int>(threads.size()));
    threads.push_back(
        {.process = &process,
         .name = "helper",
         .frames = {{FrameKind::kNative, caller, library}, {FrameKind::kNative, callee, library}}});
  }
  std::vector<int> odd;
  for (const StackGroup& group : GroupStacks(threads)) {
    if (group.is_odd) odd.push_back(group.process().rank());
  }
  return odd;
}

TEST(StackGroups, ARankIsOddForItsCollectiveAndNotForItsPlaceInOne) {
  constexpr char kReduce[] = "c10d::AsyncAllreduceWork::run";
  constexpr char kSend[] = "gloo::transport::tcp::UnboundBuffer::waitSend";
  constexpr char kReceive[] = "gloo::transport::tcp::UnboundBuffer::waitRecv";
  EXPECT_EQ(OddRanks("/lib/libtorch_cpu.so", {{kReduce, kReceive},
                                              {kReduce, kSend},
                                              {kReduce, kReceive},
                                              {"c10d::AsyncBroadcastWork::run", kReceive}}),
            std::vector{3});
  EXPECT_TRUE(OddRanks("/lib/libnccl.so.2", {{"progress", "recvProxyProgress"},
                                             {"progress", "sendProxyProgress"},
                                             {"progress", "recvProxyProgress"}})
                  .empty());
}

}  // namespace
}  // namespace planetrace
