#include "client/tables/host_session.h"

#include <fcntl.h>

#include "proto/base/status.h"
#include "proto/stream/host_time_base.h"
#include "proto/stream/stream_check.h"

namespace planetrace::tables {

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
  uint64_t events = 0;
  for (const FrameLocation* frame : frames->second) {
    const absl::StatusOr<Chunk> chunk = ReadChunk(*file, *frame);
    if (chunk.ok()) {
      events += frame->header.events();
      visit(*chunk);
    } else {
      Warn(DescribeDamage(*file, *frame, chunk.status()));
    }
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
