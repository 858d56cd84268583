#include "proto/xplane/stack_table_builder.h"

#include <utility>

#include "proto/base/text.h"

namespace planetrace {

uint32_t StackTableBuilder::TextOf(absl::string_view text) {
  const auto [entry, is_new] = texts_.try_emplace(text, table_.texts.size());
  if (is_new) {
    table_.texts.push_back(ValidUtf8(text));
    text_bytes_ += sizeof(std::string) + text.size();
  }
  return entry->second;
}

uint32_t StackTableBuilder::Push(uint32_t caller, const StackFrame& frame) {
  const uint32_t function = TextOf(frame.function);
  const uint32_t file = TextOf(frame.file);
  const auto [known_frame, is_new_frame] = frames_.try_emplace(
      {frame.kind, function, file, frame.first_line, frame.line}, table_.frames.size());
  if (is_new_frame) {
    table_.frames.push_back({frame.kind, function, file, frame.first_line, frame.line});
  }
  const auto [stack, is_new_stack] =
      stacks_.try_emplace({caller, known_frame->second}, table_.nodes.size() + 1);
  if (is_new_stack) table_.nodes.push_back({caller, known_frame->second});
  return stack->second;
}

uint32_t StackTableBuilder::StackOf(std::span<const StackFrame> frames) {
  uint32_t stack = 0;
  for (const StackFrame& frame : frames) stack = Push(stack, frame);
  return stack;
}

size_t StackTableBuilder::bytes() const {
  return text_bytes_ + table_.frames.size() * sizeof(StackTable::Frame) +
         table_.nodes.size() * sizeof(StackTable::Node);
}

StackTable StackTableBuilder::Finish() { return std::exchange(*this, {}).table_; }

}  // namespace planetrace
