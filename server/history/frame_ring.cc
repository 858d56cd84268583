#include "server/history/frame_ring.h"

#include <algorithm>

#include "proto/xplane/sample.h"
#include "server/convert/slice.h"

namespace planetrace {

KeptFrame KeptFrame::Of(const Chunk& chunk, const std::string& frame, uint64_t events) {
  Span extent{kNeverNs, 0};
  for (const Run& run : chunk.runs) {
    for (const Row& row : run.rows) {
      const Span span = SpanOfRow(run.line, row);
      extent = {std::min(extent.start_ns, span.start_ns), std::max(extent.end_ns, span.end_ns)};
    }
  }
  return {extent, events, HoldsSamples(chunk) ? CountSamples(chunk) : 0,
          std::make_shared<const std::string>(frame)};
}

uint64_t FrameRing::CostOf(const KeptFrame& frame) {
  constexpr uint64_t kHeapOverheadBytes = 80;  // The string, its count, and malloc's headers.
  return sizeof frame + kHeapOverheadBytes + frame.bytes->capacity();
}

void FrameRing::Discount(Frames& of_process, const KeptFrame& frame) {
  of_process.bytes -= CostOf(frame);
  bytes_ -= CostOf(frame);
}

FrameRing::Frames& FrameRing::NextToShrink() {
  Frames* largest = &processes_.begin()->second;
  for (auto& [id, one] : processes_) {
    if (!one.frames.empty() && one.frames.front().extent.end_ns < expendable_before_ns_) return one;
    if (one.bytes > largest->bytes) largest = &one;
  }
  return *largest;
}

void FrameRing::SetExpendableBefore(int64_t time_ns) {
  const absl::MutexLock lock(&mutex_);
  expendable_before_ns_ = time_ns;
}

void FrameRing::Add(uint32_t process_id, KeptFrame frame) {
  const absl::MutexLock lock(&mutex_);
  Frames& own = processes_[process_id];
  own.bytes += CostOf(frame);
  bytes_ += CostOf(frame);
  own.frames.push_back(std::move(frame));
  while (bytes_ > max_bytes_) {
    Frames& shrunk = NextToShrink();
    shrunk.crowded_out_until_ns =
        std::max(shrunk.crowded_out_until_ns, shrunk.frames.front().extent.end_ns);
    Discount(shrunk, shrunk.frames.front());
    shrunk.frames.pop_front();
  }
}

void FrameRing::ForgetBefore(uint32_t process_id, int64_t time_ns, std::span<const Window> spared) {
  const absl::MutexLock lock(&mutex_);
  const auto found = processes_.find(process_id);
  if (found == processes_.end()) return;
  Frames& own = found->second;
  for (auto frame = own.frames.begin();
       frame != own.frames.end() && frame->extent.end_ns < time_ns;) {
    if (std::ranges::any_of(spared, [&](Window one) { return one.Overlaps(frame->extent); })) {
      ++frame;
    } else {
      Discount(own, *frame);
      frame = own.frames.erase(frame);
    }
  }
}

void FrameRing::Forget(uint32_t process_id) {
  const absl::MutexLock lock(&mutex_);
  if (const auto node = processes_.extract(process_id)) bytes_ -= node.mapped().bytes;
}

std::vector<KeptFrame> FrameRing::FramesIn(uint32_t process_id, Window window) const {
  const absl::MutexLock lock(&mutex_);
  std::vector<KeptFrame> result;
  const auto found = processes_.find(process_id);
  if (found == processes_.end()) return result;
  for (const KeptFrame& frame : found->second.frames) {
    if (window.Overlaps(frame.extent)) result.push_back(frame);
  }
  return result;
}

int64_t FrameRing::CrowdedOutUntilNs(uint32_t process_id) const {
  const absl::MutexLock lock(&mutex_);
  const auto found = processes_.find(process_id);
  return found == processes_.end() ? 0 : found->second.crowded_out_until_ns;
}

uint64_t FrameRing::bytes() const {
  const absl::MutexLock lock(&mutex_);
  return bytes_;
}

}  // namespace planetrace
