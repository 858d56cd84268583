#pragma once

#include <string>
#include <vector>

#include "client/export/output_file.h"
#include "proto/perfetto.pb.h"
#include "proto/xplane/chunk.h"
#include "proto/xplane/string_interner.h"

namespace planetrace {

// Streams Perfetto's packets, with every name and text interned. Times are in nanoseconds.
class PerfettoWriter {
 public:
  // Time 0 is `origin_ns` after 1970.
  PerfettoWriter(OutputFile& output, int64_t origin_ns);

  // Gives the track a new uuid unless it has one, and returns it.
  uint64_t Describe(perfetto::TrackDescriptor track);

  // Starts the event that the following calls add to, up to Emit.
  perfetto::TrackEvent& NewEvent(absl::string_view name, absl::string_view category);
  // `ids` has a word for each of the chunk's strings, in which their interned ids are cached. The
  // words must start as 0, and be set to 0 again whenever generation() changes.
  void AddStat(const Chunk& chunk, const Stat& stat, std::vector<uint64_t>& ids);
  // The slow way, for a stat that is in no chunk. It must be a text or an integer.
  void AddStat(const NamedStat& stat);
  void Emit(uint64_t track, int64_t time_ns, perfetto::TrackEvent::Type type);

  void EndSlice(uint64_t track, int64_t time_ns);
  void Sample(uint64_t track, int64_t time_ns, const StatValue& value);

  void Flush();

  // It changes when the interned texts are too many, and NewEvent starts over.
  uint64_t generation() const { return generation_; }

 private:
  using Entries = google::protobuf::RepeatedPtrField<perfetto::InternedData::Entry>;
  enum Table { kCategories, kNames, kKeys, kValues, kTableCount };

  uint64_t Intern(Table table, absl::string_view text);
  void WriteEvent(perfetto::Trace& trace, uint64_t track, int64_t time_ns,
                  perfetto::TrackEvent::Type type);
  void Write(perfetto::Trace& trace);

  OutputFile& output_;
  std::string buffer_;
  // Used again and again, so that an event allocates nothing.
  perfetto::Trace event_;
  perfetto::Trace bare_event_;
  StringInterner tables_[kTableCount];
  uint64_t generation_ = 0;
  uint64_t last_uuid_ = 0;
};

}  // namespace planetrace
