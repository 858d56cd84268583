// The stacks of a chunk's samples. Stacks share their outer frames, so together they form a tree:
//
//   nodes:  1 main --+-- 2 train --+-- 3 forward
//                    |             +-- 4 backward
//                    +-- 5 save
//
// A stack is the number of its innermost node. Stack 0 has no frames.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"

namespace planetrace {

// These numbers are stored in sessions.
enum class FrameKind : uint8_t {
  kPython = 0,
  kNative = 1,
  kUnknown = 2,  // Stands for frames that could not be read. Its function says so.
};

// It does not own its texts.
struct StackFrame {
  FrameKind kind = FrameKind::kPython;
  absl::string_view function;  // "Model.forward", or a demangled symbol.
  absl::string_view file;      // The source file, or for native code the library.
  int32_t first_line = 0;      // Of the function. 0 if unknown.
  int32_t line = 0;            // The one that was running. 0 if unknown.

  bool operator==(const StackFrame&) const = default;
};

struct StackTable {
  struct Frame {
    FrameKind kind = FrameKind::kPython;
    uint32_t function = 0;  // These two index `texts`.
    uint32_t file = 0;
    int32_t first_line = 0;
    int32_t line = 0;
  };
  struct Node {
    uint32_t caller = 0;  // A stack with a lower number.
    uint32_t frame = 0;
  };

  bool Has(uint64_t stack) const { return stack <= nodes.size(); }
  // These two are not for stack 0.
  uint32_t CallerOf(uint32_t stack) const { return nodes[stack - 1].caller; }
  StackFrame InnermostOf(uint32_t stack) const {
    const Frame& frame = frames[nodes[stack - 1].frame];
    return {frame.kind, texts[frame.function], texts[frame.file], frame.first_line, frame.line};
  }
  // The outermost first.
  std::vector<StackFrame> FramesOf(uint32_t stack) const;

  std::vector<std::string> texts;
  std::vector<Frame> frames;
  std::vector<Node> nodes;  // Stack N is nodes[N - 1].
};

}  // namespace planetrace
