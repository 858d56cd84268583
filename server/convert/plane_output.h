// Where converters put their chunks. They know nothing of windows: a chunk holds all that the
// process wrote, and each subscriber later takes its own slice of it.
#pragma once

#include <optional>
#include <span>

#include "proto/xplane/chunk_builder.h"
#include "proto/xplane/cuts.h"
#include "server/convert/selection.h"
#include "server/convert/timeline.h"

namespace planetrace {

// A finished chunk, with what lets a subscriber take it whole without looking at each row.
struct ConvertedChunk {
  Chunk chunk;
  Span extent;      // From the earliest start to the latest end.
  Selection needs;  // Covers every row, and every name in the chunk's tables.
  // A kernel is labelled with the scopes around its launch, and so with different ones for
  // different subscribers. Device planes are therefore built once for each selection.
  std::optional<Selection> only_for;
};

// Something that the user is told the count of.
enum class Irregularity {
  kUnjoined,                // Delivered without the scopes of its launch.
  kUnidentifiedCollective,  // An NCCL kernel whose collective the plugin did not report.
  kWithoutDevice,           // Delivered on the host's plane.
  kOffClock,                // Dropped: its times fit no clock.
  kUnknownRecord,           // Dropped: the agent is newer than the daemon.
  kClockStep,               // CUPTI's clock has stepped.
  kTooManyOpen,  // Open scopes or ranges were cut, so a window that opens later lacks them.
  kTornSample,   // A stack changed while it was read, so its thread has no sample at that tick.
  kMissedTicks,  // The buffer had no room for samples, at one tick or several in a row.
};

class PlaneOutput {
 public:
  virtual ~PlaneOutput() = default;

  virtual void Deliver(ConvertedChunk converted) = 0;
  // It concerns the subscribers that cover `needs`, and whose window overlaps `span` if it is
  // known.
  virtual void Count(Irregularity kind, Selection needs, std::optional<Span> span) = 0;

  // The owner keeps these up to date between its calls to the converter.
  TickScale scale;
  int64_t now_ns = 0;
  int64_t collectives_since_ns = 0;  // When the agent began to write them.
};

// A ChunkBuilder whose rows are timed on the daemon's clock. A row holds picoseconds, which last
// for only a few weeks, so each chunk counts them from an anchor of its own: when it was begun.
class PlaneBuilder : public ChunkBuilder {
 public:
  static constexpr int64_t kLeftOut = -1;  // As a row's duration: it is not delivered.
  static constexpr int64_t kReachNs = int64_t{12} * 86'400'000 * kNsPerMs;

  PlaneBuilder(const PlaneOutput& output, absl::string_view plane_name, int64_t plane_id = 0)
      : ChunkBuilder(plane_name, plane_id), output_(output) {}

  // The first run of a chunk sets the anchor, so it must come before PsOf.
  uint32_t RunOf(int64_t line_id, LineKind kind);
  int64_t anchor_ns() const { return anchor_ns_; }
  int64_t PsOf(int64_t time_ns) const {
    const int64_t since_ns = time_ns - anchor_ns_;
    if (since_ns < -kReachNs || since_ns > kReachNs) [[unlikely]] {
      return (since_ns < 0 ? -kReachNs : kReachNs) * 1000;
    }
    return since_ns * 1000;
  }
  int64_t NsOf(int64_t ps) const { return anchor_ns_ + ps / 1000; }

  // Returns the row's index in its run.
  uint32_t Place(uint32_t run, Row row, Span span, Selection needs);
  // Gives a row that the builder holds more stats.
  void AddStats(Row& row, std::span<const NamedStat> more);
  void MarkCut(Row& row, absl::string_view why);

  ConvertedChunk Finish();

 private:
  const PlaneOutput& output_;
  int64_t anchor_ns_ = 0;
};

}  // namespace planetrace
