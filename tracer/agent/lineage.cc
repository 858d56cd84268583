#include "tracer/agent/lineage.h"

#include <sys/stat.h>

#include <algorithm>
#include <cinttypes>
#include <cstdio>
#include <optional>

#include "tracer/abi/process_stat.h"
#include "tracer/agent/system.h"

namespace planetrace::agent {
namespace {

constexpr size_t kMostAncestors = 16;

// Pids are reused, and repeat across containers. These three together do not.
struct Ancestor {
  uint64_t pid_namespace;
  uint64_t pid;
  uint64_t start_ticks;
};

enum class LineageState { kUnread, kParents, kOwn };

// The process itself comes first.
Ancestor lineage[kMostAncestors];
size_t lineage_size;
std::atomic<LineageState> lineage_state;

// Returns the parent's pid, or nothing if the process cannot be read.
std::optional<uint64_t> ReadAncestor(const char* path, Ancestor& ancestor) {
  char text[abi::kMaxProcessStatBytes];
  const auto stat = abi::ParseProcessStat({text, ReadSmallFile(path, text, sizeof text)});
  if (!stat) return std::nullopt;
  ancestor.pid = stat->pid;
  ancestor.start_ticks = stat->start_ticks;
  return stat->parent_pid;
}

}  // namespace

void ReadLineage() {
  const LineageState before = lineage_state.exchange(LineageState::kUnread);
  if (before == LineageState::kOwn) {
    lineage_state = before;
    return;
  }
  struct stat pid_namespace {};
  stat("/proc/self/ns/pid", &pid_namespace);
  Ancestor self{pid_namespace.st_ino};
  std::optional<uint64_t> parent = ReadAncestor("/proc/self/stat", self);
  if (before == LineageState::kParents && parent) {
    // This way a forked child knows its parent even if that has ended already.
    lineage_size = std::min(lineage_size + 1, kMostAncestors);
    std::copy_backward(lineage, lineage + lineage_size - 1, lineage + lineage_size);
  } else {
    for (lineage_size = parent ? 1 : 0; parent > 0U && lineage_size < kMostAncestors;) {
      char path[48];
      snprintf(path, sizeof path, "/proc/%" PRIu64 "/stat", *parent);
      lineage[lineage_size] = {pid_namespace.st_ino};
      parent = ReadAncestor(path, lineage[lineage_size]);
      if (parent) ++lineage_size;
    }
  }
  lineage[0] = self;
  lineage_state = LineageState::kOwn;
}

void AddLineage(abi::Message& message) {
  char text[kMostAncestors * 64] = "";
  size_t size = 0;
  for (size_t i = 0; i < lineage_size; ++i) {
    size += snprintf(text + size, sizeof text - size, "%" PRIu64 ":%" PRIu64 ":%" PRIu64 " ",
                     lineage[i].pid_namespace, lineage[i].pid, lineage[i].start_ticks);
  }
  message.Add(abi::field::kLineage, {text, size});
}

void ResetLineageAfterFork() {
  lineage_state =
      lineage_state == LineageState::kOwn ? LineageState::kParents : LineageState::kUnread;
}

}  // namespace planetrace::agent
