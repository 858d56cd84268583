#pragma once

#include <deque>
#include <vector>

#include "client/import/trace/trace_layout.h"
#include "client/session/session.h"
#include "proto/stream/event_stream.h"

namespace planetrace {

// The host events or the device events of one window, by start, with parents before children.
class StagedStream {
 public:
  struct Item : Event {  // Its times count from StagedStream::OriginNs.
    const PlacedGroup* placed = nullptr;
    const EventGroup* group = nullptr;
    int64_t group_origin_ps = 0;
  };

  StagedStream(const TraceWindow& window, bool on_device);

  // In the trace's time.
  static int64_t OriginNs(const StagedTrace& trace) {
    return trace.origin_ns + trace.events.origin_ns();
  }

  // Null at the end. Valid until the next call.
  const Item* Next();

 private:
  struct Source {
    Source(Session& session, uint32_t process_id) : stream(session, 0, process_id) {}
    bool Advance();

    EventStream stream;
    int64_t shift_ps = 0;
    Item item;
  };

  static bool ComesLater(const Source* a, const Source* b);

  std::deque<Source> sources_;
  std::vector<Source*> heap_;
  Source* current_ = nullptr;  // Not in the heap.
};

}  // namespace planetrace
