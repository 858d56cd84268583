#include "client/import/trace/staged_stream.h"

#include <algorithm>

namespace planetrace {

StagedStream::StagedStream(const TraceWindow& window, bool on_device) {
  StagedTrace& trace = *window.trace;
  for (const PlacedGroup& placed : window.groups) {
    if (placed.is_on_device != on_device) continue;
    const EventGroup& group = trace.groups[placed.index];
    Source& source = sources_.emplace_back(trace.events, placed.index + 1);
    source.shift_ps = (group.origin_ns - trace.origin_ns) * 1000;
    source.item.placed = &placed;
    source.item.group = &group;
    source.item.group_origin_ps = (group.origin_ns - OriginNs(trace)) * 1000;
    if (!source.Advance()) continue;
    heap_.push_back(&source);
    std::push_heap(heap_.begin(), heap_.end(), ComesLater);
  }
}

bool StagedStream::Source::Advance() {
  const Event* event = stream.Next();
  if (event == nullptr) return false;
  static_cast<Event&>(item) = *event;
  item.start_ps += shift_ps;
  return true;
}

bool StagedStream::ComesLater(const Source* a, const Source* b) {
  return a->item.start_ps != b->item.start_ps ? a->item.start_ps > b->item.start_ps
                                              : a->item.duration_ps < b->item.duration_ps;
}

const StagedStream::Item* StagedStream::Next() {
  if (current_ != nullptr && current_->Advance()) {
    if (heap_.empty() || !ComesLater(current_, heap_[0])) return &current_->item;
    heap_.push_back(current_);
    std::push_heap(heap_.begin(), heap_.end(), ComesLater);
  }
  current_ = nullptr;
  if (heap_.empty()) return nullptr;
  std::pop_heap(heap_.begin(), heap_.end(), ComesLater);
  current_ = heap_.back();
  heap_.pop_back();
  return &current_->item;
}

}  // namespace planetrace
