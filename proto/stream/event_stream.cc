#include "proto/stream/event_stream.h"

#include <fcntl.h>

#include <algorithm>

#include "proto/base/status.h"
#include "proto/clock/common_clock.h"
#include "proto/stream/chunk_prefetcher.h"
#include "proto/stream/host_time_base.h"
#include "proto/stream/stream_check.h"
#include "proto/xplane/vocabulary.h"

namespace planetrace {
namespace {

// A scope that spans many chunks is stored in the last of them, which is then needed long before
// the rest of its events. Past this much memory such chunks are set aside and decoded again.
constexpr size_t kMaxLoadedBytes = 128 << 20;

// The reader waits for its first chunks anyway, and a chunk has up to 65,536 rows.
constexpr uint64_t kMinRowsToDecodeAhead = 100'000;

}  // namespace

EventStream::EventStream(HostStreams& streams, int host_index, std::optional<uint32_t> process_id,
                         std::optional<int64_t> skipped_ns)
    : streams_(streams),
      host_(streams.host(host_index)),
      time_base_(TimeBaseOf(host_.clock(), streams.origin_ns() + skipped_ns.value_or(0))),
      warns_of_left_out_(!skipped_ns) {
  const HostStreams::HostStream& stream = streams.stream(host_index);
  if (stream.frames.empty()) return;
  absl::StatusOr<File> file = File::Open(stream.path, O_RDONLY);
  if (!file.ok()) {
    streams.Warn(MessageOf(file.status()));
    return;
  }
  file_ = *std::move(file);
  for (const FrameLocation& location : stream.frames) {
    const v1::FrameHeader& header = location.header;
    if (process_id && header.process_id() != *process_id) continue;
    const auto on_timeline = [&](int64_t host_ns) {
      return ToCommonNs(host_.clock(), host_ns) - streams.origin_ns() - skipped_ns.value_or(0);
    };
    int64_t start_ps = INT64_MIN + header.process_id();
    if (header.rows() > 0) {
      const int64_t start_ns = on_timeline(header.start_ns()) - 1;
      if (start_ns >= kTimelineNs) {
        NoteLeftOut();
        continue;
      }
      if (skipped_ns > 0 && on_timeline(header.end_ns()) < 0) continue;
      start_ps = std::max(start_ns, -2 * kTimelineNs) * 1000;
    }
    frames_.push_back({&location, start_ps});
    frames_.back().process_id = header.process_id();
  }
  std::stable_sort(frames_.begin(), frames_.end(),
                   [](const Frame& a, const Frame& b) { return a.start_ps < b.start_ps; });
  if (!frames_.empty()) progress_.emplace("Reading " + streams.name(), streams.StoredBytes());
  if (progress_) progress_->AdvanceTo(streams.CountRead(0));
}

void EventStream::NoteLeftOut() {
  if (!std::exchange(warns_of_left_out_, false)) return;
  streams_.Warn(absl::StrCat("one timeline holds ", kTimelineNs / kDayNs,
                             " days, so the later events of ", host_.name(),
                             " are left out: report --from reads them"));
}

void EventStream::Preview(absl::FunctionRef<void(const Track&, const Chunk&, const Run&)> visit) {
  // A reader that decodes ahead has a core to spare, which takes every other chunk.
  std::optional<ChunkPrefetcher> odd_chunks;
  if (prefetcher_ != nullptr) {
    std::vector<const FrameLocation*> odd;
    odd.reserve(frames_.size() / 2);
    for (size_t i = 1; i < frames_.size(); i += 2) odd.push_back(frames_[i].location);
    odd_chunks.emplace(file_, std::move(odd));
  }
  for (size_t i = 0; i < frames_.size(); ++i) {
    const Frame& frame = frames_[i];
    const absl::StatusOr<Chunk> chunk =
        odd_chunks && i % 2 == 1 ? odd_chunks->Take() : ReadChunk(file_, *frame.location);
    if (!chunk.ok()) continue;  // Next reports it.
    const Plane& plane = PlaneOf(frame.process_id, *chunk);
    for (const Run& run : chunk->runs) visit(TrackOf(plane, run.line), *chunk, run);
    progress_->Advance(0);
  }
  are_names_final_ = true;
}

void EventStream::DecodeAhead() {
  std::vector<const FrameLocation*> locations;
  locations.reserve(frames_.size());
  uint64_t rows = 0;
  for (const Frame& frame : frames_) {
    locations.push_back(frame.location);
    rows += frame.location->header.rows();
  }
  if (rows < kMinRowsToDecodeAhead) return;
  prefetcher_ = std::make_shared<ChunkPrefetcher>(file_, std::move(locations));
}

const Event* EventStream::Next() {
  if (is_first_taken_) Advance();
  if (heap_.empty()) return Refill();
  const Event& event = heap_[0].cursor->event;
  const bool is_ready = (event.start_ps | turn_mask_ps_) < next_open_ps_ && event.source != nullptr;
  return is_ready ? &event : Refill();
}

// Opens the frames that are due, and brings back the first event's chunk if it was set aside.
const Event* EventStream::Refill() {
  while (true) {
    while (next_frame_ < frames_.size() &&
           (heap_.empty() ||
            frames_[next_frame_].start_ps <= (heap_[0].cursor->event.start_ps | turn_mask_ps_))) {
      Open(frames_[next_frame_++]);
    }
    next_open_ps_ = next_frame_ < frames_.size() ? frames_[next_frame_].start_ps : INT64_MAX;
    is_first_taken_ = !heap_.empty();
    if (heap_.empty()) {
      progress_.reset();
      return nullptr;
    }
    if (heap_[0].cursor->event.source != nullptr || Load(*heap_[0].cursor->frame))
      return &heap_[0].cursor->event;
    PopCursor();
  }
}

void EventStream::ClearMemos() {
  for (Frame& frame : frames_) {
    if (frame.loaded != nullptr) frame.loaded->ResetMemos(frame.loaded->chunk);
  }
}

[[gnu::always_inline]] inline bool EventStream::Before(const HeapEntry& a, const HeapEntry& b) {
  if (a.turn != b.turn) [[likely]] {
    return a.turn < b.turn;
  }
  const Cursor& x = *a.cursor;
  const Cursor& y = *b.cursor;
  return std::tie(x.event.start_ps, y.event.duration_ps, x.frame, x.run) <
         std::tie(y.event.start_ps, x.event.duration_ps, y.frame, y.run);
}

[[gnu::always_inline]] inline EventStream::HeapEntry EventStream::ReadTimes(Cursor& cursor) const {
  Event& event = cursor.event;
  int64_t start_ps = cursor.line_ps + event.row->start_ps;
  int64_t duration_ps = event.row->duration_ps;
  if (time_base_.has_drift()) {
    const int64_t end_ps = time_base_.WithoutDrift(start_ps + duration_ps);
    start_ps = time_base_.WithoutDrift(start_ps);
    duration_ps = end_ps - start_ps;
  }
  event.start_ps = start_ps;
  event.duration_ps = duration_ps;
  if (turn_mask_ps_ == 0) return {start_ps, &cursor};
  return {(start_ps & ~turn_mask_ps_) | cursor.frame->process_id, &cursor};
}

// Unlike a pop and a push, this costs two comparisons when the same run goes on.
[[gnu::always_inline]] inline void EventStream::ReplaceFirst(HeapEntry entry) {
  HeapEntry* const heap = heap_.data();
  const size_t size = heap_.size();
  size_t at = 0;
  for (size_t child = 1; child < size; at = child, child = 2 * at + 1) {
    if (child + 1 < size && Before(heap[child + 1], heap[child])) ++child;
    if (!Before(heap[child], entry)) break;
    heap[at].turn = heap[child].turn;  // One wide load would wait for the two stores before it.
    heap[at].cursor = heap[child].cursor;
  }
  heap[at] = entry;
}

void EventStream::PopCursor() {
  Frame& frame = *heap_[0].cursor->frame;
  const HeapEntry last = heap_.back();
  heap_.pop_back();
  if (!heap_.empty()) ReplaceFirst(last);
  if (--frame.live_cursors > 0) return;
  frame.cursors = std::vector<Cursor>();
  Unload(frame);
}

[[gnu::always_inline]] inline void EventStream::Advance() {
  Cursor& first = *heap_[0].cursor;
  if (--first.rows_left == 0) return PopCursor();
  const Row* row = ++first.event.row;
  // The open chunks do not fit into the cache, and with many runs read in turn the processor does
  // not fetch ahead by itself.
  constexpr uint32_t kRowsAhead = 16;
  if (first.rows_left > kRowsAhead) {
    __builtin_prefetch(row + kRowsAhead);
    __builtin_prefetch(first.values + row[kRowsAhead / 2].values_at);
  }
  ReplaceFirst(ReadTimes(first));
}

void EventStream::Open(Frame& frame) {
  progress_->AdvanceTo(streams_.CountRead(frame.location->chunk_size));
  if (!Load(frame, /*is_first_time=*/true)) return;
  const std::vector<Run>& runs = frame.loaded->chunk.runs;
  frame.cursors.reserve(runs.size());  // The heap points into it.
  for (uint32_t i = 0; i < runs.size(); ++i) {
    const Track& track = TrackOf(*frame.loaded->plane, runs[i].line);
    const auto [rows, line_ps] = time_base_.Place(runs[i]);
    if (rows.size() < runs[i].rows.size()) NoteLeftOut();
    if (rows.empty()) continue;
    Cursor& cursor = frame.cursors.emplace_back(
        Cursor{.event = {.track = &track, .source = frame.loaded.get(), .row = rows.data()},
               .values = frame.loaded->chunk.values.data(),
               .line_ps = line_ps,
               .frame = &frame,
               .run = i,
               .rows_left = static_cast<uint32_t>(rows.size()),
               .end_row = static_cast<uint32_t>(rows.data() + rows.size() - runs[i].rows.data())});
    heap_.push_back(ReadTimes(cursor));
    std::push_heap(heap_.begin(), heap_.end(),
                   [](const HeapEntry& a, const HeapEntry& b) { return Before(b, a); });
    ++frame.live_cursors;
  }
  if (on_chunk_) on_chunk_(*frame.loaded);
  if (frame.live_cursors == 0) Unload(frame);
}

bool EventStream::Load(Frame& frame, bool is_first_time) {
  MakeRoom();
  absl::StatusOr<Chunk> chunk = is_first_time && prefetcher_ != nullptr
                                    ? prefetcher_->Take()
                                    : ReadChunk(file_, *frame.location);
  if (!chunk.ok()) {
    streams_.Warn(DescribeDamage(file_, *frame.location, chunk.status()));
    return false;
  }
  frame.loaded = std::make_unique<LoadedChunk>();
  frame.loaded->chunk = *std::move(chunk);
  frame.loaded->plane = &PlaneOf(frame.location->header.process_id(), frame.loaded->chunk);
  frame.loaded->ResetMemos(frame.loaded->chunk);
  frame.bytes = BytesOf(frame.loaded->chunk);
  loaded_bytes_ += frame.bytes;
  for (Cursor& cursor : frame.cursors) {
    const std::vector<Row>& rows = frame.loaded->chunk.runs[cursor.run].rows;
    cursor.event.source = frame.loaded.get();
    cursor.values = frame.loaded->chunk.values.data();
    cursor.event.row = rows.data() + cursor.end_row - cursor.rows_left;
  }
  return true;
}

void EventStream::Unload(Frame& frame) {
  loaded_bytes_ -= std::exchange(frame.bytes, 0);
  frame.loaded.reset();
  for (Cursor& cursor : frame.cursors) cursor.event.source = nullptr;
}

// Sets aside the chunks whose next event is furthest off.
void EventStream::MakeRoom() {
  if (loaded_bytes_ <= kMaxLoadedBytes) return;
  std::map<Frame*, int64_t> next_use;
  for (const auto& [turn, cursor] : heap_) {
    if (cursor->frame->loaded == nullptr) continue;
    int64_t& time_ps = next_use.try_emplace(cursor->frame, INT64_MAX).first->second;
    time_ps = std::min(time_ps, cursor->event.start_ps);
  }
  // The chunks around the present are all in use, and evicting one of them would only thrash.
  const size_t keep = 2 * planes_.size();
  while (loaded_bytes_ > kMaxLoadedBytes && next_use.size() > keep) {
    const auto furthest = std::max_element(next_use.begin(), next_use.end(),
                                           [](auto& a, auto& b) { return a.second < b.second; });
    Unload(*furthest->first);
    next_use.erase(furthest);
  }
}

const Plane& EventStream::PlaneOf(uint32_t process_id, const Chunk& chunk) {
  Plane*& plane = plane_by_key_[{process_id, chunk.plane_id, chunk.plane_name}];
  if (plane == nullptr) {
    plane = &planes_.emplace_back(
        Plane{static_cast<int>(planes_.size()), &host_, nullptr, chunk.plane_id, chunk.plane_name});
    for (const v1::Process& process : host_.processes()) {
      if (process.id() == process_id) plane->process = &process;
    }
  }
  for (const Stat& stat : chunk.plane_stats) {
    const NamedStat named = chunk.Resolve(stat);
    if (named.key == stat::kGpuUuid) plane->gpu_uuid = std::string(named.value.text);
  }
  return *plane;
}

const Track& EventStream::TrackOf(const Plane& plane, const LineInfo& line) {
  // Only the name tells apart imported lines that share an id.
  const bool is_imported = line.kind == LineKind::kImported;
  Track*& track = track_by_key_[{plane.index, line.id, line.kind, is_imported ? line.name : ""}];
  if (track == nullptr) {
    track = &tracks_.emplace_back(Track{static_cast<int>(tracks_.size()), &plane, line});
  }
  if (are_names_final_) return *track;
  if (!line.name.empty()) track->line.name = line.name;
  if (!line.display_name.empty()) track->line.display_name = line.display_name;
  return *track;
}

}  // namespace planetrace
