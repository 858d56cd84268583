#include "proto/scan/sampled_stacks.h"

#include "absl/hash/hash.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "proto/base/text.h"
#include "proto/xplane/sample_slices.h"

namespace planetrace::report {
namespace {

constexpr StackId kOtherStacks = 1;
constexpr size_t kMaxStackTimes = 1 << 20;
constexpr size_t kMaxFrameTextBytes = 1024;

// A Python frame gets the name that its timed calls have.
std::string LabelOfFrame(const StackFrame& frame) {
  const absl::string_view function = frame.function.substr(0, kMaxFrameTextBytes);
  const absl::string_view file = frame.file.substr(0, kMaxFrameTextBytes);
  if (frame.kind == FrameKind::kPython) {
    return absl::StrCat(file, ":", frame.first_line, " ", function);
  }
  return FrameText({frame.kind, function, file});
}

}  // namespace

SampledTime& EntryOf(StackTimes& times, StackAndState key) {
  if (times.size() >= kMaxStackTimes && !times.contains(key)) key = {kOtherStacks, key.activity};
  return times[key];
}

SampledStacks::SampledStacks() : frames_{{}, {.name = kOtherNames}} {}

StackId SampledStacks::Push(StackId caller, const StackFrame& frame, Names& names) {
  return Push(caller, names.LabelOf(names.Intern(ValidUtf8(LabelOfFrame(frame)))), frame.line,
              frame.kind != FrameKind::kPython);
}

StackId SampledStacks::Push(StackId caller, NameId name, int32_t line, bool is_native) {
  const std::tuple key(caller, name, line);
  if (const auto found = ids_.find(key); found != ids_.end()) return found->second;
  if (frames_.size() >= (is_native ? RoomForNative(kMaxFrames) : kMaxFrames)) {
    overflowed_ = true;
    return caller == kNoStack ? kOtherStacks : caller;
  }
  const Frame& outer = frames_[caller];
  uint64_t functions = outer.functions;
  if (!is_native || !outer.has_python) {
    functions = absl::HashOf(is_native || outer.has_python ? functions : 0, name);
  }
  frames_.push_back({caller, name, line, is_native, outer.has_python || !is_native, functions});
  return ids_[key] = size() - 1;
}

std::vector<StackId> SampledStacks::MergeStacks(const SampledStacks& other,
                                                const std::vector<NameId>& names) {
  std::vector<StackId> ids = {kNoStack, kOtherStacks};
  ids.reserve(other.size());
  while (ids.size() < other.size()) {
    const Frame& frame = other[ids.size()];
    ids.push_back(Push(ids[frame.caller], names[frame.name], frame.line, frame.is_native));
  }
  overflowed_ = overflowed_ || other.overflowed_;
  return ids;
}

// Fills the cache from the innermost frame that has it, without recursion.
template <typename Extend>
NodeId SampledStacks::Resolve(StackId stack, NodeId Frame::*cache, Extend extend) {
  std::vector<StackId> missing;
  for (StackId at = stack; at != kNoStack && frames_[at].*cache == kRoot; at = frames_[at].caller) {
    missing.push_back(at);
  }
  for (auto at = missing.rbegin(); at != missing.rend(); ++at) {
    Frame& frame = frames_[*at];
    frame.*cache = extend(frames_[frame.caller], frame);
  }
  return frames_[stack].*cache;
}

NodeId SampledStacks::ChildOf(NodeId parent, const Frame& frame, Tree& code) {
  if (!frame.is_native) return code.Child(parent, frame.name);
  if (code.HasRoomFor(parent, Kind::kNative)) {
    return code.Child(parent, frame.name, Kind::kNative);
  }
  const NodeId known = code.Find(parent, frame.name, Kind::kNative);
  overflowed_ = overflowed_ || known == kRoot;
  return known == kRoot ? parent : known;
}

NodeId SampledStacks::NodeOf(StackId stack, Tree& code) {
  return Resolve(stack, &Frame::node, [&](const Frame& caller, const Frame& frame) {
    return ChildOf(caller.node, frame, code);
  });
}

NodeId SampledStacks::ComparedNodeOf(StackId stack, Tree& code) {
  return Resolve(stack, &Frame::compared_node, [&](const Frame& caller, const Frame& frame) {
    if (frame.is_native && caller.has_python) return caller.compared_node;
    return ChildOf(frame.is_native || caller.has_python ? caller.compared_node : kRoot, frame,
                   code);
  });
}

void SampledStacks::Add(const StackTimes& thread_times, Tree& code) {
  for (const auto& [key, time] : thread_times) {
    SampledTime& sum = EntryOf(times_, key);
    sum.ns += time.ns;
    sum.timed_ns += time.timed_ns;
    sum.samples += time.samples;
    if (time.untimed_ns() <= 0) continue;
    const NodeId node = NodeOf(key.stack, code);
    if (node >= self_ns_.size()) self_ns_.resize(code.size());
    self_ns_[node] += time.untimed_ns();
  }
}

NativeName SplitNativeName(absl::string_view name) {
  const size_t bracket = name.rfind(" (");
  if (bracket == absl::string_view::npos || name.back() != ')') return {name, ""};
  return {name.substr(0, bracket), name.substr(bracket + 2, name.size() - bracket - 3)};
}

bool IsRuntimeLibrary(absl::string_view library) {
  constexpr absl::string_view kPrefixes[] = {"libc.",      "libc-",   "libpthread", "libstdc++",
                                             "libc++",     "libgcc",  "ld-",        "[vdso",
                                             "linux-vdso", "python3", "libpython"};
  return library.empty() || library == "python" ||
         std::any_of(std::begin(kPrefixes), std::end(kPrefixes),
                     [&](auto prefix) { return absl::StartsWith(library, prefix); });
}

}  // namespace planetrace::report
