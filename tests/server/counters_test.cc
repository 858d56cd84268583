#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <map>

#include "absl/strings/str_format.h"
#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"
#include "proto/base/file.h"
#include "proto/xplane/vocabulary.h"
#include "server/counters/counter_sampler.h"
#include "server/counters/machine_counters.h"

namespace planetrace {
namespace {

using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Key;
using ::testing::Pair;
using ::testing::UnorderedElementsAre;

constexpr int64_t kOneSecondNs = 1000 * kNsPerMs;

class CountersTest : public ::testing::Test {
 protected:
  void Write(const std::string& path, const std::string& content) {
    ASSERT_TRUE(CreateFolders((root_.path() / path).parent_path()).ok());
    ASSERT_TRUE(ReplaceFile(root_.path() / path, content).ok());
  }

  // A process that has used `n` units of everything.
  void WriteProcess(int n) {
    Write("proc/41/stat",
          absl::StrFormat("41 (a) b (c) S 1 1 1 0 -1 0 0 0 0 0 %d %d 7 7 20 0 2 0 5 999 %d 0\n",
                          n * sysconf(_SC_CLK_TCK), n * sysconf(_SC_CLK_TCK) / 2,
                          (64 << 20) / getpagesize()));
    Write("proc/41/io", absl::StrFormat("rchar: %d\nwchar: 5\nread_bytes: %d\nwrite_bytes: 0\n",
                                        n << 21, n << 20));
    Write("proc/41/task/41/schedstat", absl::StrFormat("1 %d 1\n", n * 100'000'000));
  }

  void Sample(Collector& collector, int second) {
    for (const Readings& readings : collector.Collect({{.id = 7, .pid = 41}, {.id = 8}})) {
      planes_.Add(second * kOneSecondNs, readings);
    }
    planes_.Flush(second * kOneSecondNs, {});
  }

  const ChunkDelivery deliver_ = [this](const Chunk& chunk, uint32_t process_id) {
    for (const planetrace::Run& run : chunk.runs) {
      for (const Row& row : run.rows) {
        series_[absl::StrCat(process_id, " ", chunk.plane_name, " ", chunk.types[row.type].name)]
            .push_back(chunk.FindStat(row, stat::kCounterValue)->AsDouble());
      }
    }
  };
  const TemporaryFolder root_ = *TemporaryFolder::Create();
  std::map<std::string, std::vector<double>> series_;
  CounterPlanes planes_{deliver_};
};

TEST_F(CountersTest, ProcessTotalsBecomeRates) {
  const auto collector = NewProcessCollector(root_.path());
  WriteProcess(1);
  Sample(*collector, 0);
  WriteProcess(3);
  Sample(*collector, 2);
  EXPECT_THAT(series_,
              UnorderedElementsAre(Pair("7 /host:CPU CPU (%)", ElementsAre(150)),
                                   Pair("7 /host:CPU resident memory (MiB)", ElementsAre(64, 64)),
                                   Pair("7 /host:CPU run-queue wait (%)", ElementsAre(10)),
                                   Pair("7 /host:CPU reads (MiB/s)", ElementsAre(2)),
                                   Pair("7 /host:CPU storage reads (MiB/s)", ElementsAre(1))));
}

TEST_F(CountersTest, WaitsAreSummedOverThreadsThatComeAndGo) {
  const auto collector = NewProcessCollector(root_.path());
  WriteProcess(1);
  Write("proc/41/task/42/schedstat", "1 9000000000 1\n");
  Sample(*collector, 0);
  WriteProcess(2);
  std::filesystem::remove_all(root_.path() / "proc/41/task/42");
  Write("proc/41/task/43/schedstat", "1 50000000 1\n");
  Sample(*collector, 1);
  EXPECT_THAT(series_["7 /host:CPU run-queue wait (%)"], ElementsAre(15));
}

TEST_F(CountersTest, ThrottlingIsFoundUpBothKindsOfHierarchy) {
  const auto collector = NewProcessCollector(root_.path());
  Write("proc/41/cgroup", "4:cpuset:/other\n3:cpu,cpuacct:/old\n0::/job/step\n");
  for (int n : {0, 1}) {
    Write("sys/fs/cgroup/job/step/cpu.stat", "usage_usec 9\nthrottled_usec 0\n");
    Write("sys/fs/cgroup/job/cpu.stat", absl::StrCat("throttled_usec ", n * 250'000));
    Write("sys/fs/cgroup/cpu/old/cpu.stat", absl::StrCat("throttled_time ", n * 500'000'000));
    Write("sys/fs/cgroup/cpu/other/cpu.stat", absl::StrCat("throttled_time ", n * 500'000'000));
    Sample(*collector, n);
  }
  EXPECT_THAT(series_, ElementsAre(Pair("0 /host:CPU cgroup /job throttled (%)", ElementsAre(25)),
                                   Pair("0 /host:CPU cgroup /old throttled (%)", ElementsAre(50))));
}

TEST_F(CountersTest, TrafficSkipsIdleLinksAndResets) {
  const auto collector = NewNetworkCollector(root_.path());
  int second = 0;
  for (int n : {5, 6, 0, 2}) {
    Write("proc/net/dev",
          absl::StrFormat("Inter-| Receive\n face |bytes\n  eth0:%d 1 0 0 0 0 0 0 %d 1\n"
                          " veth1: 8 1 0 0 0 0 0 0 8 1\n",
                          n << 20, n << 21));
    Write("sys/class/infiniband/mlx5_0/ports/1/counters/port_rcv_data", absl::StrCat(n << 20));
    Write("sys/class/infiniband/efa_0/ports/1/hw_counters/tx_bytes", absl::StrCat(n << 20));
    Sample(*collector, second++);
  }
  EXPECT_THAT(series_,
              UnorderedElementsAre(
                  Pair("0 /host:CPU network eth0 received (MiB/s)", ElementsAre(1, 2)),
                  Pair("0 /host:CPU network eth0 sent (MiB/s)", ElementsAre(2, 4)),
                  Pair("0 /host:CPU InfiniBand mlx5_0/1 received (MiB/s)", ElementsAre(4, 8)),
                  Pair("0 /host:CPU InfiniBand efa_0/1 sent (MiB/s)", ElementsAre(1, 2))));
}

TEST_F(CountersTest, WhatIsHiddenOrMalformedIsSkipped) {
  Write("proc/41/stat", "41 (cut");
  Write("proc/41/io", "rchar:");
  Write("proc/41/cgroup", "0::/../outside\n::\nnonsense");
  Write("proc/net/dev", ":\neth0: many\n");
  for (const auto& collector :
       {NewProcessCollector(root_.path()), NewNetworkCollector(root_.path())}) {
    Sample(*collector, 0);
    Sample(*collector, 1);
  }
  WriteProcess(1);
  std::filesystem::create_symlink(absl::StrCat(getpid() + 1), root_.path() / "proc/self");
  Sample(*NewProcessCollector(root_.path()), 2);
  EXPECT_THAT(series_, IsEmpty());
}

TEST_F(CountersTest, OnlyACardWithWorkGetsAPlane) {
  for (const Card& card : {Card{0, "idle"}, Card{1, "busy"}, Card{2, "held", true}}) {
    planes_.Add(0, {.card = card, .values = {{"power (W)", 300}}});
  }
  planes_.Flush(kOneSecondNs, {}, 10 * kOneSecondNs);
  EXPECT_THAT(series_, IsEmpty());
  planes_.Flush(kNeverNs, {"busy"});
  EXPECT_THAT(series_,
              ElementsAre(Key("0 /device:GPU:1 power (W)"), Key("0 /host:CPU GPU 2 power (W)")));
}

TEST_F(CountersTest, AQuietThreadIsReadAgainWhenItsProcessUsesCpuTime) {
  const auto collector = NewProcessCollector(root_.path());
  WriteProcess(1);
  Write("proc/41/task/42/schedstat", "5 0 1\n");
  for (int second : {0, 1, 2, 3}) Sample(*collector, second);
  WriteProcess(2);
  Write("proc/41/task/42/schedstat", "1500000000 300000000 1\n");
  Sample(*collector, 4);
  EXPECT_THAT(series_["7 /host:CPU run-queue wait (%)"], ElementsAre(0, 0, 0, 40));
}

TEST_F(CountersTest, MemoryIsFlatWhileProcessesAndInterfacesComeAndGo) {
  size_t early_size = 0;
  for (uint32_t round = 1; round <= 1000; ++round) {
    const int64_t now_ns = kOneSecondNs * 10 * round;
    series_.clear();
    planes_.Add(now_ns, {.process_id = round, .values = {{"CPU (%)", 1, true}, {"memory", 1}}});
    planes_.Add(now_ns, {.values = {{absl::StrCat("veth", round), 1}}});
    planes_.Add(now_ns, {.card = Card{0, "card", round % 100 < 5}, .values = {{"power (W)", 1}}});
    planes_.Flush(now_ns, {});
    if (round == 100) early_size = planes_.size();
  }
  EXPECT_EQ(planes_.size(), early_size);
  EXPECT_THAT(series_, Contains(Key("0 /host:CPU veth1000")));
  EXPECT_THAT(series_, Contains(Key("0 /host:CPU GPU 0 power (W)")));
}

TEST_F(CountersTest, ASourceIsClosedWhileThereIsNoProcessAndFlushWaitsForNothing) {
  class HeldCard final : public Collector {
   public:
    explicit HeldCard(std::shared_ptr<int> in_use) : in_use_(std::move(in_use)) {}
    std::vector<Readings> Collect(const std::vector<SampledProcess>& /*processes*/) override {
      return {{.card = Card{2, "held", true}, .values = {{"power (W)", 300}}}};
    }

   private:
    const std::shared_ptr<int> in_use_;
  };
  const auto in_use = std::make_shared<int>();
  const std::weak_ptr<int> weak = in_use;
  const CounterSource source{"card", [weak] { return std::make_unique<HeldCard>(weak.lock()); }};
  int64_t now_ns = 0;
  CounterSampler sampler(now_ns, {source}, deliver_,
                         {.sample_period = absl::Milliseconds(5), .flush_period = absl::Hours(1)});
  for (int job = 0; job < 2; ++job) {
    series_.clear();
    while (series_.empty()) {
      sampler.Update(now_ns += 5 * kNsPerMs, {.start_ns = 0}, {{.id = 7, .pid = 41}});
      absl::SleepFor(absl::Milliseconds(5));
      sampler.Flush(now_ns);
    }
    EXPECT_THAT(series_, ElementsAre(Key("0 /host:CPU GPU 2 power (W)")));
    // The source's thread sleeps in real time, and a new window wakes it.
    for (int64_t start_ns = 0; in_use.use_count() > 1; ++start_ns) {
      sampler.Update(now_ns += kOneSecondNs, {.start_ns = start_ns}, {});
      absl::SleepFor(absl::Milliseconds(1));
    }
    sampler.Flush(now_ns);
  }
}

TEST_F(CountersTest, ASourceThatHangsHoldsUpNeitherTheOthersNorTheEnd) {
  const auto thaw = std::make_shared<absl::Notification>();
  const CounterSource stuck{"stuck", [thaw] {
                              thaw->WaitForNotification();
                              return nullptr;
                            }};
  WriteProcess(1);
  const auto now_ns = [born = absl::Now()] { return absl::ToInt64Nanoseconds(absl::Now() - born); };
  CounterSampler sampler(now_ns(), {stuck, CounterSourcesUnder(root_.path())[0]}, deliver_);
  while (series_.empty() || now_ns() < 2 * kOneSecondNs) {
    sampler.Update(now_ns(), {.start_ns = 0}, {{.id = 7, .pid = 41}});
    absl::SleepFor(absl::Milliseconds(5));
  }
  EXPECT_THAT(sampler.Finish({0, now_ns()}), Contains(HasSubstr("stuck counters")));
  EXPECT_THAT(series_, Contains(Key("7 /host:CPU resident memory (MiB)")));
  thaw->Notify();
}

}  // namespace
}  // namespace planetrace
