// Stack samples, as chunks store them. Each thread has a line of the kind kSamples. A row of it
// stands for one or more samples in a row that found the thread in the same state with the same
// stack, and lasts for as long as they stand for. Rows of one line never overlap.
//
// The row's name is the state. Its stats are in vocabulary.h.
#pragma once

#include <optional>

#include "proto/xplane/chunk.h"

namespace planetrace {

enum class ThreadActivity : uint8_t { kRunning, kWaitingForCore, kWaitingForGil, kBlocked };
// "running", "waiting for a core", "waiting for the GIL" or "blocked".
absl::string_view NameOf(ThreadActivity activity);

// It does not own its text.
struct Sample {
  ThreadActivity activity = ThreadActivity::kRunning;
  uint32_t stack = 0;  // In Chunk::stacks.
  uint64_t count = 1;
  absl::string_view system_call;  // For kBlocked, such as "futex". Empty if unknown.
  uint32_t gil_holder = 0;        // For kWaitingForGil, a thread's id. 0 if unknown.

  bool operator==(const Sample&) const = default;
};

// For a row of a kSamples line. Empty if it is no sample that this release knows.
std::optional<Sample> ReadSample(const Chunk& chunk, const Row& row);
// The stats of its row, whose name is NameOf(sample.activity).
std::vector<NamedStat> StatsOf(const Sample& sample);

// A chunk that has samples has nothing else. They are not among a process's events.
inline bool HoldsSamples(const Chunk& chunk) {
  return !chunk.runs.empty() && chunk.runs.front().line.kind == LineKind::kSamples;
}
uint64_t CountSamples(const Chunk& chunk);

}  // namespace planetrace
