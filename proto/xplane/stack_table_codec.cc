#include "proto/xplane/stack_table_codec.h"

#include "proto/base/text.h"
#include "proto/xplane/compression.h"

namespace planetrace {
namespace {

// Texts and frames are numbered in the order in which they are first used. So a reference is
// stored as 0 if it is to the next new one, and else as the index plus one.
class FirstUseCoder {
 public:
  uint32_t Encode(uint32_t index) {
    if (index != next_new_) return index + 1;
    ++next_new_;
    return 0;
  }
  uint32_t Decode(uint32_t code) { return code == 0 ? next_new_++ : code - 1; }

 private:
  uint32_t next_new_ = 0;
};

int32_t WrappingSum(int32_t a, int64_t b) { return static_cast<int32_t>(a + b); }

}  // namespace

void EncodeStackTable(const StackTable& table, v1::EncodedChunk::Stacks& encoded) {
  for (const std::string& text : table.texts) encoded.add_texts(text);
  FirstUseCoder texts;
  for (const StackTable::Frame& frame : table.frames) {
    encoded.add_frame_kinds(static_cast<uint32_t>(frame.kind));
    encoded.add_frame_functions(texts.Encode(frame.function));
    encoded.add_frame_files(texts.Encode(frame.file));
    encoded.add_frame_first_lines(frame.first_line);
    encoded.add_frame_lines(WrappingSum(frame.line, -int64_t{frame.first_line}));
  }
  FirstUseCoder frames;
  for (uint32_t i = 0; i < table.nodes.size(); ++i) {
    encoded.add_node_callers(i - table.nodes[i].caller);
    encoded.add_node_frames(frames.Encode(table.nodes[i].frame));
  }
}

absl::StatusOr<StackTable> DecodeStackTable(const v1::EncodedChunk::Stacks& encoded) {
  const auto malformed = [] { return MalformedChunk("a stack is out of range"); };
  const int frame_count = encoded.frame_kinds_size();
  if (encoded.frame_functions_size() != frame_count || encoded.frame_files_size() != frame_count ||
      encoded.frame_first_lines_size() != frame_count ||
      encoded.frame_lines_size() != frame_count ||
      encoded.node_callers_size() != encoded.node_frames_size()) {
    return malformed();
  }
  StackTable table;
  for (const std::string& text : encoded.texts()) table.texts.push_back(ValidUtf8(text));
  FirstUseCoder texts;
  for (int i = 0; i < frame_count; ++i) {
    StackTable::Frame& frame = table.frames.emplace_back();
    // A later release may know more kinds.
    frame.kind = static_cast<FrameKind>(
        std::min(encoded.frame_kinds(i), static_cast<uint32_t>(FrameKind::kUnknown)));
    frame.function = texts.Decode(encoded.frame_functions(i));
    frame.file = texts.Decode(encoded.frame_files(i));
    frame.first_line = encoded.frame_first_lines(i);
    frame.line = WrappingSum(frame.first_line, encoded.frame_lines(i));
    if (std::max(frame.function, frame.file) >= table.texts.size()) return malformed();
  }
  FirstUseCoder frames;
  for (int i = 0; i < encoded.node_callers_size(); ++i) {
    const uint32_t distance = encoded.node_callers(i);
    const uint32_t frame = frames.Decode(encoded.node_frames(i));
    if (distance > table.nodes.size() || frame >= table.frames.size()) return malformed();
    table.nodes.push_back({i - distance, frame});
  }
  return table;
}

}  // namespace planetrace
