// Draws one thread's samples as nested slices, which is what timeline viewers show. A frame's slice
// goes on for as long as the rows find it on the same line under the same callers. The innermost
// slice is the row itself, named after the thread's state:
//
//   |          main (job.py:30)                       |
//   |    load (job.py:7)        |   step (job.py:12)  |
//   | running | blocked in read |       running       |
#pragma once

#include <span>
#include <string>
#include <vector>

#include "proto/xplane/sample.h"

namespace planetrace {

struct SampleSlice {
  // Its file and line, or for a state its count of samples. They point into the slice.
  std::vector<NamedStat> Stats() const;

  std::string name;
  int64_t start_ps = 0;
  int64_t end_ps = 0;  // Known once it has ended.
  uint64_t tag = 0;    // For the caller's use.

  FrameKind kind = FrameKind::kUnknown;
  std::string function;
  std::string file;
  int32_t line = 0;
  uint64_t samples = 0;  // 0 for a frame.
  uint32_t gil_holder = 0;
};

// Lets any stack of one table be cut to a depth that viewers can draw, without walking all of it.
class StackDepths {
 public:
  // Of a deeper stack, one slice stands for all the frames between these.
  static constexpr uint32_t kOuterFrames = 200;
  static constexpr uint32_t kInnerFrames = 48;

  // The outermost first. Every call must pass the same table.
  void FramesOf(const StackTable& table, uint32_t stack, std::vector<StackFrame>& frames);

 private:
  struct Depth {
    uint32_t frames = 0;
    uint32_t outer = 0;  // The stack of its first kOuterFrames frames.
  };
  std::vector<Depth> depths_;
};

class SampleSlicer {
 public:
  // Both lists have the outermost first, and are valid until the next call.
  struct Change {
    std::span<const SampleSlice> ended;
    std::span<SampleSlice> begun;
  };

  // Rows must come by start. `depths` goes with the chunk.
  Change Add(const Chunk& chunk, StackDepths& depths, const Row& row, int64_t start_ps,
             int64_t end_ps);
  // Ends all slices. More rows may follow.
  std::span<const SampleSlice> Finish();

 private:
  void EndFrom(size_t depth);

  std::vector<SampleSlice> open_;
  std::vector<SampleSlice> ended_;
  std::vector<StackFrame> frames_;
  int64_t end_ps_ = 0;  // Of the last row.
};

inline constexpr absl::string_view kUnnamedCode = "unnamed code";

// "step (train.py:12)", with the running line, or "deflate (libz.so.1)".
std::string FrameText(const StackFrame& frame);

// "blocked in futex", or else the activity's name.
std::string StateText(const Sample& sample);

}  // namespace planetrace
