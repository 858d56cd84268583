#pragma once

#include <cstdint>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/node_hash_map.h"
#include "absl/functional/function_ref.h"
#include "server/convert/plane_output.h"
#include "server/convert/scope_history.h"
#include "server/convert/step_precedence.h"
#include "server/convert/thread_names.h"
#include "server/convert/wide_record.h"
#include "tracer/abi/records.h"

namespace planetrace {

// XProf links a step to launches on other threads by a flow. This is the id of that flow.
constexpr uint64_t FlowOfStep(ScopeHistory::Context step) { return step | uint64_t{1} << 62; }

// Pairs one process's begin and end records into the rows of its host plane.
//
// A row is appended at its begin, which keeps each line sorted, and gets its duration at its end.
// Only rows that have ended are delivered. Those that are still open when a chunk is finished are
// copied into the next one, and OpenEvents shows them at any time.
//
// Each record says how deep its scope is. That is how ends find their begins after a drop: a
// scope that is still open when one at its depth or above begins or ends has lost its own end.
class HostEvents {
 public:
  struct OpenScope {
    uint32_t row;  // In its track's run.
    uint32_t depth;
  };
  // One thread's scopes from one source, which nest.
  struct Track {
    std::vector<OpenScope> open;  // Outermost first.
    uint32_t run = 0;
    uint32_t chunk_number = 0;  // `run` was looked up while this chunk was being built.
    uint16_t tracers = 0;       // What its rows need: see Selection.
  };
  struct Thread {
    uint32_t id = 0;
    std::vector<Track> tracks;
  };
  struct RangeEnd {
    enum class Kind : uint8_t {
      kFinished,
      kUntimed,  // It ended at some unknown time before, so its row gets no duration.
      kAborted,
    };
    int64_t time_ns;
    Kind kind = Kind::kFinished;
  };

  HostEvents(PlaneOutput& output, NameTable& names, const ThreadNames& thread_names);

  Thread& ThreadOf(uint32_t writer, uint32_t thread_id);
  void EndThread(uint32_t writer, int64_t time_ns);

  // These two take the short records, and are the daemon's hot path. Begin is false if the record
  // holds no name's id.
  bool Begin(Thread& thread, const abi::RecordHead& head, int64_t time_ns) {
    const uint32_t name = head.value & abi::kNameIdMask;
    if (name >= rows_of_names_.size() || rows_of_names_[name].type == kNoType ||
        history_ != nullptr) [[unlikely]] {
      return BeginSlowly(thread, head, time_ns);
    }
    Open(thread, head, time_ns, rows_of_names_[name], head.value >> abi::kShortLevelShift);
    return true;
  }
  void End(Thread& thread, const abi::RecordHead& head, int64_t time_ns) {
    Track& track = TrackOf(thread, head.track);
    if (track.open.empty() || track.open.back().depth != head.depth || history_ != nullptr)
        [[unlikely]] {
      return End(thread, head, time_ns, {});
    }
    SetEnd(RowOf(track.run, track.open.back().row), time_ns);
    track.open.pop_back();
  }

  void Begin(Thread& thread, const abi::RecordHead& head, int64_t time_ns, WideRecord& record);
  void End(Thread& thread, const abi::RecordHead& head, int64_t time_ns,
           std::span<const NamedStat> stats);
  // The track's scopes from the record's depth up have lost their ends.
  __attribute__((noinline)) void Gap(Thread& thread, const abi::RecordHead& head, int64_t time_ns);
  void Instant(Thread& thread, abi::Track track, int64_t time_ns, const WideRecord& record);
  void Instant(Thread& thread, LineKind line, abi::Source source, int64_t time_ns,
               const WideRecord& record);
  void Counter(int64_t time_ns, const WideRecord& record);

  // Ranges need not nest, and may end on another thread. The record's id pairs the two ends.
  void StartRange(Thread& thread, LineKind line, uint16_t tracers, int64_t time_ns,
                  const WideRecord& record);
  // For a step, phase or pause that began before its tracer: see tracer/abi/training_records.h.
  void StartTrainingRange(abi::Track track, int64_t time_ns, WideRecord& record);
  void EndRange(uint64_t id, RangeEnd end);
  // The row stays on its line, where it will overlap the scope that was around it.
  void ScopeToRange(Thread& thread, const abi::RecordHead& head, int64_t time_ns, uint64_t id);

  // Cuts what that tracer began before it stopped, and left open.
  void EndSource(abi::Source source, int64_t time_ns);
  void SetSelections(std::span<const Selection> all) { step_precedence_.SetSelections(all); }
  void ForgetNameIds() { rows_of_names_.clear(); }
  // From now on scopes also go into `history`, starting with those that are open. Null ends that.
  void KeepHistory(ScopeHistory* history);

  // The rows that it took over from the last chunk do not count, or it could be full from the
  // start.
  bool IsFull() const { return builder_.IsFull() && builder_.Fullness() >= carried_fullness_ + 1; }
  // Delivers the rows that have ended.
  void Flush();
  // A copy of the rows that are still open, as if they ended at `time_ns`.
  ConvertedChunk OpenEvents(int64_t time_ns);
  // The process has ended: cuts what is still open, and delivers it.
  void Finish(int64_t time_ns);

 private:
  static constexpr uint32_t kNoType = ~0U;
  // What all the rows of one name share, so that a short record needs no lookup by text.
  struct RowTemplate {
    uint32_t type = kNoType;
    uint32_t shape = 0;
    uint32_t values_at = 0;
  };
  struct OpenRange {
    uint32_t run;
    uint32_t row;
  };

  static Track& TrackOf(Thread& thread, abi::Track track) {
    const auto index = static_cast<size_t>(track);
    if (index >= thread.tracks.size()) [[unlikely]] {
      thread.tracks.resize(index + 1);
    }
    return thread.tracks[index];
  }
  Row& RowOf(uint32_t run, uint32_t row) { return builder_.chunk().runs[run].rows[row]; }
  void SetEnd(Row& row, int64_t time_ns) const {
    row.duration_ps = std::max<int64_t>(builder_.PsOf(time_ns) - row.start_ps, 0);
  }
  // Left to itself the compiler calls Append, which costs the daemon a tenth of its speed.
  __attribute__((flatten)) Track& Open(Thread& thread, const abi::RecordHead& head, int64_t time_ns,
                                       RowTemplate row, uint16_t level) {
    Track& track = TrackOf(thread, head.track);
    if (track.chunk_number != chunk_number_ ||
        (!track.open.empty() && track.open.back().depth >= head.depth)) [[unlikely]] {
      Gap(thread, head, time_ns);
      FindRun(thread, head.track);
    }
    // Filled in place: copying a row that was just written field by field stalls the processor.
    static constexpr Row kOpenRow{.duration_ps = PlaneBuilder::kLeftOut};
    const uint32_t index = builder_.Append(track.run, kOpenRow);
    Row& open = RowOf(track.run, index);
    open.start_ps = builder_.PsOf(time_ns);
    open.type = row.type;
    open.shape = row.shape;
    open.values_at = row.values_at;
    open.tag = Selection{level, track.tracers}.AsTag();
    track.open.push_back({index, head.depth});
    return track;
  }

  bool BeginSlowly(Thread& thread, const abi::RecordHead& head, int64_t time_ns);
  __attribute__((noinline)) uint32_t FindRun(Thread& thread, abi::Track track);
  bool AdmitStep(abi::Track track, WideRecord& record);
  void AddToHistory(const Thread& thread, abi::Track track, const OpenScope& open, bool is_step);
  void CloseInHistory(uint32_t thread_id, abi::Track track, uint32_t depth, int64_t time_ns);
  void AwaitRangeEnd(uint64_t id, OpenRange range);
  void CloseRange(OpenRange range, RangeEnd end);
  void Cut(Row& row, int64_t time_ns, absl::string_view why);
  void CutFrom(Thread& thread, abi::Track track, uint32_t depth, int64_t time_ns,
               absl::string_view why);
  void CutThread(Thread& thread, int64_t time_ns, absl::string_view why);
  void CutRanges(int64_t time_ns, absl::string_view why);
  // `visit` gets the places that hold each open row's run and index.
  void ForEachOpenRow(absl::FunctionRef<void(uint32_t& run, uint32_t& row)> visit);
  void DeliverClosedRows();

  PlaneOutput& output_;
  NameTable& names_;
  const ThreadNames& thread_names_;
  ScopeHistory* history_ = nullptr;
  PlaneBuilder builder_;
  uint32_t chunk_number_ = 1;
  double carried_fullness_ = 0;
  std::vector<RowTemplate> rows_of_names_;         // By the name's id, and for this chunk only.
  absl::node_hash_map<uint32_t, Thread> threads_;  // By writer.
  absl::flat_hash_map<uint64_t, OpenRange> ranges_;
  // Ends that were read before their starts, since another thread wrote them.
  absl::flat_hash_map<uint64_t, RangeEnd> early_range_ends_;
  StepPrecedence step_precedence_;
  // These two are members only so that their memory is used again.
  WideRecord scratch_record_;
  ScopeHistory::Scope scratch_scope_;
};

}  // namespace planetrace
