#include "client/tables/host_session.h"

#include <fcntl.h>

#include <utility>

#include "proto/base/status.h"
#include "proto/stream/chunk_prefetcher.h"
#include "proto/stream/host_time_base.h"
#include "proto/stream/stream_check.h"

namespace planetrace::tables {

// About half a million events. Each of Python's jobs has a process that keeps this much.
constexpr size_t kMaxKeptChunkBytes = 24 << 20;

HostSession::HostSession(const Session& session, int host_index) {
  const HostStream& original = session.stream(host_index);
  std::vector<FrameLocation> frames = original.frames;
  if (original.summary) frames.push_back(*original.summary);
  name_ = session.name();
  manifest_.set_start_ns(origin_ns_ = session.manifest().start_ns());
  manifest_.set_stop_ns(session.manifest().stop_ns());
  SetFrames(std::move(frames), *manifest_.add_hosts() = session.host(host_index),
            streams_.emplace_back(HostStream{original.path}));

  time_base_ = TimeBaseOf(record().clock(), origin_ns_);
  for (const FrameLocation& frame : stream(0).frames) {
    frames_by_process_[frame.header.process_id()].push_back(&frame);
  }
}

uint64_t HostSession::RowsOf(uint32_t process_id) const {
  const auto frames = frames_by_process_.find(process_id);
  if (frames == frames_by_process_.end()) return 0;
  uint64_t rows = 0;
  for (const FrameLocation* frame : frames->second) rows += frame->header.rows();
  return rows;
}

uint64_t HostSession::ForEachChunk(uint32_t process_id,
                                   absl::FunctionRef<void(const Chunk&)> visit) {
  const auto frames = frames_by_process_.find(process_id);
  if (frames == frames_by_process_.end()) return 0;
  const absl::StatusOr<File> file = File::Open(stream(0).path, O_RDONLY);
  if (!file.ok()) {
    Warn(MessageOf(file.status()));
    return 0;
  }
  if (std::exchange(kept_process_, process_id) != process_id) {
    kept_.clear();
    decoded_bytes_ = 0;
  }
  uint64_t events = 0;
  for (const FrameLocation* frame : frames->second) {
    if (const auto kept = kept_.find(frame); kept != kept_.end()) {
      visit(kept->second);
    } else if (absl::StatusOr<Chunk> chunk = ReadChunk(*file, *frame); chunk.ok()) {
      visit(*chunk);
      decoded_bytes_ += BytesOf(*chunk);
      if (decoded_bytes_ <= kMaxKeptChunkBytes) kept_.emplace(frame, *std::move(chunk));
    } else {
      Warn(DescribeDamage(*file, *frame, chunk.status()));
      continue;
    }
    events += frame->header.events();
  }
  return events;
}

TimeBase::PlacedRun HostSession::Place(const Run& run) {
  const TimeBase::PlacedRun placed = time_base_.Place(run);
  if (placed.rows.size() < run.rows.size()) {
    Warn(absl::StrCat("one timeline holds ", kTimelineNs / kDayNs, " days, so the later events of ",
                      record().name(), " are left out"));
  }
  return placed;
}

}  // namespace planetrace::tables
