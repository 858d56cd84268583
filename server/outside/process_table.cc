#include "server/outside/process_table.h"

#include <dirent.h>

#include <algorithm>
#include <fstream>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "proto/base/process_stat.h"
#include "server/outside/process_status.h"
#include "tracer/abi/messages.h"
#include "tracer/abi/ticks.h"

namespace planetrace {
namespace {

// A capture asks five times a second, and a large host has thousands of kernel threads. With
// std::filesystem, which builds a path for each, this would take nearly twice as long.
std::vector<pid_t> ListPids() {
  std::vector<pid_t> pids;
  DIR* const proc = opendir("/proc");
  if (proc == nullptr) return pids;
  while (const dirent* entry = readdir(proc)) {
    if (pid_t pid = 0; absl::SimpleAtoi(entry->d_name, &pid)) pids.push_back(pid);
  }
  closedir(proc);
  return pids;
}

}  // namespace

absl::Duration ProcessTable::Entry::Age() const {
  return absl::Nanoseconds(abi::ReadClockNs(CLOCK_BOOTTIME)) -
         absl::Seconds(key.start_ticks) / sysconf(_SC_CLK_TCK);
}

void ProcessTable::Refresh() {
  constexpr uint32_t kKernelThreadFlag = 0x00200000;  // PF_KTHREAD
  std::map<pid_t, Entry> entries;
  std::vector<pid_t> kernel_threads;
  for (const pid_t pid : ListPids()) {
    if (auto known = entries_.extract(pid)) {
      entries.insert(std::move(known));
    } else if (std::ranges::binary_search(kernel_threads_, pid)) {
      kernel_threads.push_back(pid);
    } else if (const std::optional<abi::ProcessStat> stat = ReadProcessStat(pid)) {
      if ((stat->flags & kKernelThreadFlag) != 0) {
        kernel_threads.push_back(pid);
      } else {
        entries[pid] = {{pid, stat->start_ticks}, stat->parent_pid};
      }
    }
  }
  std::ranges::sort(kernel_threads);
  entries_ = std::move(entries);
  kernel_threads_ = std::move(kernel_threads);
}

const ProcessTable::Entry* ProcessTable::Find(pid_t pid) const {
  const auto found = entries_.find(pid);
  return found == entries_.end() ? nullptr : &found->second;
}

const ProcessTable::Entry* ProcessTable::ParentOf(const Entry& child) const {
  const Entry* parent = Find(child.parent);
  // A younger one has only been given the parent's pid.
  return parent != nullptr && parent->key.start_ticks <= child.key.start_ticks ? parent : nullptr;
}

std::vector<std::string> ReadArguments(pid_t pid) {
  std::ifstream file(ProcFolderOf(pid) / "cmdline");
  std::string text;
  char block[4096];
  while (file && text.size() < abi::kMaxCommandLineBytes) {
    text.append(block, file.read(block, sizeof block).gcount());
  }
  // The last argument ends in a NUL, and a title is padded with them.
  text.erase(text.find_last_not_of('\0') + 1);
  if (text.empty()) return {};
  return absl::StrSplit(text, '\0');
}

}  // namespace planetrace
