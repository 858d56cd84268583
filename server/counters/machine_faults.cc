#include "server/counters/machine_faults.h"

#include <fcntl.h>

#include <map>

#include "absl/strings/str_split.h"
#include "proto/base/file.h"
#include "proto/xplane/faults.h"
#include "server/counters/cgroups.h"
#include "server/counters/kernel_files.h"
#include "server/counters/xid.h"

namespace planetrace {
namespace {

// Under a port's folder. Those of `hw_counters` are the transport's, and are all that RoCE and EFA
// have to tell of lost packets. Counters of mere congestion, such as port_xmit_wait, are left out.
constexpr absl::string_view kInfinibandErrorFiles[] = {
    "counters/excessive_buffer_overrun_errors",
    "counters/link_error_recovery",
    "counters/local_link_integrity_errors",
    "counters/port_rcv_errors",
    "counters/port_rcv_remote_physical_errors",
    "counters/port_xmit_discards",
    "counters/symbol_error",
    "hw_counters/local_ack_timeout_err",
    "hw_counters/packet_seq_err",
    "hw_counters/req_transport_retries_exceeded",
    "hw_counters/rx_drops",
};

// The Xid errors that the kernel logs from now on.
class KernelLog {
 public:
  // Most systems let only root read it.
  explicit KernelLog(const std::filesystem::path& path)
      : fd_(open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC)) {
    if (fd_.valid() && lseek(fd_.get(), 0, SEEK_END) < 0) fd_ = UniqueFd();
  }

  void AddXids(std::vector<FaultReading>& faults) {
    constexpr int kMaxReadsPerRound = 1024;
    char records[8192];  // The kernel refuses a buffer that is smaller than its next record.
    for (int reads = 0; fd_.valid() && reads < kMaxReadsPerRound; ++reads) {
      const ssize_t size = read(fd_.get(), records, sizeof records);
      if (size < 0 && errno == EPIPE) continue;  // The log has wrapped; the next read catches up.
      if (size <= 0) return;
      for (const absl::string_view record :
           absl::StrSplit(absl::string_view(records, size), '\n')) {
        const std::optional<LoggedXid> logged = ParseLoggedXid(record);
        if (!logged) continue;
        faults.push_back({.name = fault::kXid,
                          .value = 1,
                          .card = Card{.pci_address = logged->pci_address},
                          .xid = logged->xid,
                          .is_from_kernel_log = true});
      }
    }
  }

 private:
  UniqueFd fd_;
};

class KernelFaultCollector final : public Collector {
 public:
  explicit KernelFaultCollector(std::filesystem::path root)
      : root_(std::move(root)), cgroups_(root_), log_(root_ / "dev/kmsg") {}

  std::vector<Readings> Collect(const std::vector<SampledProcess>& processes) override {
    // A process that was killed has left the list by now, so each stays for one round more.
    std::vector<SampledProcess> recent = std::exchange(previous_processes_, processes);
    recent.insert(recent.end(), processes.begin(), processes.end());
    cgroups_.Update(recent);

    AddPressure(fault::kMemoryPressure, root_ / "proc/pressure/memory", "host", {});
    AddPressure(fault::kIoPressure, root_ / "proc/pressure/io", "host", {});
    Add(fault::kOutOfMemoryKill, FaultReading::Form::kErrorTotal,
        KernelFile(root_ / "proc/vmstat").NumberAfter("oom_kill"), "host", {});
    for (const auto& [cgroup, members] : cgroups_.cpu_cgroups()) {
      Add(fault::kCpuThrottled, FaultReading::Form::kStallTotal, cgroup.ReadThrottledNs(),
          cgroup.Name(), members);
    }
    std::map<Cgroup, uint64_t> parent_kills;
    for (const auto& [cgroup, members] : cgroups_.memory_cgroups()) {
      const std::filesystem::path folder = cgroup.Folder();
      AddPressure(fault::kMemoryPressure, folder / "memory.pressure", cgroup.Name(), members);
      AddPressure(fault::kIoPressure, folder / "io.pressure", cgroup.Name(), members);
      AddKills(cgroup, members, parent_kills);
    }
    parent_kills_ = std::move(parent_kills);
    log_.AddXids(faults_);
    return {{.faults = std::exchange(faults_, {})}};
  }

 private:
  void Add(absl::string_view name, FaultReading::Form form, std::optional<uint64_t> value,
           const std::string& source, const std::vector<uint32_t>& members) {
    if (!value) return;
    faults_.push_back(
        {.name = name, .form = form, .value = *value, .source = source, .process_ids = members});
  }

  // The first total is that of the line "some": the microseconds in which any task was stalled.
  void AddPressure(absl::string_view name, const std::filesystem::path& path,
                   const std::string& source, const std::vector<uint32_t>& members) {
    if (const auto microseconds = KernelFile(path).NumberAfter("total")) {
      Add(name, FaultReading::Form::kStallTotal, *microseconds * 1000, source, members);
    }
  }

  // A container's cgroup is removed soon after its process is killed, often before it is read
  // again. Its parent counts the kill too, but also those of its other children. So the parent's
  // count is used only in the round in which the child has vanished.
  void AddKills(const Cgroup& cgroup, const std::vector<uint32_t>& members,
                std::map<Cgroup, uint64_t>& parent_kills) {
    const std::optional<uint64_t> kills = cgroup.ReadOutOfMemoryKills();
    Add(fault::kOutOfMemoryKill, FaultReading::Form::kErrorTotal, kills, cgroup.Name(), members);
    const auto before = parent_kills_.find(cgroup);
    if (!kills && before == parent_kills_.end()) return;
    const std::optional<uint64_t> now = cgroup.Parent().ReadOutOfMemoryKills();
    if (!now) return;
    if (kills) {
      parent_kills[cgroup] = *now;
    } else if (*now > before->second) {
      Add(fault::kOutOfMemoryKill, FaultReading::Form::kErrors, *now - before->second,
          cgroup.Name(), members);
    }
  }

  const std::filesystem::path root_;
  CgroupFinder cgroups_;
  KernelLog log_;
  std::vector<SampledProcess> previous_processes_;
  std::map<Cgroup, uint64_t> parent_kills_;  // By the child, as of the last round.
  std::vector<FaultReading> faults_;         // Those of this round.
};

class InfinibandFaultCollector final : public Collector {
 public:
  explicit InfinibandFaultCollector(std::filesystem::path root) : root_(std::move(root)) {}

  std::vector<Readings> Collect(const std::vector<SampledProcess>& /*processes*/) override {
    Readings host;
    for (const InfinibandPort& port : InfinibandPortsUnder(root_)) {
      const auto add_total = [&](absl::string_view name, absl::string_view file,
                                 absl::string_view reason) {
        const auto total = KernelFile(port.folder / std::string(file)).NumberAt(0);
        if (!total) return;
        host.faults.push_back({name, FaultReading::Form::kErrorTotal, *total, port.name, reason});
      };
      for (const absl::string_view file : kInfinibandErrorFiles) {
        add_total(fault::kInfinibandError, file, file.substr(file.find('/') + 1));
      }
      // It counts even a flap that is over between two readings of the state.
      add_total(fault::kInfinibandFlap, "counters/link_downed", "");
      // Like "4: ACTIVE" or "1: DOWN".
      if (const std::string state = KernelText(port.folder / "state"); !state.empty()) {
        host.faults.push_back({fault::kInfinibandDown, FaultReading::Form::kOutage,
                               state.starts_with("4:") ? 0U : 1U, port.name});
      }
    }
    return {std::move(host)};
  }

 private:
  const std::filesystem::path root_;
};

}  // namespace

std::unique_ptr<Collector> NewKernelFaultCollector(std::filesystem::path root) {
  return std::make_unique<KernelFaultCollector>(std::move(root));
}

std::unique_ptr<Collector> NewInfinibandFaultCollector(std::filesystem::path root) {
  return std::make_unique<InfinibandFaultCollector>(std::move(root));
}

}  // namespace planetrace
