#include "proto/xplane/stack_table.h"

#include <algorithm>

namespace planetrace {

std::vector<StackFrame> StackTable::FramesOf(uint32_t stack) const {
  std::vector<StackFrame> result;
  for (; stack != 0; stack = CallerOf(stack)) result.push_back(InnermostOf(stack));
  std::reverse(result.begin(), result.end());
  return result;
}

}  // namespace planetrace
