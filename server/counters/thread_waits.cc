#include "server/counters/thread_waits.h"

#include <algorithm>

#include "server/counters/kernel_files.h"

namespace planetrace {
namespace {

// A thread is quiet once it has wanted a core for less than this, between several reads in a row.
constexpr uint64_t kQuietThreadNs = 1'000'000;
constexpr int kReadsUntilQuiet = 2;
// The process's CPU time is two counts, each in steps of 10 ms.
constexpr uint64_t kMaxUnexplainedCpuNs = 30'000'000;
constexpr int kRoundsPerFullRead = 60;

}  // namespace

bool ThreadWaits::Read(const std::filesystem::path& thread_folder, Thread& thread) {
  const KernelFile file(thread_folder / "schedstat");
  const std::optional<uint64_t> run_ns = file.NumberAt(0);
  const std::optional<uint64_t> wait_ns = file.NumberAt(1);
  if (!run_ns || !wait_ns) return false;
  const uint64_t ran_ns = *run_ns - std::min(*run_ns, thread.run_ns);
  const uint64_t waited_ns = *wait_ns - std::min(*wait_ns, thread.wait_ns);
  explained_cpu_ns_ += ran_ns;
  total_wait_ns_ += waited_ns;
  const bool is_quiet = ran_ns + waited_ns < kQuietThreadNs;
  thread = {*run_ns, *wait_ns, is_quiet ? std::min(thread.quiet_reads + 1, kReadsUntilQuiet) : 0};
  return true;
}

void ThreadWaits::ReadAll(const std::filesystem::path& tasks) {
  std::map<std::string, Thread> living;
  for (const std::filesystem::path& folder : EntriesOf(tasks)) {
    Thread thread = threads_[folder.filename()];
    // Those that are not quiet were read a moment ago, and would now seem to be.
    const bool was_read = thread.run_ns != 0 && thread.quiet_reads < kReadsUntilQuiet;
    if (was_read || Read(folder, thread)) living[folder.filename()] = thread;
  }
  threads_ = std::move(living);
}

std::optional<uint64_t> ThreadWaits::ReadTotalNs(const std::filesystem::path& folder,
                                                 uint64_t cpu_ns) {
  const std::filesystem::path tasks = folder / "task";
  for (auto& [name, thread] : threads_) {
    if (thread.quiet_reads < kReadsUntilQuiet && !Read(tasks / name, thread)) {
      thread.quiet_reads = kReadsUntilQuiet;
    }
  }
  if (threads_.empty() || ++rounds_since_all_ >= kRoundsPerFullRead ||
      cpu_ns > explained_cpu_ns_ + kMaxUnexplainedCpuNs) {
    ReadAll(tasks);
    explained_cpu_ns_ = cpu_ns;
    rounds_since_all_ = 0;
  }
  if (threads_.empty()) return std::nullopt;
  return total_wait_ns_;
}

}  // namespace planetrace
