#include "tracer/stacks/sampler.h"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmath>
#include <csignal>
#include <cstring>
#include <map>
#include <memory>
#include <random>
#include <string>
#include <thread>
#include <vector>

namespace planetrace::stacks {
namespace {

constexpr int64_t kMs = 1'000'000;

TEST(SystemCallFile, HasEachOfTheKernelsForms) {
  using Kind = ThreadState::Kind;
  EXPECT_EQ(ParseSystemCallFile("running\n").kind, Kind::kRunnable);
  EXPECT_EQ(ParseSystemCallFile("-1 0x0 0x0\n").kind, Kind::kZombie);

  const ThreadState fault = ParseSystemCallFile("-1 0x7ffc10 0x4010\n");
  EXPECT_EQ(fault.kind, Kind::kBlocked);
  EXPECT_EQ(fault.system_call, -1);
  EXPECT_EQ(fault.stack_pointer, 0x7ffc10U);

  const std::string text = "202 0xa0 0x80 0x0 0x0 0x0 0xffffffffffffffff 0x7ffc20 0x4020\n";
  const ThreadState call = ParseSystemCallFile(text);
  EXPECT_EQ(call.system_call, 202);
  EXPECT_EQ(call.first_argument, 0xa0U);
  EXPECT_EQ(call.stack_pointer, 0x7ffc20U);
  EXPECT_EQ(call.program_counter, 0x4020U);
  for (size_t size = 0; size <= text.rfind(' '); ++size) {
    EXPECT_EQ(ParseSystemCallFile(text.substr(0, size)).kind, Kind::kUnknown) << size;
  }
}

// Ticks on time for 10 s, and returns when each was.
std::vector<int64_t> TickTimes(TickSchedule& schedule, int64_t cost_ns, int64_t job_cores = 0) {
  std::vector<int64_t> times = {schedule.due_ns()};
  while (times.back() < times.front() + 10'000 * kMs) {
    const int64_t span_ns = schedule.due_ns() - times.back();
    times.push_back(schedule.due_ns());
    schedule.CountTick(times.back() + cost_ns, {.tick_ns = cost_ns, .job_ns = job_cores * span_ns});
  }
  return times;
}

TEST(TickSchedule, MeasuresJobsWithRoundPeriodsWithinTwoPoints) {
  std::mt19937_64 random(1);
  int runs = 0;
  int misses = 0;
  for (const int64_t period_ms : {1, 2, 4, 5, 10, 20, 25, 40, 50, 100, 250, 1000}) {
    for (int repeats = 0; repeats < 20; ++repeats, ++runs) {
      TickSchedule schedule(static_cast<int64_t>(random() >> 16));
      const std::vector<int64_t> times = TickTimes(schedule, 20'000);
      ASSERT_NEAR(times.size(), 1000, 50);
      const int64_t period_ns = period_ms * kMs;
      const auto hits = std::ranges::count_if(
          times, [&](int64_t time) { return time % period_ns < period_ns * 3 / 10; });
      misses +=
          std::abs(static_cast<double>(hits) / static_cast<double>(times.size()) - 0.3) > 0.02;
    }
  }
  // Random ticks would miss in one run of six.
  EXPECT_LE(misses, runs / 40);
}

TEST(TickSchedule, AtALowRateDoesNoWorseThanChanceWithStepsAsLongAsItsInterval) {
  constexpr int kRuns = 100;
  std::mt19937_64 random(1);
  for (const int64_t period_ms : {46, 50, 92, 95, 100, 105, 108}) {
    double squared_errors = 0;
    for (int run = 0; run < kRuns; ++run) {
      const auto start_ns = static_cast<int64_t>(random() >> 16);
      TickSchedule schedule(start_ns);
      schedule.SetRate(10, start_ns);
      const std::vector<int64_t> times = TickTimes(schedule, 20'000);
      ASSERT_NEAR(times.size(), 100, 15);
      const int64_t period_ns = period_ms * kMs;
      const auto hits = std::ranges::count_if(
          times, [&](int64_t time) { return time % period_ns < period_ns * 3 / 10; });
      const double error = static_cast<double>(hits) / static_cast<double>(times.size()) - 0.3;
      squared_errors += error * error;
    }
    // Findings take the samples to be independent, which gives a variance of 0.3 * 0.7 / 100.
    EXPECT_LT(squared_errors / kRuns, 1.5 * 0.0021) << period_ms;
  }
}

TEST(TickSchedule, KeepsToItsBudgetAndRecovers) {
  TickSchedule schedule(0);
  TickTimes(schedule, 3 * kMs);
  EXPECT_TRUE(schedule.is_slowed());
  EXPECT_NEAR(TickTimes(schedule, 3 * kMs).size(), 50, 5);
  // A job that keeps ten cores busy can spare ten times as much.
  EXPECT_NEAR(TickTimes(schedule, 3 * kMs, 10).size(), 450, 60);
  TickTimes(schedule, 20'000);
  EXPECT_EQ(schedule.mean_interval_ns(), 10 * kMs);
}

TEST(TickSchedule, AnEarlyTickMovesNothingAndALateOneIsNotMadeUpFor) {
  TickSchedule schedule(0);
  schedule.CountTick(0, {});
  const int64_t interval_ns = schedule.due_ns();
  schedule.CountTick(1 * kMs, {});
  EXPECT_EQ(schedule.due_ns(), interval_ns);
  schedule.CountTick(5 * interval_ns + 1, {});
  EXPECT_EQ(schedule.due_ns(), 6 * interval_ns);
}

TEST(CoreShare, FollowsTheKernelsTotalsButNotTheSamplersOwnTurns) {
  constexpr int64_t kSamplerNs = 200'000;
  std::mt19937 random(1);
  for (const double waiting : {0.0, 0.1, 0.5, 0.9}) {
    CoreShare share;
    SchedulerTotals totals;
    int waits = 0;
    for (int tick = 0; tick < 1000; ++tick) {
      for (int slice = 0; slice < 4; ++slice) {
        (std::bernoulli_distribution(waiting)(random) ? totals.wait_ns : totals.run_ns) +=
            2'450'000;
      }
      totals.wait_ns += kSamplerNs;
      share.Update(totals, kSamplerNs);
      waits += share.Choose(std::nullopt, 10 * kMs) == abi::Activity::kWaitingForCore;
    }
    EXPECT_NEAR(waits, 1000 * waiting, waiting == 0 ? 0 : 30);
  }
}

class LatestSamples final : public RecordSink, public SymbolSource {
 public:
  bool Write(abi::RecordType type, std::initializer_list<std::string_view> parts) override {
    if (type != abi::RecordType::kThreadSample) return true;
    abi::ThreadSample sample{};
    memcpy(&sample, parts.begin()->data(), sizeof sample);
    of_thread[sample.thread_id] = sample;
    return true;
  }
  void Remark(const char* /*text*/) override {}
  uintptr_t AddressOf(const char* /*name*/) const override { return 0; }

  std::map<uint32_t, abi::ThreadSample> of_thread;
};

TEST(Sampler, FollowsAnotherProcessUntilItEnds) {
  int orders[2];
  ASSERT_EQ(pipe(orders), 0);
  const pid_t child = fork();
  if (child == 0) {
    close(orders[1]);
    char order = 0;
    if (read(orders[0], &order, 1) == 1) alarm(60);
    for (volatile char spins = order; spins != 0;) {
    }
    _exit(0);
  }
  const int proc_fd = open(("/proc/" + std::to_string(child)).c_str(), O_RDONLY);
  const int mem_fd = openat(proc_fd, "mem", O_RDONLY);
  LatestSamples samples;
  auto sampler =
      std::make_unique<Sampler>(ProcessMemory::Through(mem_fd), proc_fd, child, samples, samples);
  const auto comes_to_be = [&](auto holds) {
    for (int ticks = 0; ticks < 3000; ++ticks) {
      if (holds(sampler->Tick(), samples.of_thread[child])) return true;
      std::this_thread::sleep_for(std::chrono::nanoseconds(sampler->NsUntilTick()));
    }
    return false;
  };

  EXPECT_TRUE(comes_to_be([](bool, auto& sample) { return sample.system_call == SYS_read; }));
  EXPECT_EQ(write(orders[1], "x", 1), 1);
  EXPECT_TRUE(comes_to_be([](bool, auto& now) { return now.activity == abi::Activity::kRunning; }));
  kill(child, SIGKILL);
  EXPECT_TRUE(comes_to_be([](bool lives, auto&) { return !lives; }));
  EXPECT_EQ(samples.of_thread[child].activity, abi::Activity::kEnded);
  waitpid(child, nullptr, 0);
  EXPECT_FALSE(sampler->Tick());
  for (const int fd : {orders[0], orders[1], mem_fd, proc_fd}) close(fd);
}

}  // namespace
}  // namespace planetrace::stacks
