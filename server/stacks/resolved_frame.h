#pragma once

#include <memory>
#include <string>

#include "proto/xplane/stack_table.h"

namespace planetrace {

// A Python function or a native symbol, which all the frames that run it share.
struct SampledFunction {
  FrameKind kind = FrameKind::kPython;
  std::string name;
  std::string file;
  int32_t first_line = 0;
};

// A frame with its names. It keeps them alive, since a thread may stay in it for days.
struct ResolvedFrame {
  std::shared_ptr<const SampledFunction> function;
  int32_t line = 0;

  StackFrame View() const {
    return {function->kind, function->name, function->file, function->first_line, line};
  }
  bool operator==(const ResolvedFrame&) const = default;
};

}  // namespace planetrace
