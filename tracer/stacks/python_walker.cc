#include "tracer/stacks/python_walker.h"

#include <algorithm>
#include <bit>

namespace planetrace::stacks {
namespace {

using FrameStatus = FrameHeader::Status;

constexpr int kTriesForEachTop = 6;
constexpr int kExactTries = 2 * kTriesForEachTop;
constexpr int kWalkTries = kExactTries + 16;

}  // namespace

bool PythonWalker::Walk(const PythonThreads::State& state) {
  ThreadStateCopy copy(layout_);
  uintptr_t top = 0;
  int tries_without_top = 0;
  outermost_doubt_ = inner_doubt_ = {};
  for (int tries = 0; tries < kWalkTries; ++tries) {
    count_ = 0;
    lacks_outer_frames_ = false;
    if (!copy.Read(memory_, state.address) || copy.serial() != state.serial ||
        copy.interpreter() != state.interpreter) {
      return true;
    }
    may_drop_inner_frames_ = tries >= kExactTries;
    if (top == 0 || tries % kTriesForEachTop == 0 || may_drop_inner_frames_) {
      top = TopFrameOf(memory_, layout_, copy);
    }
    if (top == 0) {
      // A C frame is on the thread's own stack, and may have been overwritten before it was read.
      if (layout_.thread.c_frame == 0 || ++tries_without_top == kTriesForEachTop) return true;
      continue;
    }
    BeginTry(copy);
    if (FollowCallers(top) && CheckCalls() && FindRunningFrame()) return true;
  }
  return false;
}

void PythonWalker::BeginTry(const ThreadStateCopy& state) {
  constexpr int kWord = sizeof(uintptr_t);
  constexpr size_t kRoomForNewFrames = 2048;
  has_snapshot_ = false;
  pages_read_ = 0;
  snapshot_window_ = {};
  if (layout_.thread.data_stack == 0) return;
  const uintptr_t chunk = state.At(layout_.thread.data_stack);
  const uintptr_t used_end = state.At(layout_.thread.data_stack + kWord);
  const uintptr_t limit = state.At(layout_.thread.data_stack + 2 * kWord);
  if (chunk == 0 || used_end < chunk || limit < used_end) return;
  const uintptr_t end = used_end + std::min(kRoomForNewFrames, limit - used_end);
  const size_t size = std::min(end - chunk, kMostSnapshotBytes);
  snapshot_window_ = {end - size, size};
}

bool PythonWalker::ReadThenRecheckCallee(const Window& window, char* to) {
  if (count_ == 0) return memory_.Read(window.start, to, window.size);
  Frame& callee = frames_[count_ - 1];
  char copy[PythonLayout::kMostFrameBytes];
  const ProcessMemory::Piece pieces[] = {{window.start, to, window.size},
                                         {callee.address, copy, FrameHeader::Bytes(layout_)}};
  if (!memory_.ReadAll(pieces)) return false;
  const FrameHeader& before = callee.header;
  const FrameHeader now = FrameHeader::Decode(layout_, copy);
  const bool is_under_way = now.status == FrameStatus::kRunning ||
                            now.status == FrameStatus::kUnknown ||
                            (now.status == before.status && now.instruction == before.instruction);
  if (now.code != before.code || now.caller != before.caller || !is_under_way) {
    callee.has_moved = true;
  }
  // The snapshot may yet show who called a frame that is in it.
  return !callee.has_moved || callee.is_in_snapshot || may_drop_inner_frames_;
}

// A frame does not change while it has a callee, so what was read for an inner frame still holds
// for the outer ones.
const char* PythonWalker::Fetch(uintptr_t address) {
  const size_t bytes = FrameHeader::Bytes(layout_);
  if (address % alignof(uintptr_t) != 0) return nullptr;
  if (snapshot_window_.Holds(address, bytes)) {
    has_snapshot_ = has_snapshot_ || ReadThenRecheckCallee(snapshot_window_, snapshot_);
    return has_snapshot_ ? snapshot_ + (address - snapshot_window_.start) : nullptr;
  }
  for (size_t i = 0; i < std::min(pages_read_, std::size(pages_)); ++i) {
    const Window& window = page_windows_[i];
    if (window.Holds(address, bytes)) return pages_[i] + (address - window.start);
  }
  const size_t slot = pages_read_++ % std::size(pages_);
  const size_t offset = address % kPageBytes;
  page_windows_[slot] = {address - offset, std::max(kPageBytes, offset + bytes)};
  return ReadThenRecheckCallee(page_windows_[slot], pages_[slot]) ? pages_[slot] + offset : nullptr;
}

bool PythonWalker::FollowCallers(uintptr_t top) {
  constexpr size_t kMostSteps = 2 * abi::kMaxPythonFrames + 4;  // A marker under each frame.
  // Frames that were reused between two reads can form a loop, which Brent's method finds.
  uintptr_t landmark = 0;
  size_t steps = 0;
  for (uintptr_t address = top; address != 0 && !lacks_outer_frames_;) {
    if (address == landmark || ++steps > kMostSteps) return false;
    if (std::has_single_bit(steps)) landmark = address;
    const char* copy = Fetch(address);
    if (copy == nullptr) return false;
    const Frame frame = {
        .address = address,
        .header = FrameHeader::Decode(layout_, copy),
        .offset = 0,
        .function = 0,
        .is_in_snapshot = snapshot_window_.Holds(address, FrameHeader::Bytes(layout_)),
        .has_moved = false};
    address = frame.header.caller;
    if (frame.header.is_marker) {
      if (frame.is_in_snapshot) return false;
      if (count_ > 0) frames_[count_ - 1].header.is_entry = true;
    } else if (frame.header.status == FrameStatus::kOffStack && !inner_doubt_.IsLasting(frame)) {
      if (!may_drop_inner_frames_ || address == 0) return false;
      count_ = 0;
    } else if (count_ == std::size(frames_)) {
      lacks_outer_frames_ = true;
    } else {
      frames_[count_++] = frame;
    }
  }
  // In 3.10, the last of the frames that are kept for reuse has no caller either.
  if (layout_.thread.data_stack == 0 && count_ > 0 && !lacks_outer_frames_) {
    ReadThenRecheckCallee(Window{}, nullptr);
    if (frames_[count_ - 1].has_moved) return false;
  }
  std::reverse(frames_, frames_ + count_);
  if (count_ == 0 || lacks_outer_frames_) return true;
  // A chain also ends at a generator that has been suspended since, or at a marker that has been
  // overwritten. A real one ends at the first frame of the data stack's first chunk, which is
  // mapped at the start of a page, unless native code began with a generator.
  constexpr uintptr_t kFirstFrameInChunk = 32;
  const uintptr_t outermost = frames_[0].address;
  return layout_.thread.data_stack == 0 || outermost % kPageBytes == kFirstFrameInChunk ||
         outermost_doubt_.IsLasting(outermost, 0);
}

bool PythonWalker::Identify(Frame& frame) {
  const FrameHeader& header = frame.header;
  const int instructions_at = layout_.code.instructions;
  const auto offset = static_cast<intptr_t>(
      header.instruction - (instructions_at == 0 ? 0 : header.code + instructions_at));
  constexpr intptr_t kBeforeFirstInstruction = -2;
  if (offset < kBeforeFirstInstruction || offset > INT32_MAX) return false;
  const auto fits = [&](std::optional<uint16_t> id) {
    return id && (instructions_at == 0 || offset < functions_.HeaderOf(*id).instruction_bytes);
  };
  std::optional<uint16_t> id = functions_.Guess(header.code);
  if (id && !fits(id)) id = functions_.Find(header.code);
  if (!fits(id)) return false;
  frame.offset = static_cast<int32_t>(offset);
  frame.function = *id;
  return true;
}

uintptr_t PythonWalker::EndOf(const Frame& frame) const {
  return frame.address + functions_.HeaderOf(frame.function).frame_bytes;
}

// Goes from the outermost frame inwards, and takes off the frames that are no longer on the stack.
bool PythonWalker::CheckCalls() {
  if (count_ > 0 && !Identify(frames_[0])) return false;
  for (size_t i = 1; i < count_; ++i) {
    const Frame& caller = frames_[i - 1];
    Frame& callee = frames_[i];
    const bool is_frame = Identify(callee);
    const bool are_in_snapshot = caller.is_in_snapshot && callee.is_in_snapshot;
    const bool are_neighbours = are_in_snapshot && callee.address == EndOf(caller);
    const bool is_direct_call = !callee.header.is_entry;
    const bool caller_has_resumed = is_direct_call && caller.header.status == FrameStatus::kRunning;
    if (are_in_snapshot && is_direct_call) {
      if (!is_frame || !are_neighbours || caller_has_resumed) count_ = i;
    } else if (!is_frame || (callee.has_moved && !are_neighbours) ||
               // An exception that is thrown into a generator which delegates looks the same.
               (caller_has_resumed && !inner_doubt_.IsLasting(callee))) {
      if (!may_drop_inner_frames_) return false;
      count_ = i;
    }
  }
  return true;
}

// Adds the direct calls that the snapshot shows beyond the top frame.
bool PythonWalker::FindRunningFrame() {
  if (count_ == 0) return true;
  const size_t count_before = count_;
  while (count_ < std::size(frames_)) {
    const Frame& caller = frames_[count_ - 1];
    const uintptr_t address = EndOf(caller);
    if (!caller.is_in_snapshot || caller.header.status == FrameStatus::kRunning ||
        !snapshot_window_.Holds(address, FrameHeader::Bytes(layout_))) {
      break;
    }
    Frame& callee = frames_[count_] = {};
    callee.address = address;
    callee.header = FrameHeader::Decode(layout_, snapshot_ + (address - snapshot_window_.start));
    callee.is_in_snapshot = true;
    if (callee.header.caller != caller.address || callee.header.is_entry || !Identify(callee))
      break;
    ++count_;
  }
  if (frames_[count_ - 1].header.status != FrameStatus::kNotRunning) return true;
  // The thread is between two frames, and some of these may have returned long ago. It stays there
  // while it frees a frame's variables, or is in a native tracing function.
  count_ = count_before;
  return inner_doubt_.IsLasting(frames_[count_ - 1]);
}

bool PythonWalker::Doubt::IsLasting(uintptr_t frame_address, uintptr_t frame_instruction) {
  const bool is_same = frame_address == address && frame_instruction == instruction;
  // A frame that has returned does not change either, so it must have been reached from three
  // readings of the top.
  if (tries == kExactTries) return is_same;
  *this = {frame_address, frame_instruction, is_same ? tries + 1 : 1};
  return false;
}

}  // namespace planetrace::stacks
