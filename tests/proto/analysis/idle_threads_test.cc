#include "proto/analysis/idle_threads.h"

#include <gmock/gmock.h>

#include <random>

#include "absl/strings/str_split.h"
#include "proto/base/contract.h"

namespace planetrace::analysis {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;

constexpr char kThreadStart[] =
    "/lib/python3.11/threading.py Thread._bootstrap_inner;/lib/python3.11/threading.py Thread.run;";
constexpr char kPool[] = "/lib/python3.11/concurrent/futures/thread.py _worker";
constexpr char kQueueGet[] =
    ";/lib/python3.11/queue.py Queue.get;/lib/python3.11/threading.py Condition.wait";

// `stack` is like "file function;file function". With no `call`, the thread is running.
void Spend(ObservedThread& thread, int64_t ms, const std::string& stack,
           absl::string_view call = "") {
  std::vector<StackFrame> frames;
  for (const absl::string_view text : absl::StrSplit(stack, ';', absl::SkipEmpty())) {
    const std::pair<absl::string_view, absl::string_view> parts = absl::StrSplit(text, ' ');
    frames.push_back(
        {parts.first.find(".so") == std::string::npos ? FrameKind::kPython : FrameKind::kNative,
         parts.second, parts.first});
  }
  thread.habits.Add(frames,
                    {.activity = call.empty() ? ThreadActivity::kRunning : ThreadActivity::kBlocked,
                     .system_call = call},
                    ms * 1'000'000);
}

ObservedThread BlockedIn(const std::string& stack, absl::string_view call) {
  ObservedThread thread;
  Spend(thread, 1000, kThreadStart + stack, call);
  return thread;
}

bool IdlesAlone(const ObservedThread& thread) { return FindIdleThreads({&thread, 1})[0]; }

TEST(IdleThreads, WaitingForWorkIsIdle) {
  EXPECT_TRUE(IdlesAlone(BlockedIn(kPool, "futex")));
  EXPECT_TRUE(IdlesAlone(BlockedIn("job.py watchdog", "clock_nanosleep")));
  EXPECT_TRUE(IdlesAlone(BlockedIn("job.py dive;job.py dive;job.py dive", "clock_nanosleep")));
  EXPECT_TRUE(IdlesAlone(BlockedIn(std::string("job.py upload;job.py next") + kQueueGet, "futex")));
  EXPECT_TRUE(IdlesAlone(BlockedIn("site-packages/a.py run;site-packages/a.py recv", "read")));
}

TEST(IdleThreads, WaitingInTheCourseOfWorkIsNot) {
  EXPECT_FALSE(IdlesAlone(BlockedIn("job.py prefetch;job.py read_shard", "clock_nanosleep")));
  EXPECT_FALSE(IdlesAlone(BlockedIn("job.py flush_logs", "futex")));
  EXPECT_FALSE(IdlesAlone(BlockedIn("job.py sync;site-packages/c10d.py all_reduce", "poll")));
  EXPECT_FALSE(IdlesAlone(BlockedIn("site-packages/worker.py loop;job.py read_shard", "poll")));
  EXPECT_FALSE(IdlesAlone(BlockedIn("site-packages/writer.py loop", "fsync")));
}

TEST(IdleThreads, OneTaskAmongMuchWaitingIsWork) {
  ObservedThread thread = BlockedIn(kPool, "futex");
  Spend(thread, 60'000, std::string(kThreadStart) + kPool, "futex");
  Spend(thread, 600, std::string(kThreadStart) + kPool + ";job.py load_adapter", "clock_nanosleep");
  EXPECT_FALSE(IdlesAlone(thread));
}

TEST(IdleThreads, PollerMayWakeBrieflyButNotForLong) {
  ObservedThread thread;
  for (int i = 0; i < 100; ++i) {
    Spend(thread, 990, std::string(kThreadStart) + "job.py poll", "clock_nanosleep");
    Spend(thread, 10, std::string(kThreadStart) + "job.py poll;job.py check");
  }
  EXPECT_TRUE(IdlesAlone(thread));
  Spend(thread, 400, std::string(kThreadStart) + "job.py poll;job.py check");
  EXPECT_FALSE(IdlesAlone(thread));
}

TEST(IdleThreads, MainThreadIdlesOnlyInAWorkerOrALauncher) {
  const auto main_thread_idles = [](const char* role) {
    v1::Process process;
    process.set_pid(7);
    process.set_role(role);
    ObservedThread thread = ObserveThread(process, 0, {.id = 7});
    Spend(thread, 1000, std::string("job.py <module>") + kQueueGet, "futex");
    return IdlesAlone(thread);
  };
  EXPECT_FALSE(main_thread_idles(kRankRole));
  EXPECT_FALSE(main_thread_idles(kOtherRole));
  EXPECT_TRUE(main_thread_idles(kWorkerRole));
  EXPECT_TRUE(main_thread_idles(kLauncherRole));
}

TEST(IdleThreads, ThreadThatRestsWhereItsPeersDoNotIsKept) {
  std::vector<ObservedThread> threads(3, BlockedIn(std::string("job.py up") + kQueueGet, "futex"));
  EXPECT_THAT(FindIdleThreads(threads), Each(true));
  threads.push_back(BlockedIn(std::string("job.py up;job.py await_reply") + kQueueGet, "futex"));
  EXPECT_THAT(FindIdleThreads(threads), ElementsAre(true, true, true, false));
}

TEST(IdleThreads, NativePoolThreadWorksWhenItWaitsInASecondPlace) {
  ObservedThread thread;
  Spend(thread, 9000, "libc.so start_thread;app.so Pool::Loop;libc.so cond_wait", "futex");
  EXPECT_TRUE(IdlesAlone(thread));
  Spend(thread, 600, "libc.so start_thread;app.so Pool::Loop;app.so Load", "clock_nanosleep");
  EXPECT_FALSE(IdlesAlone(thread));
}

TEST(IdleThreads, EventLoopMayBeBusierBesidePython) {
  ObservedThread loop;
  for (int i = 0; i < 10; ++i) {
    Spend(loop, 90, "libgloo.so Loop::run", "epoll_wait");
    Spend(loop, 10, "libgloo.so Loop::run");
  }
  EXPECT_FALSE(IdlesAlone(loop));
  EXPECT_TRUE(FindIdleThreads(std::vector{loop, BlockedIn("job.py main", "futex")})[0]);
}

TEST(IdleThreads, VerdictsIgnoreTheOrderOfThreadsAndSpareDrivers) {
  const std::string stacks[] = {kPool, "job.py watchdog", std::string("job.py up") + kQueueGet,
                                "job.py up;job.py send", "libc.so start_thread"};
  const char* calls[] = {"futex", "clock_nanosleep", "futex", "poll", ""};
  std::mt19937 random(1);
  size_t idle_count = 0;
  for (int round = 0; round < 200; ++round) {
    std::vector<ObservedThread> threads(1 + random() % 8);
    for (ObservedThread& thread : threads) {
      thread.drives_job = random() % 4 == 0;
      for (uint32_t rows = random() % 3; rows > 0; --rows) {
        Spend(thread, static_cast<int64_t>(random() % 500), kThreadStart + stacks[random() % 5],
              calls[random() % 5]);
      }
    }
    const std::vector<bool> is_idle = FindIdleThreads(threads);
    for (size_t i = 0; i < threads.size(); ++i) {
      EXPECT_FALSE(is_idle[i] && threads[i].drives_job);
      idle_count += is_idle[i] ? 1 : 0;
    }
    std::reverse(threads.begin(), threads.end());
    EXPECT_EQ(FindIdleThreads(threads), std::vector<bool>(is_idle.rbegin(), is_idle.rend()));
  }
  EXPECT_GT(idle_count, 20);
}

}  // namespace
}  // namespace planetrace::analysis
