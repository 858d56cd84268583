#include "client/async/event_loop.h"

#include <gmock/gmock.h>

#include <random>
#include <set>
#include <thread>

#include "client/async/worker_pool.h"
#include "tests/client/capture/simulated_time.h"

namespace planetrace {
namespace {

Task<> NoteWakeAfter(int ms, std::vector<std::pair<int, int64_t>>& wakes) {
  co_await Sleep(absl::Milliseconds(ms));
  wakes.emplace_back(ms, EventLoop::Current().NowNs() - SimulatedTime::kEpochNs);
}

TEST(EventLoop, WakesEachSleeperAtItsTime) {
  SimulatedTime loop;
  TaskGroup sleepers(loop);
  std::vector<std::pair<int, int64_t>> wakes;
  std::mt19937 random(3);
  for (int i = 0; i < 500; ++i)
    sleepers.Start(NoteWakeAfter(static_cast<int>(random() % 99), wakes));
  loop.Run(sleepers.Join());
  ASSERT_EQ(wakes.size(), 500);
  for (const auto& [ms, ns] : wakes) EXPECT_EQ(ns, ms * 1'000'000LL);
}

Task<bool> WaitForWakeup(Wakeup& wakeup, absl::Duration timeout) {
  co_return co_await wakeup.Wait(EventLoop::Current().NsAfter(timeout));
}

TEST(EventLoop, AWakeupThatNobodyAwaitsIsKeptForOneWait) {
  SimulatedTime loop;
  Wakeup wakeup(loop);
  wakeup.Set();
  wakeup.Set();
  EXPECT_TRUE(loop.Run(WaitForWakeup(wakeup, absl::Seconds(1))));
  EXPECT_EQ(loop.NowNs(), SimulatedTime::kEpochNs);
  EXPECT_FALSE(loop.Run(WaitForWakeup(wakeup, absl::Seconds(1))));
}

Task<> NoteWait(Wakeup& wakeup, std::optional<bool>& result) {
  result = co_await WaitForWakeup(wakeup, absl::Milliseconds(1));
}

TEST(EventLoop, AnAnswerWinsOverATimeoutThatPassedWhileTheLoopStoodStill) {
  EventLoop loop;
  Wakeup answer(loop);
  std::optional<bool> is_in_time;
  TaskGroup waiter(loop);
  waiter.Start(NoteWait(answer, is_in_time));
  int rounds = 0;
  loop.RunUntil([&] { return rounds++ == 1; });
  answer.SetFromAnyThread();
  std::this_thread::sleep_for(std::chrono::milliseconds(3));
  waiter.RunAll();
  EXPECT_EQ(is_in_time, true);
}

Task<> NoteWorker(std::multiset<std::thread::id>& workers) {
  std::thread::id worker;
  const auto work = [&] { worker = std::this_thread::get_id(); };
  co_await WorkerPool::ForFiles().Run(work);
  workers.insert(worker);
}

TEST(WorkerPool, DoesManyJobsOnAFewOtherThreads) {
  TaskGroup jobs(EventLoop::Real());
  std::multiset<std::thread::id> workers;
  for (int i = 0; i < 1000; ++i) jobs.Start(NoteWorker(workers));
  jobs.RunAll();
  EXPECT_EQ(workers.size(), 1000);
  EXPECT_LE(std::set(workers.begin(), workers.end()).size(), 4);
  EXPECT_FALSE(workers.contains(std::this_thread::get_id()));
}

}  // namespace
}  // namespace planetrace
