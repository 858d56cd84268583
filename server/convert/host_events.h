#pragma once

#include <cstdint>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/node_hash_map.h"
#include "server/convert/plane_output.h"
#include "server/convert/scope_history.h"
#include "server/convert/thread_names.h"
#include "server/convert/wide_record.h"
#include "tracer/abi/records.h"

namespace planetrace {

// The flow id under which a step hands work to launches on other threads.
constexpr uint64_t FlowOfStep(ScopeHistory::Context step) { return step | uint64_t{1} << 62; }

// Pairs one process's begins and ends into the rows of its host plane.
//
// A row is appended at its begin, which keeps each line sorted, and gets its duration at its end.
// Rows that are still open when a chunk is finished move on into the next one.
class HostEvents {
 public:
  struct OpenScope {
    uint32_t row;
    uint32_t depth;
  };
  struct Track {
    std::vector<OpenScope> open;
    uint32_t run = 0;
    uint32_t chunk_number = 0;  // `run` is valid in this chunk.
  };
  struct Thread {
    uint32_t id = 0;
    std::vector<Track> tracks;
  };

  HostEvents(const PlaneOutput& output, NameTable& names, ThreadNames& thread_names);

  Thread& ThreadOf(uint32_t writer, uint32_t thread_id);
  void EndThread(uint32_t writer, int64_t time_ps);

  // False if `head.value` is no name's id. These two are the daemon's hot path.
  bool Begin(Thread& thread, const abi::RecordHead& head, int64_t time_ps) {
    if (head.value >= rows_of_names_.size() || rows_of_names_[head.value].type == kNoType ||
        history_ != nullptr) [[unlikely]] {
      return BeginSlowly(thread, head, time_ps);
    }
    Open(thread, head, time_ps, rows_of_names_[head.value]);
    return true;
  }
  void End(Thread& thread, const abi::RecordHead& head, int64_t time_ps) {
    Track& track = TrackOf(thread, head.track);
    if (track.open.empty() || track.open.back().depth != head.depth || history_ != nullptr)
        [[unlikely]] {
      return End(thread, head, time_ps, {});
    }
    SetEnd(builder_.chunk().runs[track.run].rows[track.open.back().row], time_ps);
    track.open.pop_back();
  }

  void Begin(Thread& thread, const abi::RecordHead& head, int64_t time_ps, WideRecord& record);
  void End(Thread& thread, const abi::RecordHead& head, int64_t time_ps,
           std::span<const NamedStat> stats);
  void Gap(Thread& thread, const abi::RecordHead& head, int64_t time_ps);
  void Instant(Thread& thread, abi::Track track, int64_t time_ps, const WideRecord& record);
  void Collective(Thread& thread, const abi::RecordHead& head, const WideRecord& record);
  void Counter(int64_t time_ps, const WideRecord& record);
  void StartRange(Thread& thread, int64_t time_ps, const WideRecord& record);
  void EndRange(uint64_t id, int64_t time_ps);
  // The row stays on its line, where it will overlap the scope that was around it.
  void ScopeToRange(Thread& thread, const abi::RecordHead& head, int64_t time_ps, uint64_t id);

  // From now on scopes also go into `history`, starting with those that are open.
  void KeepHistory(ScopeHistory& history);

  bool IsFull() const { return builder_.IsFull(); }
  void Flush();
  // Cuts what is still open.
  void Finish(int64_t time_ps);

 private:
  static constexpr uint32_t kNoType = ~0U;
  struct RowTemplate {
    uint32_t type = kNoType;
    uint32_t shape = 0;
    uint32_t values_at = 0;
  };
  struct OpenRange {
    uint32_t run;
    uint32_t row;
  };

  static void SetEnd(Row& row, int64_t time_ps) {
    row.duration_ps = std::max<int64_t>(time_ps - row.start_ps, 0);
  }
  static Track& TrackOf(Thread& thread, abi::Track track) {
    const auto index = static_cast<size_t>(track);
    if (index >= thread.tracks.size()) [[unlikely]] {
      thread.tracks.resize(index + 1);
    }
    return thread.tracks[index];
  }
  Track& Open(Thread& thread, const abi::RecordHead& head, int64_t time_ps, RowTemplate row) {
    Track& track = TrackOf(thread, head.track);
    if (track.chunk_number != chunk_number_ ||
        (!track.open.empty() && track.open.back().depth >= head.depth)) [[unlikely]] {
      Gap(thread, head, time_ps);
      FindRun(thread, head.track);
    }
    // Filled in place: copying a row that was just written field by field stalls the processor.
    static constexpr Row kOpenRow{.duration_ps = PlaneOutput::kLeftOut};
    const uint32_t index = builder_.Append(track.run, kOpenRow);
    Row& open = RowOf(track.run, index);
    open.start_ps = time_ps;
    open.type = row.type;
    open.shape = row.shape;
    open.values_at = row.values_at;
    track.open.push_back({index, head.depth});
    return track;
  }

  bool BeginSlowly(Thread& thread, const abi::RecordHead& head, int64_t time_ps);
  uint32_t FindRun(Thread& thread, abi::Track track);
  Row& RowOf(uint32_t run, uint32_t row) { return builder_.chunk().runs[run].rows[row]; }
  void AddPoint(uint32_t run, int64_t time_ps, absl::string_view name,
                std::span<const NamedStat> stats);
  void Remember(const Thread& thread, abi::Track track, const OpenScope& open, bool is_step);
  void Cut(Row& row, int64_t time_ps, absl::string_view why);
  void CutFrom(Thread& thread, abi::Track track, uint32_t depth, int64_t time_ps,
               absl::string_view why);
  void CutThread(Thread& thread, int64_t time_ps, absl::string_view why);
  void CutRanges(int64_t time_ps, absl::string_view why);
  void DeliverClosedRows();

  const PlaneOutput& output_;
  NameTable& names_;
  ThreadNames& thread_names_;
  ScopeHistory* history_ = nullptr;
  ChunkBuilder builder_;
  uint32_t chunk_number_ = 1;
  size_t carried_rows_ = 0;
  std::vector<RowTemplate> rows_of_names_;
  absl::node_hash_map<uint32_t, Thread> threads_;
  absl::flat_hash_map<uint64_t, OpenRange> ranges_;
  absl::flat_hash_map<uint64_t, int64_t> early_range_ends_;  // Another thread's chunk came first.
  bool job_marks_steps_ = false;
  WideRecord named_;
  ScopeHistory::Scope remembered_;
};

}  // namespace planetrace
