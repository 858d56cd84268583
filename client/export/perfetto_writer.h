#pragma once

#include <string>
#include <vector>

#include "client/export/output_file.h"
#include "proto/perfetto.pb.h"
#include "proto/stream/event_stream.h"
#include "proto/xplane/string_interner.h"

namespace planetrace {

// Streams Perfetto's packets, with every name and text interned. Times are in nanoseconds.
// Events are serialized here, since the generated classes are several times slower.
class PerfettoWriter {
 public:
  // The interned name and category of an event. Neither is 0.
  struct Label {
    uint32_t name = 0;
    uint32_t category = 0;
  };

  // Time 0 is `origin_ns` after 1970.
  PerfettoWriter(OutputFile& output, int64_t origin_ns);

  // Gives the track a new uuid unless it has one, and returns it.
  uint64_t Describe(perfetto::TrackDescriptor track);

  // Forgets the interned texts if they are too many. If it returns true, all labels are void, and
  // so are the chunks' memos. Call it between events.
  bool StartOverIfFull() {
    if (interned_bytes_ <= kMaxInternedBytes) return false;
    StartOver();
    return true;
  }

  // These add to the next event, which Emit writes.
  Label LabelOf(absl::string_view name, absl::string_view category);
  // It caches interned ids in the string memos of the event's chunk.
  void AddStats(const Event& event);
  // The slow way, for a stat that is in no chunk. It must be a text or an integer.
  void AddStat(const NamedStat& stat);
  void StartFlow(uint64_t id);
  void EndFlow(uint64_t id);
  void Emit(Label label, uint64_t track, int64_t time_ns, perfetto::TrackEvent::Type type);

  // These two are for between events.
  void EndSlice(uint64_t track, int64_t time_ns);
  void Sample(uint64_t track, int64_t time_ns, const StatValue& value);

 private:
  using Entries = google::protobuf::RepeatedPtrField<perfetto::InternedData::Entry>;
  enum Table { kCategories, kNames, kKeys, kValues, kTableCount };
  static constexpr size_t kMaxInternedBytes = 32 << 20;

  void StartOver();
  uint32_t Intern(Table table, absl::string_view text);
  char* RoomInEvent(size_t size);
  void Write(perfetto::Trace& trace);

  OutputFile& output_;
  std::vector<char> event_;  // Its first `event_size_` bytes are the next event's fields so far.
  size_t event_size_ = 0;
  StringInterner tables_[kTableCount];
  size_t interned_bytes_ = 0;
  perfetto::Trace new_texts_;  // Those that were interned since the last event.
  uint64_t last_uuid_ = 0;
};

}  // namespace planetrace
