#include "server/counters/machine_counters.h"

#include <map>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "proto/base/file.h"
#include "proto/base/process_stat.h"

namespace planetrace {
namespace {

namespace fs = std::filesystem;
using Words = std::vector<absl::string_view>;

constexpr double kPerMebibyte = 1.0 / (1 << 20);
constexpr double kPercentPerNs = 100 / 1e9;

std::string TextOf(const fs::path& path) { return ReadFile(path, 1 << 20).value_or(""); }

Words WordsOf(absl::string_view text) {
  return absl::StrSplit(text, absl::ByAnyChar(" \t\n"), absl::SkipEmpty());
}

std::optional<double> NumberAt(const Words& words, size_t index) {
  uint64_t number = 0;
  if (index >= words.size() || !absl::SimpleAtoi(words[index], &number)) return std::nullopt;
  return static_cast<double>(number);
}

std::optional<double> NumberAfter(const Words& words, absl::string_view key) {
  return NumberAt(words, std::find(words.begin(), words.end(), key) - words.begin() + 1);
}

std::vector<fs::path> EntriesOf(const fs::path& folder) {
  std::vector<fs::path> entries;
  std::error_code error;
  // A range-for would throw when the folder vanishes, as a process's does.
  for (fs::directory_iterator it(folder, error); !error && it != end(it); it.increment(error)) {
    entries.push_back(it->path());
  }
  return entries;
}

void AddTotal(Readings& readings, std::string name, std::optional<double> total, double scale,
              bool is_rare = true) {
  if (total) readings.values.push_back({std::move(name), *total * scale, true, is_rare});
}

class ProcessCollector final : public Collector {
 public:
  explicit ProcessCollector(fs::path root) : root_(std::move(root)) {
    std::error_code error;
    const fs::path self = fs::read_symlink(root_ / "proc/self", error);
    has_foreign_pids_ = !error && self != absl::StrCat(getpid());
  }

  std::vector<Readings> Collect(const std::vector<SampledProcess>& processes) override {
    std::vector<Readings> all;
    std::map<uint32_t, Waits> waits;
    std::set<Cgroup> cgroups;
    for (const SampledProcess& process : processes) {
      if (process.pid == 0 || has_foreign_pids_) continue;
      const fs::path folder = root_ / "proc" / absl::StrCat(process.pid);
      Readings& readings = all.emplace_back(Readings{.process_id = process.id});
      AddUsage(folder, readings);
      waits[process.id] = AddWaits(folder, waits_[process.id], readings);
      AddTransfers(folder, readings);
      FindCgroups(folder, cgroups);
    }
    waits_ = std::move(waits);
    Readings& host = all.emplace_back();
    for (const Cgroup& cgroup : cgroups) AddThrottling(cgroup, host);
    return all;
  }

 private:
  // The kernel counts by thread and forgets a thread that ends, so the total is kept here.
  struct Waits {
    std::map<std::string, double> ns_by_thread;
    double total_ns = 0;
  };
  using Cgroup = std::pair<fs::path, fs::path>;  // The hierarchy's folder, and a path in it.

  static void AddUsage(const fs::path& folder, Readings& readings) {
    const std::optional<abi::ProcessStat> stat = ReadProcessStat(folder);
    if (!stat || stat->state == 'Z') return;
    AddTotal(readings, "CPU (%)", static_cast<double>(stat->user_ticks + stat->system_ticks),
             100 / static_cast<double>(sysconf(_SC_CLK_TCK)), false);
    const double resident_bytes = static_cast<double>(stat->resident_pages) * getpagesize();
    readings.values.push_back({"resident memory (MiB)", resident_bytes * kPerMebibyte});
  }

  static Waits AddWaits(const fs::path& folder, const Waits& before, Readings& readings) {
    Waits now{.total_ns = before.total_ns};
    for (const fs::path& thread : EntriesOf(folder / "task")) {
      const auto waited_ns = NumberAt(WordsOf(TextOf(thread / "schedstat")), 1);
      if (!waited_ns) continue;
      const auto earlier = before.ns_by_thread.find(thread.filename());
      const double earlier_ns = earlier == before.ns_by_thread.end() ? 0 : earlier->second;
      now.total_ns += std::max(*waited_ns - earlier_ns, 0.0);
      now.ns_by_thread[thread.filename()] = *waited_ns;
    }
    if (now.ns_by_thread.empty()) return before;
    AddTotal(readings, "run-queue wait (%)", now.total_ns, kPercentPerNs, false);
    return now;
  }

  static void AddTransfers(const fs::path& folder, Readings& readings) {
    const std::string text = TextOf(folder / "io");
    const Words words = WordsOf(text);
    AddTotal(readings, "reads (MiB/s)", NumberAfter(words, "rchar:"), kPerMebibyte);
    AddTotal(readings, "writes (MiB/s)", NumberAfter(words, "wchar:"), kPerMebibyte);
    AddTotal(readings, "storage reads (MiB/s)", NumberAfter(words, "read_bytes:"), kPerMebibyte);
    AddTotal(readings, "storage writes (MiB/s)", NumberAfter(words, "write_bytes:"), kPerMebibyte);
  }

  // The limit is often on a cgroup further up: a pod's, or a Slurm job's.
  void FindCgroups(const fs::path& folder, std::set<Cgroup>& cgroups) const {
    for (const absl::string_view line : absl::StrSplit(TextOf(folder / "cgroup"), '\n')) {
      const std::vector<std::string> parts = absl::StrSplit(line, absl::MaxSplits(':', 2));
      // One outside the daemon's cgroup namespace is not under its mount either.
      if (parts.size() != 3 || absl::StrContains(parts[2], "/..")) continue;
      const bool is_version_1 = absl::StrContains(absl::StrCat(",", parts[1], ","), ",cpu,");
      if (!is_version_1 && !parts[1].empty()) continue;
      const fs::path hierarchy = root_ / (is_version_1 ? "sys/fs/cgroup/cpu" : "sys/fs/cgroup");
      fs::path path = parts[2];
      while (cgroups.insert({hierarchy, path}).second) path = path.parent_path();
    }
  }

  static void AddThrottling(const Cgroup& cgroup, Readings& readings) {
    const auto& [hierarchy, path] = cgroup;
    const std::string text = TextOf(hierarchy / path.relative_path() / "cpu.stat");
    const Words words = WordsOf(text);
    const std::string name = absl::StrCat("cgroup ", path.string(), " throttled (%)");
    AddTotal(readings, name, NumberAfter(words, "throttled_usec"), 1000 * kPercentPerNs);
    AddTotal(readings, name, NumberAfter(words, "throttled_time"), kPercentPerNs);
  }

  const fs::path root_;
  bool has_foreign_pids_ = false;  // This `proc` was mounted in another pid namespace.
  std::map<uint32_t, Waits> waits_;
};

class NetworkCollector final : public Collector {
 public:
  explicit NetworkCollector(fs::path root) : root_(std::move(root)) {}

  std::vector<Readings> Collect(const std::vector<SampledProcess>& /*processes*/) override {
    Readings host;
    for (const absl::string_view line : absl::StrSplit(TextOf(root_ / "proc/net/dev"), '\n')) {
      const std::pair<absl::string_view, absl::string_view> parts = absl::StrSplit(line, ':');
      const Words words = WordsOf(parts.second);
      AddTraffic(absl::StrCat("network ", absl::StripAsciiWhitespace(parts.first)),
                 NumberAt(words, 0), NumberAt(words, 8), 1, host);
    }
    for (const fs::path& adapter : EntriesOf(root_ / "sys/class/infiniband")) {
      for (const fs::path& port : EntriesOf(adapter / "ports")) AddPort(adapter, port, host);
    }
    return {std::move(host)};
  }

 private:
  static void AddTraffic(const std::string& name, std::optional<double> received,
                         std::optional<double> sent, int unit_bytes, Readings& host) {
    AddTotal(host, name + " received (MiB/s)", received, unit_bytes * kPerMebibyte);
    AddTotal(host, name + " sent (MiB/s)", sent, unit_bytes * kPerMebibyte);
  }

  static void AddPort(const fs::path& adapter, const fs::path& port, Readings& host) {
    const auto read = [&](const char* file) { return NumberAt(WordsOf(TextOf(port / file)), 0); };
    const std::string name =
        absl::StrCat("InfiniBand ", adapter.filename().string(), "/", port.filename().string());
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
