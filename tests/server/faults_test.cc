#include "proto/xplane/faults.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <fstream>
#include <random>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "proto/base/file.h"
#include "server/convert/timeline.h"
#include "server/counters/fault_log.h"
#include "server/counters/machine_faults.h"
#include "server/counters/xid.h"

namespace planetrace {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;
using ::testing::StartsWith;
using ::testing::UnorderedElementsAre;

class FaultsTest : public ::testing::Test {
 protected:
  using Form = FaultReading::Form;

  void Write(const std::string& path, const std::string& content) {
    ASSERT_TRUE(CreateFolders((root_.path() / path).parent_path()).ok());
    ASSERT_TRUE(ReplaceFile(root_.path() / path, content).ok());
  }

  void Read(Collector& collector, int64_t second, const std::vector<SampledProcess>& processes) {
    for (const Readings& readings : collector.Collect(processes)) {
      log_.Add(second * 1000 * kNsPerMs, readings);
    }
  }

  void Add(int64_t ms, absl::string_view name, Form form, uint64_t value,
           const std::string& source = "here") {
    log_.Add(ms * kNsPerMs, {.faults = {{name, form, value, source}}});
  }

  // What a flush delivers, like "7 CPU throttled 1000+2000 source=host", with times in ms.
  std::vector<std::string> Flushed(int64_t now_ms = 0, int64_t patience_ms = 0) {
    log_.Flush(now_ms * kNsPerMs, {}, patience_ms * kNsPerMs);
    return std::exchange(events_, {});
  }

  const TemporaryFolder root_ = *TemporaryFolder::Create();
  std::vector<std::string> events_;
  uint64_t errors_ = 0;
  std::vector<Span> spans_ms_;
  FaultLog log_{[this](const Chunk& chunk, uint32_t process_id) {
    for (const planetrace::Run& run : chunk.runs) {
      EXPECT_EQ(run.line.kind, LineKind::kFaults);
      for (const Row& row : run.rows) {
        const int64_t start_ms = (run.line.timestamp_ns + row.start_ps / 1000) / kNsPerMs;
        const int64_t duration_ms = row.duration_ps / 1000 / kNsPerMs;
        std::string& text = events_.emplace_back(absl::StrCat(
            process_id, " ", chunk.types[row.type].name, " ", start_ms, "+", duration_ms));
        chunk.ForEachStat(row, [&](const NamedStat& stat) {
          absl::StrAppend(&text, " ", stat.key, "=", stat.value.ToString());
          if (stat.key == fault::kCount) errors_ += stat.value.bits;
        });
        if (run.line.id != 0) spans_ms_.push_back({start_ms, start_ms + duration_ms});
      }
    }
  }};
};

TEST_F(FaultsTest, ACounterThatWasHighOrResetsIsNoEvent) {
  int64_t ms = 0;
  for (const uint64_t total : {900, 900, 3, 3}) {
    Add(ms += 1000, fault::kEccError, Form::kErrorTotal, total);
  }
  // What happened while nobody was reading has no time to be put at.
  log_.Add(5000 * kNsPerMs, {.faults = {{fault::kEccError, Form::kErrorTotal, 50, "here"}}},
           /*follows_gap=*/true);
  EXPECT_THAT(Flushed(), IsEmpty());
  Add(6000, fault::kEccError, Form::kErrorTotal, 52);
  EXPECT_THAT(Flushed(), ElementsAre("0 GPU ECC error 6000+0 source=here count=2"));
}

TEST_F(FaultsTest, AnOpenSpanIsWrittenInPiecesThatJoinUp) {
  for (const int64_t ms : {1000, 2000}) Add(ms, fault::kGpuLost, Form::kCondition, 1);
  EXPECT_THAT(Flushed(2000, 10'000), IsEmpty());
  EXPECT_THAT(Flushed(2000), ElementsAre("0 GPU fell off the bus 1000+1000 source=here"));
  EXPECT_THAT(Flushed(2000), IsEmpty());
  Add(12'000, fault::kGpuLost, Form::kCondition, 1);
  EXPECT_THAT(Flushed(12'000, 10'000),
              ElementsAre("0 GPU fell off the bus 2000+10000 source=here continued=1"));
}

// Whatever the readings and the flushes, no error and no faulty moment is lost or shown twice.
TEST_F(FaultsTest, AFloodIsBoundedAndAllOfItIsCounted) {
  std::mt19937 random(14);
  constexpr int64_t kSeconds = 200;
  uint64_t total = 0;
  bool holds = false;
  std::vector<int64_t> faulty_ms;
  size_t events = 0;
  size_t flushes = 1;
  for (int64_t ms = 0; ms < kSeconds * 1000; ms += 50) {
    if (ms > 0) total += random() % 1000;
    if (random() % (ms < kSeconds * 500 ? 2 : 30) == 0) holds = !holds;
    if (holds) faulty_ms.push_back(ms);
    Add(ms, fault::kNvlinkError, Form::kErrorTotal, total);
    Add(ms, fault::kGpuThrottled, Form::kCondition, holds ? 1 : 0);
    if (random() % 100 != 0) continue;
    events += Flushed(ms, random() % 2 == 0 ? 0 : 10'000).size();
    ++flushes;
  }
  events += Flushed().size();
  EXPECT_EQ(errors_, total);
  EXPECT_LE(events, 2 * (kSeconds + flushes));
  for (size_t i = 1; i < spans_ms_.size(); ++i) {
    EXPECT_GE(spans_ms_[i].start_ns, spans_ms_[i - 1].end_ns);
  }
  for (const int64_t ms : faulty_ms) {
    ASSERT_TRUE(std::ranges::any_of(spans_ms_, [&](Span span) {
      return span.start_ns <= ms && ms <= span.end_ns;
    })) << ms;
  }
}

TEST_F(FaultsTest, SourcesBeyondTheLimitAreCountedAndOldOnesForgotten) {
  for (size_t i = 0; i < FaultLog::kMaxWatched + 5; ++i) {
    Add(0, fault::kCpuThrottled, Form::kStallTotal, 0, absl::StrCat(i));
  }
  EXPECT_THAT(Flushed(), ElementsAre("0 faults not watched 0+0 source=host count=5"));
  EXPECT_THAT(Flushed(3'600'000), IsEmpty());
  EXPECT_EQ(log_.size(), 0);
}

TEST_F(FaultsTest, PressureAndThrottlingAreSpansAboveTheThreshold) {
  const auto collector = NewKernelFaultCollector(root_.path());
  Write("proc/41/cgroup", "0::/job/step\n");
  Write("proc/42/cgroup", "3:cpu,cpuacct:/old\n");
  const auto pressure = [](int64_t ms) {
    return absl::StrFormat("some avg10=99.00 total=%d\nfull avg10=0.00 total=0\n", ms * 1000);
  };
  int64_t second = 0;
  for (const int64_t ms : {70'000, 70'050, 70'450, 70'650, 70'700, 70'700}) {
    Write("proc/pressure/memory", pressure(ms));
    Write("proc/pressure/io", pressure(second * 99));
    Write("sys/fs/cgroup/job/step/io.pressure", pressure(ms));
    Write("sys/fs/cgroup/job/cpu.stat", absl::StrCat("throttled_usec ", ms * 1000));
    Write("sys/fs/cgroup/cpu/old/cpu.stat", absl::StrCat("throttled_time ", ms * kNsPerMs));
    Read(*collector, second++, {{7, 41}, {8, 42}, {9, 43}});
  }
  EXPECT_THAT(Flushed(), UnorderedElementsAre(
                             "0 memory pressure 1000+2000 source=host stalled_percent=30",
                             "7 I/O pressure 1000+2000 source=cgroup /job/step stalled_percent=30",
                             "7 CPU throttled 1000+2000 source=cgroup /job stalled_percent=30",
                             "8 CPU throttled 1000+2000 source=cgroup /old stalled_percent=30"));
}

TEST_F(FaultsTest, AKillIsFoundAfterItsProcessAndEvenItsCgroupHaveGone) {
  const auto collector = NewKernelFaultCollector(root_.path());
  Write("proc/41/cgroup", "0::/pod/killed\n");
  Write("proc/42/cgroup", "5:memory:/old\n");
  Write("proc/43/cgroup", "0::/pod/spared\n");
  Write("sys/fs/cgroup/pod/killed/memory.events", "oom 0\noom_kill 0\n");
  Write("sys/fs/cgroup/pod/spared/memory.events", "oom 0\noom_kill 0\n");
  const auto write_kills = [&](int kills) {
    Write("proc/vmstat", absl::StrCat("pgfault 9\noom_kill ", 2 * kills));
    Write("sys/fs/cgroup/pod/memory.events", absl::StrCat("oom 9\noom_kill ", kills));
    Write("sys/fs/cgroup/memory/old/memory.oom_control",
          absl::StrCat("oom_kill_disable 0\nunder_oom 0\noom_kill ", kills));
  };
  write_kills(4);
  Read(*collector, 0, {{7, 41}, {8, 42}, {9, 43}});
  write_kills(5);
  for (const char* gone : {"proc/41", "proc/42", "sys/fs/cgroup/pod/killed"}) {
    std::filesystem::remove_all(root_.path() / gone);
  }
  Read(*collector, 1, {{9, 43}});
  EXPECT_THAT(Flushed(),
              UnorderedElementsAre("0 out-of-memory kill 1000+0 source=host count=2",
                                   "7 out-of-memory kill 1000+0 source=cgroup /pod/killed count=1",
                                   "8 out-of-memory kill 1000+0 source=cgroup /old count=1"));
}

TEST_F(FaultsTest, APortThatNeverWorkedIsNoFault) {
  const auto collector = NewInfinibandFaultCollector(root_.path());
  const std::string port = "sys/class/infiniband/mlx5_0/ports/1/";
  Write("sys/class/infiniband/mlx5_1/ports/1/state", "1: DOWN\n");
  Write(port + "counters/port_rcv_errors", "N/A (no PMA)\n");
  for (const int second : {0, 1, 2, 3}) {
    Write(port + "state", second == 1 ? "1: DOWN\n" : "4: ACTIVE\n");
    Write(port + "counters/link_downed", second < 1 ? "3\n" : "4\n");
    Write(port + "counters/symbol_error", second < 2 ? "100\n" : "107\n");
    Read(*collector, second, {});
  }
  EXPECT_THAT(Flushed(),
              UnorderedElementsAre(
                  "0 InfiniBand link down 1000+1000 source=mlx5_0/1",
                  "0 InfiniBand link flap 1000+0 source=mlx5_0/1 count=1",
                  "0 InfiniBand error 2000+0 source=mlx5_0/1 reason=symbol_error count=7"));
}

TEST_F(FaultsTest, TheKernelsLogGivesNewXidsThatNvmlHasNot) {
  Write("dev/kmsg", "4,1,5,-;NVRM: Xid (PCI:0000:3b:00): 48, from before\n");
  const auto collector = NewKernelFaultCollector(root_.path());
  const Card card{.index = 3, .uuid = "GPU-a", .pci_address = "0000:3b:00"};
  log_.Add(0, {.faults = {{.name = fault::kXid, .value = 1, .card = card, .xid = 31}}});
  std::ofstream(root_.path() / "dev/kmsg", std::ios::app)
      << "4,2,6,-;NVRM: Xid (PCI:0000:3b:00): 31, pid=41, name=python, the same one\n"
         "4,3,7,-;NVRM: Xid (PCI:0000:3b:00 GPU-I:05): 94, pid=41\n"
         "4,4,8,-;NVRM: Xid (PCI:0000:af:00): 79, GPU has fallen off the bus.\n"
         "12,5,9,-;NVRM: Xid (PCI:0000:3b:00): 13, written by a program\n";
  Read(*collector, 2, {});
  EXPECT_THAT(Flushed(),
              UnorderedElementsAre(
                  StartsWith("0 GPU Xid error 0+0 source=GPU 3 xid=31"),
                  StartsWith("0 GPU Xid error 2000+0 source=GPU 3 xid=94"),
                  "0 GPU Xid error 2000+0 source=PCI 0000:af:00 xid=79 reason=the GPU fell off "
                  "the bus origin=hardware count=1"));
}

TEST_F(FaultsTest, ADamagedLogRecordGivesAWellFormedAddressOrNothing) {
  const std::string whole = "4,4,8,-;NVRM: Xid (PCI:0000:af:00): 79, pid=1";
  std::mt19937 random(14);
  int parsed = 0;
  for (int i = 0; i < 2000; ++i) {
    std::string record = whole.substr(0, whole.size() - random() % 20);
    record[random() % record.size()] = static_cast<char>(random());
    const std::optional<LoggedXid> logged = ParseLoggedXid(record);
    if (!logged) continue;
    ++parsed;
    EXPECT_EQ(logged->pci_address.find_first_not_of("0123456789abcdef:"), std::string::npos);
  }
  EXPECT_GT(parsed, 0);
}

}  // namespace
}  // namespace planetrace
