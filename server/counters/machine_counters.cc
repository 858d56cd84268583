#include "server/counters/machine_counters.h"

#include <cmath>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "proto/base/process_stat.h"
#include "server/counters/cgroups.h"
#include "server/counters/kernel_files.h"
#include "server/counters/thread_waits.h"
#include "tracer/abi/exit_page.h"

namespace planetrace {
namespace {

namespace fs = std::filesystem;

constexpr double kPerMebibyte = 1.0 / (1 << 20);
constexpr double kPercentPerNs = 100 / 1e9;
// In the order of abi::kIoKeys.
constexpr const char* kIoCounters[] = {"reads (MiB/s)", "writes (MiB/s)", "storage reads (MiB/s)",
                                       "storage writes (MiB/s)"};

void AddTotal(Readings& readings, std::string name, std::optional<uint64_t> total, double scale,
              bool is_rare = true) {
  if (!total) return;
  readings.values.push_back({std::move(name), static_cast<double>(*total) * scale, true, is_rare});
}

class ProcessCollector final : public Collector {
 public:
  explicit ProcessCollector(fs::path root)
      : root_(std::move(root)), has_foreign_pids_(HasForeignPids(root_)), cgroups_(root_) {}

  std::vector<Readings> Collect(const std::vector<SampledProcess>& processes) override {
    std::vector<Readings> all;
    std::map<uint32_t, ThreadWaits> waits;
    std::map<uint32_t, IoTotals> agents_io;
    for (const SampledProcess& process : processes) {
      if (process.io_from_agent) {
        const IoTotals before = agents_io_[process.id];
        const IoTotals now = agents_io[process.id] = process.io_from_agent().value_or(before);
        AddTransferRates(before, now, all.emplace_back(Readings{.process_id = process.id}));
      }
      if (process.pid == 0 || has_foreign_pids_) continue;
      const fs::path folder = root_ / "proc" / absl::StrCat(process.pid);
      Readings& readings = all.emplace_back(Readings{.process_id = process.id});
      AddUsage(folder, waits[process.id] = std::move(waits_[process.id]), readings);
      if (!process.io_from_agent) AddTransfers(folder, readings);
    }
    agents_io_ = std::move(agents_io);
    waits_ = std::move(waits);
    Readings& host = all.emplace_back();
    cgroups_.Update(processes);
    for (const auto& [cgroup, members] : cgroups_.cpu_cgroups()) {
      AddTotal(host, cgroup.Name() + " throttled (%)", cgroup.ReadThrottledNs(), kPercentPerNs);
    }
    return all;
  }

 private:
  static void AddUsage(const fs::path& folder, ThreadWaits& waits, Readings& readings) {
    const std::optional<abi::ProcessStat> stat = ReadProcessStat(folder);
    if (!stat || stat->state == 'Z') return;
    const uint64_t cpu_ns =
        (stat->user_ticks + stat->system_ticks) * (1'000'000'000 / sysconf(_SC_CLK_TCK));
    AddTotal(readings, "CPU (%)", cpu_ns, kPercentPerNs, false);
    const double resident_bytes = static_cast<double>(stat->resident_pages) * getpagesize();
    readings.values.push_back({"resident memory (MiB)", resident_bytes * kPerMebibyte});
    AddTotal(readings, "run-queue wait (%)", waits.ReadTotalNs(folder, cpu_ns), kPercentPerNs,
             false);
  }

  static void AddTransfers(const fs::path& folder, Readings& readings) {
    const KernelFile io(folder / "io");
    for (size_t i = 0; i < std::size(kIoCounters); ++i) {
      const std::string key(abi::kIoKeys[i]);
      AddTotal(readings, kIoCounters[i], io.NumberAfter(key), kPerMebibyte);
    }
  }

  // The agent reads at a pace of its own, so the rates go by its clock.
  static void AddTransferRates(const IoTotals& before, const IoTotals& now, Readings& readings) {
    if (before.time_ms == 0 || now.time_ms == before.time_ms) return;
    const double seconds = (now.time_ms - before.time_ms) / 1e3;
    for (size_t i = 0; i < std::size(kIoCounters); ++i) {
      if (now.bytes[i] < before.bytes[i]) continue;
      const double rate =
          static_cast<double>(now.bytes[i] - before.bytes[i]) * kPerMebibyte / seconds;
      readings.values.push_back(
          {.name = kIoCounters[i], .value = std::round(rate * 1000) / 1000, .is_rare = true});
    }
  }

  const fs::path root_;
  const bool has_foreign_pids_;
  CgroupFinder cgroups_;
  std::map<uint32_t, ThreadWaits> waits_;
  std::map<uint32_t, IoTotals> agents_io_;
};

class NetworkCollector final : public Collector {
 public:
  explicit NetworkCollector(fs::path root) : root_(std::move(root)) {}

  std::vector<Readings> Collect(const std::vector<SampledProcess>& /*processes*/) override {
    Readings host;
    for (const absl::string_view line : absl::StrSplit(KernelText(root_ / "proc/net/dev"), '\n')) {
      const std::pair<absl::string_view, absl::string_view> parts = absl::StrSplit(line, ':');
      const KernelFile numbers(parts.second);
      AddTraffic(absl::StrCat("network ", absl::StripAsciiWhitespace(parts.first)),
                 numbers.NumberAt(0), numbers.NumberAt(8), 1, host);
    }
    for (const InfinibandPort& port : InfinibandPortsUnder(root_)) AddPort(port, host);
    return {std::move(host)};
  }

 private:
  static void AddTraffic(const std::string& name, std::optional<uint64_t> received,
                         std::optional<uint64_t> sent, int unit_bytes, Readings& host) {
    AddTotal(host, name + " received (MiB/s)", received, unit_bytes * kPerMebibyte);
    AddTotal(host, name + " sent (MiB/s)", sent, unit_bytes * kPerMebibyte);
  }

  static void AddPort(const InfinibandPort& port, Readings& host) {
    const auto read = [&](const char* file) { return KernelFile(port.folder / file).NumberAt(0); };
    const std::string name = "InfiniBand " + port.name;
    if (const auto received = read("counters/port_rcv_data")) {
      AddTraffic(name, received, read("counters/port_xmit_data"), 4, host);  // In 32-bit words.
    } else {
      // Amazon's EFA has only these.
      AddTraffic(name, read("hw_counters/rx_bytes"), read("hw_counters/tx_bytes"), 1, host);
    }
  }

  const fs::path root_;
};

}  // namespace

std::unique_ptr<Collector> NewProcessCollector(fs::path root) {
  return std::make_unique<ProcessCollector>(std::move(root));
}

std::unique_ptr<Collector> NewNetworkCollector(fs::path root) {
  return std::make_unique<NetworkCollector>(std::move(root));
}

}  // namespace planetrace
