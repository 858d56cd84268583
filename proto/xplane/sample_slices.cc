#include "proto/xplane/sample_slices.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "proto/base/text.h"
#include "proto/xplane/vocabulary.h"

namespace planetrace {
namespace {

// A torn read or a missed tick leaves a gap between rows. Frames go on across a short one.
constexpr int64_t kMaxBridgedGapPs = 100'000'000'000;
// Each slice repeats its texts, and the name of a C++ template can fill pages.
constexpr size_t kMaxSliceTextBytes = 300;

StackFrame WithShortTexts(StackFrame frame) {
  frame.function = frame.function.substr(0, kMaxSliceTextBytes);
  frame.file.remove_prefix(frame.file.size() - std::min(frame.file.size(), kMaxSliceTextBytes));
  return frame;
}

bool IsSliceOf(const SampleSlice& slice, const StackFrame& frame) {
  return slice.samples == 0 && slice.line == frame.line && slice.kind == frame.kind &&
         slice.function == frame.function && slice.file == frame.file;
}

}  // namespace

std::vector<NamedStat> SampleSlice::Stats() const {
  std::vector<NamedStat> stats;
  // A text that was cut short may begin in the middle of a character.
  const auto is_inside_character = [](char byte) { return (byte & 0xc0) == 0x80; };
  absl::string_view path = file;
  while (!path.empty() && is_inside_character(path.front())) path.remove_prefix(1);
  if (!path.empty()) {
    stats.push_back({kind == FrameKind::kNative ? "library" : "file", StatValue::Text(path)});
  }
  if (line > 0) stats.push_back({"line", StatValue::Int(line)});
  if (samples > 0) stats.push_back({stat::kSampleCount, StatValue::Uint(samples)});
  if (gil_holder != 0) stats.push_back({stat::kGilHolder, StatValue::Uint(gil_holder)});
  return stats;
}

void StackDepths::FramesOf(const StackTable& table, uint32_t stack,
                           std::vector<StackFrame>& frames) {
  if (depths_.empty()) {
    depths_.resize(table.nodes.size() + 1);
    for (uint32_t i = 1; i < depths_.size(); ++i) {
      const Depth& caller = depths_[table.CallerOf(i)];
      depths_[i] = {caller.frames + 1, caller.frames < kOuterFrames ? i : caller.outer};
    }
  }
  frames.clear();
  const Depth depth = depths_[stack];
  if (depth.frames > kOuterFrames + kInnerFrames + 1) {
    for (; frames.size() < kInnerFrames; stack = table.CallerOf(stack)) {
      frames.push_back(table.InnermostOf(stack));
    }
    frames.push_back({.kind = FrameKind::kUnknown, .function = "(more frames)"});
    stack = depth.outer;
  }
  for (; stack != 0; stack = table.CallerOf(stack)) frames.push_back(table.InnermostOf(stack));
  std::reverse(frames.begin(), frames.end());
}

SampleSlicer::Change SampleSlicer::Add(const Chunk& chunk, StackDepths& depths, const Row& row,
                                       int64_t start_ps, int64_t end_ps) {
  const std::optional<Sample> sample = ReadSample(chunk, row);
  // Rows overlap only in a damaged session.
  start_ps = std::max(start_ps, end_ps_);
  if (!sample || end_ps <= start_ps) return {};
  depths.FramesOf(chunk.stacks, sample->stack, frames_);
  for (StackFrame& frame : frames_) frame = WithShortTexts(frame);

  size_t kept = 0;
  if (start_ps - end_ps_ <= kMaxBridgedGapPs) {
    kept =
        std::mismatch(open_.begin(), open_.end(), frames_.begin(), frames_.end(), IsSliceOf).first -
        open_.begin();
  }
  EndFrom(kept);
  for (const StackFrame& frame : std::span(frames_).subspan(kept)) {
    open_.push_back({.name = FrameText(frame),
                     .start_ps = start_ps,
                     .kind = frame.kind,
                     .function = std::string(frame.function),
                     .file = std::string(frame.file),
                     .line = frame.line});
  }
  open_.push_back({.name = StateText(*sample),
                   .start_ps = start_ps,
                   .samples = std::max<uint64_t>(sample->count, 1),
                   .gil_holder = sample->gil_holder});
  end_ps_ = end_ps;
  return {ended_, std::span(open_).subspan(kept)};
}

std::span<const SampleSlice> SampleSlicer::Finish() {
  EndFrom(0);
  return ended_;
}

void SampleSlicer::EndFrom(size_t depth) {
  ended_.clear();
  for (SampleSlice& slice : std::span(open_).subspan(depth)) {
    ended_.emplace_back(std::move(slice)).end_ps = end_ps_;
  }
  open_.resize(depth);
}

// The brackets also keep XProf from reading a name with a colon as an operator's "name:type".
std::string FrameText(const StackFrame& frame) {
  if (frame.file.empty()) return ValidUtf8(frame.function);
  const absl::string_view file = frame.file.substr(frame.file.rfind('/') + 1);
  // Code that has no symbol is named after its library.
  const absl::string_view function = frame.function == file ? kUnnamedCode : frame.function;
  return ValidUtf8(frame.line > 0 ? absl::StrCat(function, " (", file, ":", frame.line, ")")
                                  : absl::StrCat(function, " (", file, ")"));
}

std::string StateText(const Sample& sample) {
  constexpr size_t kMaxCallBytes = 64;
  if (sample.system_call.empty()) return std::string(NameOf(sample.activity));
  return absl::StrCat(NameOf(sample.activity), " in ",
                      ValidUtf8(sample.system_call.substr(0, kMaxCallBytes)));
}

}  // namespace planetrace
