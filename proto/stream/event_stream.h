#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "absl/functional/function_ref.h"
#include "proto/stream/host_streams.h"
#include "proto/stream/progress.h"
#include "proto/xplane/chunk.h"
#include "proto/xplane/chunk_memos.h"
#include "proto/xplane/sample_slices.h"
#include "proto/xplane/time_base.h"

namespace planetrace {

class ChunkPrefetcher;

// One plane of one process. Each process has its own, also for a GPU that it shares.
struct Plane {
  int index = 0;  // In its stream, counted from 0.
  const v1::Host* host = nullptr;
  const v1::Process* process = nullptr;  // Null for what belongs to the host as a whole.
  int64_t id = 0;
  std::string name;
  std::string gpu_uuid;
};

// One line of one plane. A thread may be renamed while it is read, and its last name is kept.
// Its timestamp is that of one chunk only: use Event::start_ps.
struct Track {
  int index = 0;  // In its stream, counted from 0.
  const Plane* plane = nullptr;
  LineInfo line;
};

// Its memos are for the stream's reader. They are 0 again whenever the chunk is decoded anew.
struct LoadedChunk : ChunkMemos {
  Chunk chunk;
  const Plane* plane = nullptr;
  StackDepths stack_depths;
  std::vector<uint32_t> stack_memo;  // A word for each stack, once the reader has sized it.
};

// Valid until the next call of EventStream::Next.
struct Event {
  int64_t start_ps = 0;  // From the start of the stream's timeline, on the common clock.
  int64_t duration_ps = 0;
  const Track* track = nullptr;
  LoadedChunk* source = nullptr;
  const Row* row = nullptr;

  int64_t end_ps() const { return start_ps + duration_ps; }
  const EventType& type() const { return source->chunk.types[row->type]; }
  const std::string& name() const { return type().name; }
  std::optional<StatValue> FindStat(absl::string_view key) const {
    return source->chunk.FindStat(*row, key);
  }
  template <typename Visitor>
  void ForEachStat(Visitor&& visit) const {
    source->chunk.ForEachStat(*row, visit);
  }
};

// The events of one host, or of one of its processes, by start, with parents before children.
// Memory stays bounded. A chunk that cannot be read is passed over with HostStreams::Warn.
class EventStream {
 public:
  // A stream has one timeline, of kTimelineNs. It begins at HostStreams::origin_ns, and if the
  // session is longer than that, a warning says that the rest is left out. A caller that gives
  // `skipped_ns` begins the timeline that much later, and tells the user itself what is left out.
  EventStream(HostStreams& streams, int host_index,
              std::optional<uint32_t> process_id = std::nullopt,
              std::optional<int64_t> skipped_ns = std::nullopt);
  EventStream(const EventStream&) = delete;
  EventStream& operator=(const EventStream&) = delete;

  // Called once for each chunk, before its first event. Chunks with no events come first of all.
  void OnChunk(std::function<void(LoadedChunk&)> callback) { on_chunk_ = std::move(callback); }

  // For a reader that needs the order only within each process. Processes then take turns of 4 ms,
  // which is faster, since fewer chunks are in the cache at once. Call it before Next.
  void TakeTurns() { turn_mask_ps_ = (int64_t{1} << 32) - 1; }

  // Decodes on a second thread, for about 50 MiB more memory, if there are enough events to pay for
  // starting one. Call it before Next.
  void DecodeAhead();

  // Decodes everything one more time, for a writer that cannot go back. `visit` sees each run of
  // events, in no order of time, and tracks have their best names from then on. Call it before
  // Next.
  void Preview(absl::FunctionRef<void(const Track&, const Chunk&, const Run&)> visit);

  // Returns null at the end.
  const Event* Next();

  void ClearMemos();

  // What puts the rows of its chunks on its timeline.
  const TimeBase& time_base() const { return time_base_; }

  // Those met so far, lines with no events included.
  const std::deque<Plane>& planes() const { return planes_; }
  const std::deque<Track>& tracks() const { return tracks_; }

 private:
  struct Frame;
  // Points at the next event of one run. The cursors of all open chunks are merged through a heap.
  struct Cursor {
    Event event;                       // It has no source while its chunk is set aside.
    const uint64_t* values = nullptr;  // Of its chunk.
    int64_t line_ps = 0;
    Frame* frame = nullptr;
    uint32_t run = 0;
    uint32_t rows_left = 0;
    uint32_t end_row = 0;  // The index in its run after its last row on the timeline.
  };
  // The heap compares mostly by `turn` alone. It is the event's start, or after TakeTurns the
  // 4 ms that hold this and then the process.
  struct HeapEntry {
    int64_t turn = 0;
    Cursor* cursor = nullptr;
  };
  // One stored chunk. Past the limit on memory it is set aside, which means that it is freed and
  // decoded again when its next event is due.
  struct Frame {
    const FrameLocation* location = nullptr;
    int64_t start_ps = 0;
    std::unique_ptr<LoadedChunk> loaded;  // Null until it is needed, and while set aside.
    std::vector<Cursor> cursors;
    size_t bytes = 0;
    size_t live_cursors = 0;
    uint32_t process_id = 0;
  };

  static bool Before(const HeapEntry& a, const HeapEntry& b);
  void NoteLeftOut();
  HeapEntry ReadTimes(Cursor& cursor) const;
  void ReplaceFirst(HeapEntry entry);
  void PopCursor();
  void Advance();
  const Event* Refill();
  void Open(Frame& frame);
  bool Load(Frame& frame, bool is_first_time = false);
  void Unload(Frame& frame);
  void MakeRoom();
  const Plane& PlaneOf(uint32_t process_id, const Chunk& chunk);
  const Track& TrackOf(const Plane& plane, const LineInfo& line);

  HostStreams& streams_;
  const v1::Host& host_;
  File file_;
  std::optional<Progress> progress_;  // Of the whole session, while this stream has more to read.
  bool are_names_final_ = false;
  TimeBase time_base_;
  bool warns_of_left_out_;
  int64_t turn_mask_ps_ = 0;
  std::shared_ptr<ChunkPrefetcher> prefetcher_;
  std::vector<Frame> frames_;
  size_t next_frame_ = 0;
  size_t loaded_bytes_ = 0;
  std::vector<HeapEntry> heap_;
  bool is_first_taken_ = false;       // The event of heap_[0] has been handed out.
  int64_t next_open_ps_ = INT64_MIN;  // When the next frame is due.
  std::function<void(LoadedChunk&)> on_chunk_;
  std::deque<Plane> planes_;
  std::deque<Track> tracks_;
  std::map<std::tuple<uint32_t, int64_t, std::string>, Plane*> plane_by_key_;
  std::map<std::tuple<int, int64_t, LineKind, std::string>, Track*> track_by_key_;
};

}  // namespace planetrace
