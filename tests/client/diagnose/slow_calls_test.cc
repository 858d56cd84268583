#include "client/diagnose/losses/slow_calls.h"

#include <functional>

#include "tests/client/diagnose/scripted_thread.h"

namespace planetrace::report {
namespace {

using testing::Contains;
using testing::HasSubstr;
using testing::IsEmpty;

constexpr char kPoolLoop[] = "/lib/python3.11/concurrent/futures/thread.py:1:2 _worker;";
constexpr char kPoolTask[] =
    "/lib/python3.11/concurrent/futures/thread.py:1:3 _worker;"
    "/lib/python3.11/concurrent/futures/thread.py:5:6 run;";

// One request of about 10 ms, somewhere in a model.
void Serve(ScriptedThread& thread, std::mt19937& random) {
  for (int part = 0; part < 4; ++part) {
    const unsigned layer = 10 + random() % 20;
    thread.Do(1000 + static_cast<int64_t>(random() % 3000),
              absl::StrCat(kPoolTask,
                           "s.py:10:12 infer;site-packages/m.py:1:2 generate;site-packages/m.py:",
                           layer, ":", layer, " layer"));
  }
}

void Idle(ScriptedThread& thread, int64_t us) { thread.Do(us, kPoolLoop, Blocked("futex")); }

// `turn` is called until a capture's 5 s or a history's 30 s are over.
std::vector<Finding> SlowCallsOf(
    int64_t period_us, unsigned seed,
    const std::function<void(ScriptedThread&, std::mt19937&, int)>& turn) {
  std::mt19937 random(seed);
  ScriptedThread thread;
  const int64_t length_us = period_us == kCapturePeriodUs ? 5'000'000 : 30'000'000;
  for (int i = 0; thread.now_us() < length_us; ++i) turn(thread, random, i);
  MadeJob job;
  job.AddRank(kNoRank);
  thread.SampleInto(job, period_us, random, 101);
  const std::unique_ptr<Profile> profile = ScanSampledAt(job, period_us);
  EXPECT_TRUE(CanShowSlowCalls(*profile, profile->jobs.at(0)));
  return FindingsOnSlowCalls(*profile, profile->jobs.at(0));
}

class SampledServer : public testing::TestWithParam<int64_t> {};
INSTANTIATE_TEST_SUITE_P(SlowCalls, SampledServer,
                         testing::Values(kCapturePeriodUs, kHistoryPeriodUs));

TEST_P(SampledServer, ARareSlowWayIsNamed) {
  for (unsigned seed = 0; seed < 10; ++seed) {
    const auto turn = [&](ScriptedThread& thread, std::mt19937& random, int request) {
      if (request % 250 == 100 + static_cast<int>(seed)) {
        thread.Do(600'000, absl::StrCat(kPoolTask, "s.py:10:11 infer;s.py:7:8 get;s.py:5:6 load"),
                  Blocked("pread64"));
      }
      Serve(thread, random);
      Idle(thread, 2000 + 1000 * seed);
    };
    const std::vector<Finding> findings = SlowCallsOf(GetParam(), seed, turn);
    ASSERT_EQ(findings.size(), 1) << seed;
    EXPECT_THAT(findings[0].summary,
                AllOf(HasSubstr("of s.py:10 infer"), HasSubstr("in s.py:5 load")));
    EXPECT_EQ(findings[0].cause, RootCause::kIo);
    EXPECT_NEAR(findings[0].cost, 0.2, 0.1);
    EXPECT_THAT(findings[0].ranks, IsEmpty());
  }
}

TEST_P(SampledServer, BurstsPausesAndALostCoreAreNoSlowCalls) {
  for (unsigned seed = 0; seed < 25; ++seed) {
    const auto turn = [](ScriptedThread& thread, std::mt19937& random, int request) {
      Serve(thread, random);
      const bool is_burst = request / 100 % 2 == 1;
      Idle(thread, is_burst              ? 0
                   : random() % 100 == 0 ? 900'000
                                         : static_cast<int64_t>(random() % 9000));
      if (random() % 200 == 0)
        thread.Do(700'000, absl::StrCat(kPoolTask, "s.py:10:13 infer;s.py:3:4 reply"),
                  kWithoutCore);
    };
    EXPECT_THAT(SlowCallsOf(GetParam(), seed, turn), IsEmpty()) << seed;
  }
}

TEST_P(SampledServer, LoopsThatSleepOrWaitAndImportsAreNoSlowCalls) {
  const std::tuple<const char*, Sample, int> pauses[] = {
      {"s.py:1:3 main;s.py:20:21 nap", Blocked("clock_nanosleep"), 20},
      {"s.py:1:2 main;s.py:5:7 poll", Blocked("clock_nanosleep"), 100},
      {"s.py:1:2 main;s.py:5:7 poll;s.py:30:31 next_request", Blocked("futex"), 100},
      {"s.py:1:2 main;s.py:5:7 poll;s.py:30:31 next_request", Blocked("recvfrom"), 100},
      {"s.py:1:2 main;s.py:5:7 poll;s.py:30:31 next_request", Blocked("clock_nanosleep"), 100},
      {"s.py:1:2 main;s.py:5:7 poll;/lib/python3.11/importlib/_bootstrap.py:1:2 "
       "_load;site-packages/big.py:1:2 <module>",
       {},
       100}};
  for (const auto& pause : pauses) {
    const auto turn = [&](ScriptedThread& thread, std::mt19937&, int i) {
      thread.Do(8000, "s.py:1:2 main;s.py:5:6 poll");
      thread.Do(5000, "s.py:1:4 main");
      if (i % std::get<2>(pause) == 10) thread.Do(800'000, std::get<0>(pause), std::get<1>(pause));
    };
    EXPECT_THAT(SlowCallsOf(GetParam(), 1, turn), IsEmpty()) << std::get<0>(pause);
  }
}

// A hundred requests in scopes, of which one spends long in `inner`.
std::vector<Finding> SlowCallsOfScopes(int slow_request, const char* inner,
                                       bool has_steps = false) {
  MadeJob job;
  job.AddRank(kNoRank);
  int64_t now_us = 0;
  for (int request = 0; request < 100; ++request) {
    const int64_t extra_us = request == slow_request ? 500'000 : 0;
    if (has_steps) job.AddStep(request, now_us, 10'000 + extra_us);
    job.Add(LineKind::kScopes, now_us, 10'000 + extra_us, "request");
    if (extra_us > 0) job.Add(LineKind::kScopes, now_us + 10, extra_us, inner);
    now_us += 11'000 + extra_us;
  }
  const std::unique_ptr<Profile> profile = *job.TryScan();
  EXPECT_EQ(CanShowSlowCalls(*profile, profile->jobs.at(0)), !has_steps);
  return FindingsOnSlowCalls(*profile, profile->jobs.at(0));
}

TEST(SlowCalls, ScopesGiveTheCountAndTheMedian) {
  const std::vector<Finding> findings = SlowCallsOfScopes(57, "load");
  ASSERT_EQ(findings.size(), 1);
  EXPECT_EQ(findings[0].summary, "One call of request takes 500 ms longer than most, in load");
  EXPECT_THAT(findings[0].evidence, Contains(HasSubstr("1 of 100 calls, whose median is 10 ms")));
  EXPECT_NEAR(findings[0].cost, 1.0 / 3, 0.01);
}

TEST(SlowCalls, AFirstCallAWaitAndAStepAreNone) {
  EXPECT_THAT(SlowCallsOfScopes(0, "load"), IsEmpty());
  EXPECT_THAT(SlowCallsOfScopes(57, "wait_for_request"), IsEmpty());
  EXPECT_THAT(SlowCallsOfScopes(57, "load", /*has_steps=*/true), IsEmpty());
}

TEST(SlowCalls, UnderAPoolASleepOrACallOfAServiceIsWorkButAWaitForWorkIsNot) {
  const std::tuple<const char*, Sample, bool> ways[] = {
      {"s.py:5:6 load", Blocked("clock_nanosleep"), true},
      {"site-packages/redis/core.py:5:6 Commands.get", Blocked("recvfrom"), true},
      {"site-packages/grpc/_channel.py:5:6 _blocking", Blocked("epoll_wait"), true},
      {"site-packages/grpc/_channel.py:5:6 _blocking", Blocked("futex"), false},
      {"site-packages/grpc/_server.py:5:6 _serve", Blocked("epoll_wait"), false},
      {"site-packages/redis/core.py:5:6 Commands.blpop;site-packages/redis/io.py:1:2 read",
       Blocked("recvfrom"), false},
      {"site-packages/q.py:5:6 Queue.acquire_read;site-packages/q.py:1:2 check", {}, false}};
  for (const auto& way : ways) {
    const auto turn = [&](ScriptedThread& thread, std::mt19937& random, int request) {
      if (request == 100) {
        thread.Do(600'000, absl::StrCat(kPoolTask, "s.py:10:11 infer;", std::get<0>(way)),
                  std::get<1>(way));
      }
      Serve(thread, random);
      Idle(thread, 5000);
    };
    EXPECT_EQ(SlowCallsOf(kCapturePeriodUs, 1, turn).size(), std::get<2>(way) ? 1 : 0)
        << std::get<0>(way);
  }
}

// A pool's thread, of which one request takes 600 ms longer.
void AddPoolThread(MadeJob& job, int slow_request, int64_t import_us) {
  std::mt19937 random(1);
  ScriptedThread thread;
  thread.Do(import_us, "/lib/python3.11/importlib/_bootstrap.py:1:2 _load");
  for (int request = 0; request < 200; ++request) {
    if (request == slow_request) {
      thread.Do(600'000, absl::StrCat(kPoolTask, "s.py:10:11 infer;s.py:5:6 load"));
    }
    Serve(thread, random);
    Idle(thread, 5000);
  }
  thread.SampleInto(job, kCapturePeriodUs, random, 101);
}

TEST(SlowCalls, EachProcessHasAFirstRequest) {
  for (const int slow_request : {0, 50}) {
    MadeJob job;
    for (int rank = 0; rank < 2; ++rank) {
      job.AddRank(rank);
      AddPoolThread(job, slow_request, 100'000 + 1'000'000 * rank);
    }
    const std::unique_ptr<Profile> profile = ScanSampledAt(job, kCapturePeriodUs);
    EXPECT_EQ(FindingsOnSlowCalls(*profile, profile->jobs.at(0)).size(), slow_request == 0 ? 0 : 1);
  }
}

// A hundred scopes, of which one takes 800 ms longer from 627 ms on.
void AddRequestScopes(MadeJob& job) {
  for (int request = 0; request < 100; ++request) {
    job.Add(LineKind::kScopes, 11'000 * request + (request > 57 ? 800'000 : 0),
            request == 57 ? 810'000 : 10'000, "request");
  }
}

TEST(SlowCalls, ATimedCallThatSamplesFindWaitingIsNone) {
  for (const std::string call : {"futex", "recvfrom", "pread64"}) {
    MadeJob job;
    job.AddRank(kNoRank);
    AddRequestScopes(job);
    job.AddSamples(627'000, 800'000, "s.py:1:2 main", Blocked(call));
    const std::unique_ptr<Profile> profile = *job.TryScan();
    EXPECT_EQ(FindingsOnSlowCalls(*profile, profile->jobs.at(0)).size(), call == "pread64" ? 1 : 0);
  }
}

TEST(SlowCalls, SamplesOfAnotherTimeDoNotExplainATimedCall) {
  MadeJob job;
  job.AddRank(kNoRank);
  AddRequestScopes(job);
  AddPoolThread(job, 150, 0);
  const std::unique_ptr<Profile> profile = ScanSampledAt(job, kCapturePeriodUs);
  EXPECT_EQ(FindingsOnSlowCalls(*profile, profile->jobs.at(0)).at(0).summary,
            "One call of request takes 800 ms longer than most");
}

}  // namespace
}  // namespace planetrace::report
