#include "server/convert/host_events.h"

#include "proto/xplane/vocabulary.h"
#include "tracer/abi/training_records.h"

namespace planetrace {
namespace {

constexpr size_t kMaxEarlyRangeEnds = 1 << 18;
// A chunk whose rows all stay open is begun afresh this often, to keep its anchor recent.
constexpr int64_t kLongestChunkNs = 3'600'000 * kNsPerMs;
// How many chunks' worth of rows may be open at once: 262,144, if their names and stats are short.
constexpr double kMaxOpenFullness = 4;

LineKind LineKindOf(abi::Track track) {
  switch (track) {
    case abi::Track::kTorch:
      return LineKind::kTorch;
    case abi::Track::kPython:
      return LineKind::kPython;
    case abi::Track::kSteps:
      return LineKind::kSteps;
    case abi::Track::kPhases:
      return LineKind::kPhases;
    case abi::Track::kPauses:
      return LineKind::kPauses;
    case abi::Track::kDistributed:
      return LineKind::kCollectives;
    case abi::Track::kNvtx:
      return LineKind::kNvtx;
    default:
      return track >= abi::Track::kFirstNvtxDomain ? LineKind::kNvtx : LineKind::kScopes;
  }
}

// Whether a kernel is labelled with the scopes of this track that are open at its launch. Python
// calls are too many for that. Phases need not nest with a thread's scopes, and a forward pass is
// known only when it is over.
bool LabelsKernels(abi::Track track) {
  return track != abi::Track::kPython && track != abi::Track::kPhases &&
         track != abi::Track::kPauses;
}

// Tells a scope from the others that are open on its thread.
uint32_t HistoryKey(abi::Track track, uint32_t depth) {
  return static_cast<uint32_t>(track) << 16 | depth;
}

// Appends a row of `from`, whose tables are not those of `to`, and leaves it open. Returns its run
// and its index there.
std::pair<uint32_t, uint32_t> CopyOpenRow(const Chunk& from, const LineInfo& line, const Row& open,
                                          PlaneBuilder& to) {
  std::vector<NamedStat> stats;
  from.ForEachStat(open, [&](const NamedStat& stat) { stats.push_back(stat); });
  Row row = to.MakeRow(from.types[open.type].name, stats);
  const uint32_t run = to.RunOf(line.id, line.kind);
  const int64_t start_ns = line.timestamp_ns + open.start_ps / 1000;
  row.start_ps = to.PsOf(start_ns);
  row.duration_ps = PlaneBuilder::kLeftOut;
  row.tag = open.tag;
  // It has been open for longer than a chunk can say.
  if (to.NsOf(row.start_ps) > start_ns && !from.FindStat(open, stat::kCut)) {
    to.MarkCut(row, kCutAtStart);
  }
  return {run, to.Append(run, row)};
}

}  // namespace

HostEvents::HostEvents(PlaneOutput& output, NameTable& names, const ThreadNames& thread_names)
    : output_(output), names_(names), thread_names_(thread_names), builder_(output, kHostPlane) {}

HostEvents::Thread& HostEvents::ThreadOf(uint32_t writer, uint32_t thread_id) {
  return threads_.try_emplace(writer, Thread{thread_id}).first->second;
}

void HostEvents::EndThread(uint32_t writer, int64_t time_ns) {
  const auto found = threads_.find(writer);
  if (found == threads_.end()) return;
  CutThread(found->second, time_ns, kCutAtExit);
  if (history_ != nullptr) history_->EndThread(found->second.id);
  threads_.erase(found);
}

uint32_t HostEvents::FindRun(Thread& thread, abi::Track id) {
  Track& track = TrackOf(thread, id);
  if (std::exchange(track.chunk_number, chunk_number_) != chunk_number_) {
    track.run = builder_.RunOf(thread.id, LineKindOf(id));
    track.tracers = Selection::BitOf(id);
  }
  return track.run;
}

bool HostEvents::BeginSlowly(Thread& thread, const abi::RecordHead& head, int64_t time_ns) {
  const uint32_t id = head.value & abi::kNameIdMask;
  const std::optional<absl::string_view> name = names_.Find(id);
  if (!name) return false;
  WideRecord& record = scratch_record_;
  record.SetName(*name);
  record.level = head.value >> abi::kShortLevelShift;
  if (record.is_step || history_ != nullptr) {
    Begin(thread, head, time_ns, record);
    return true;
  }
  const Row row = builder_.MakeRow(record.name, record.stats);
  if (rows_of_names_.size() <= id) rows_of_names_.resize(id + 1);
  rows_of_names_[id] = {row.type, row.shape, row.values_at};
  Open(thread, head, time_ns, rows_of_names_[id], record.level);
  return true;
}

void HostEvents::Begin(Thread& thread, const abi::RecordHead& head, int64_t time_ns,
                       WideRecord& record) {
  if (record.is_step && !AdmitStep(head.track, record)) return Gap(thread, head, time_ns);
  const Row row = builder_.MakeRow(record.name, record.stats);
  const Track& track =
      Open(thread, head, time_ns, {row.type, row.shape, row.values_at}, record.level);
  if (history_ != nullptr) AddToHistory(thread, head.track, track.open.back(), record.is_step);
}

bool HostEvents::AdmitStep(abi::Track track, WideRecord& record) {
  const bool marked_before = step_precedence_.job_marks_steps();
  const bool is_admitted = step_precedence_.Admit(track, record);
  if (!marked_before && step_precedence_.job_marks_steps()) {
    // The inferred step that was under way when the tracer started goes too.
    absl::erase_if(ranges_, [this](const auto& entry) {
      return builder_.chunk().runs[entry.second.run].line.kind == LineKind::kSteps;
    });
  }
  return is_admitted;
}

void HostEvents::AddToHistory(const Thread& thread, abi::Track track, const OpenScope& open,
                              bool is_step) {
  if (!LabelsKernels(track)) return;
  Row& row = RowOf(thread.tracks[static_cast<size_t>(track)].run, open.row);
  const Chunk& chunk = builder_.chunk();
  scratch_scope_.kind = LineKindOf(track);
  scratch_scope_.thread_id = thread.id;
  scratch_scope_.name = chunk.types[row.type].name;
  scratch_scope_.needs = Selection::NeedsOf(row);
  scratch_scope_.stats.clear();
  chunk.ForEachStat(row, [this](const NamedStat& stat) { scratch_scope_.stats.push_back(stat); });
  const ScopeHistory::Context step = history_->Open(scratch_scope_, HistoryKey(track, open.depth),
                                                    builder_.NsOf(row.start_ps), is_step);
  if (step == 0 || chunk.FindStat(row, stat::kProducerId)) return;
  const NamedStat flow[] = {{stat::kProducerType, StatValue::Int(kGenericFlow)},
                            {stat::kProducerId, StatValue::Uint(FlowOfStep(step))}};
  builder_.AddStats(row, flow);
}

void HostEvents::CloseInHistory(uint32_t thread_id, abi::Track track, uint32_t depth,
                                int64_t time_ns) {
  if (history_ == nullptr || !LabelsKernels(track)) return;
  history_->Close(thread_id, HistoryKey(track, depth), time_ns);
}

void HostEvents::KeepHistory(ScopeHistory* history) {
  history_ = history;
  if (history == nullptr) return;
  for (auto& [writer, thread] : threads_) {
    // The history nests a thread's scopes in the order in which they began, whatever their tracks.
    std::vector<std::tuple<int64_t, size_t, size_t>> by_start;
    for (size_t id = 0; id < thread.tracks.size(); ++id) {
      const Track& track = thread.tracks[id];
      for (size_t i = 0; i < track.open.size(); ++i) {
        by_start.emplace_back(RowOf(track.run, track.open[i].row).start_ps, id, i);
      }
    }
    std::sort(by_start.begin(), by_start.end());
    for (const auto& [start_ps, id, i] : by_start) {
      const Track& track = thread.tracks[id];
      const Row& row = RowOf(track.run, track.open[i].row);
      AddToHistory(thread, static_cast<abi::Track>(id), track.open[i],
                   builder_.chunk().FindStat(row, stat::kStepNumber).has_value());
    }
  }
}

void HostEvents::End(Thread& thread, const abi::RecordHead& head, int64_t time_ns,
                     std::span<const NamedStat> stats) {
  CutFrom(thread, head.track, head.depth + 1, time_ns, kCutByLoss);
  Track& track = TrackOf(thread, head.track);
  // With no open scope at this depth, the begin was dropped. The agent has counted that.
  if (track.open.empty() || track.open.back().depth != head.depth) return;
  Row& row = RowOf(track.run, track.open.back().row);
  SetEnd(row, time_ns);
  if (!stats.empty()) builder_.AddStats(row, stats);
  track.open.pop_back();
  CloseInHistory(thread.id, head.track, head.depth, time_ns);
}

void HostEvents::Gap(Thread& thread, const abi::RecordHead& head, int64_t time_ns) {
  CutFrom(thread, head.track, head.depth, time_ns, kCutByLoss);
}

void HostEvents::Cut(Row& row, int64_t time_ns, absl::string_view why) {
  SetEnd(row, time_ns);
  builder_.MarkCut(row, why);
}

void HostEvents::CutFrom(Thread& thread, abi::Track id, uint32_t depth, int64_t time_ns,
                         absl::string_view why) {
  Track& track = TrackOf(thread, id);
  for (; !track.open.empty() && track.open.back().depth >= depth; track.open.pop_back()) {
    Cut(RowOf(track.run, track.open.back().row), time_ns, why);
    CloseInHistory(thread.id, id, track.open.back().depth, time_ns);
  }
}

void HostEvents::CutThread(Thread& thread, int64_t time_ns, absl::string_view why) {
  for (size_t id = 0; id < thread.tracks.size(); ++id) {
    CutFrom(thread, static_cast<abi::Track>(id), 0, time_ns, why);
  }
}

void HostEvents::Instant(Thread& thread, abi::Track track, int64_t time_ns,
                         const WideRecord& record) {
  const abi::Source source = abi::SourceOf(track);
  // The training tracer's have a start of their own: see tracer/abi/training_records.h.
  const int64_t start_ns =
      source == abi::Source::kTraining ? std::min(output_.scale.NsOf(record.id), time_ns) : time_ns;
  builder_.Place(FindRun(thread, track), builder_.MakeRow(record.name, record.stats),
                 {start_ns, time_ns}, {record.level, Selection::BitOf(track)});
}

void HostEvents::Instant(Thread& thread, LineKind line, abi::Source source, int64_t time_ns,
                         const WideRecord& record) {
  builder_.Place(builder_.RunOf(thread.id, line), builder_.MakeRow(record.name, record.stats),
                 {time_ns, time_ns}, {record.level, Selection::BitOf(source)});
}

void HostEvents::Counter(int64_t time_ns, const WideRecord& record) {
  const NamedStat value{stat::kCounterValue, {StatKind::kDouble, record.id}};
  builder_.Place(builder_.RunOf(0, LineKind::kCounters),
                 builder_.MakeRow(record.full_name, {&value, 1}), {time_ns, time_ns},
                 {.level = record.level});
}

void HostEvents::StartRange(Thread& thread, LineKind line, uint16_t tracers, int64_t time_ns,
                            const WideRecord& record) {
  const uint32_t run = builder_.RunOf(thread.id, line);
  const uint32_t row = builder_.Place(run, builder_.MakeRow(record.name, record.stats),
                                      {time_ns, time_ns}, {record.level, tracers});
  RowOf(run, row).duration_ps = PlaneBuilder::kLeftOut;
  AwaitRangeEnd(record.id, {run, row});
}

void HostEvents::StartTrainingRange(abi::Track track, int64_t time_ns, WideRecord& record) {
  Thread owner;
  if (!record.stats.empty() && record.stats.back().key == abi::kOwningThreadKey) {
    owner.id = static_cast<uint32_t>(record.stats.back().value.AsInt());
    record.stats.pop_back();
  }
  if (record.is_step && !AdmitStep(track, record)) return;
  StartRange(owner, LineKindOf(track), Selection::kTraining, time_ns, record);
}

void HostEvents::AwaitRangeEnd(uint64_t id, OpenRange range) {
  if (const auto early_end = early_range_ends_.extract(id)) {
    CloseRange(range, early_end.mapped());
  } else {
    ranges_[id] = range;
  }
}

void HostEvents::CloseRange(OpenRange range, RangeEnd end) {
  Row& row = RowOf(range.run, range.row);
  SetEnd(row, end.time_ns);
  if (end.kind == RangeEnd::Kind::kUntimed) row.duration_ps = 0;
  if (end.kind == RangeEnd::Kind::kAborted) builder_.MarkCut(row, kCutByAbort);
}

void HostEvents::EndRange(uint64_t id, RangeEnd end) {
  if (const auto range = ranges_.extract(id)) return CloseRange(range.mapped(), end);
  if (early_range_ends_.size() >= kMaxEarlyRangeEnds) early_range_ends_.clear();
  early_range_ends_[id] = end;
}

void HostEvents::ScopeToRange(Thread& thread, const abi::RecordHead& head, int64_t time_ns,
                              uint64_t id) {
  CutFrom(thread, head.track, head.depth + 1, time_ns, kCutByLoss);
  Track& track = TrackOf(thread, head.track);
  if (track.open.empty() || track.open.back().depth != head.depth) return;
  const uint32_t row = track.open.back().row;
  track.open.pop_back();
  CloseInHistory(thread.id, head.track, head.depth, time_ns);
  AwaitRangeEnd(id, {track.run, row});
}

void HostEvents::EndSource(abi::Source source, int64_t time_ns) {
  if (source == abi::Source::kTorch && step_precedence_.steps_stop_with_torch()) {
    EndSource(abi::Source::kTraining, time_ns);
  }
  // The tracer may have started again since, and what it has begun in that run stays open.
  const auto is_left_open = [&](const Row& row) {
    return Selection::NeedsOf(row).tracers == Selection::BitOf(source) &&
           builder_.NsOf(row.start_ps) <= time_ns;
  };
  for (auto& [writer, thread] : threads_) {
    for (size_t id = 0; id < thread.tracks.size(); ++id) {
      Track& track = thread.tracks[id];
      std::erase_if(track.open, [&, thread_id = thread.id](const OpenScope& open) {
        Row& row = RowOf(track.run, open.row);
        if (!is_left_open(row)) return false;
        Cut(row, time_ns, kCutByLoss);
        CloseInHistory(thread_id, static_cast<abi::Track>(id), open.depth, time_ns);
        return true;
      });
    }
  }
  absl::erase_if(ranges_, [&](const auto& entry) {
    Row& row = RowOf(entry.second.run, entry.second.row);
    if (!is_left_open(row)) return false;
    Cut(row, time_ns, kCutByLoss);
    return true;
  });
}

void HostEvents::CutRanges(int64_t time_ns, absl::string_view why) {
  for (const auto& [id, range] : ranges_) Cut(RowOf(range.run, range.row), time_ns, why);
  ranges_.clear();
}

void HostEvents::ForEachOpenRow(absl::FunctionRef<void(uint32_t&, uint32_t&)> visit) {
  for (auto& [writer, thread] : threads_) {
    for (Track& track : thread.tracks) {
      for (OpenScope& open : track.open) visit(track.run, open.row);
    }
  }
  for (auto& [id, range] : ranges_) visit(range.run, range.row);
}

ConvertedChunk HostEvents::OpenEvents(int64_t time_ns) {
  PlaneBuilder copy(output_, kHostPlane);
  const Chunk& chunk = builder_.chunk();
  ForEachOpenRow([&](uint32_t run, uint32_t index) {
    const auto [to_run, to_index] =
        CopyOpenRow(chunk, chunk.runs[run].line, RowOf(run, index), copy);
    Row& row = copy.chunk().runs[to_run].rows[to_index];
    row.duration_ps = std::max<int64_t>(copy.PsOf(time_ns) - row.start_ps, 0);
  });
  thread_names_.Apply(copy.chunk());
  return copy.Finish();
}

void HostEvents::DeliverClosedRows() {
  // An open row on its way into the next chunk, and the places that must then point to it.
  struct CarriedRow {
    uint32_t* run;
    uint32_t* index;
    LineInfo line;
    Row row;
  };
  std::vector<CarriedRow> carried;
  ForEachOpenRow([&](uint32_t& run, uint32_t& index) {
    carried.push_back({&run, &index, builder_.chunk().runs[run].line, RowOf(run, index)});
  });

  thread_names_.Apply(builder_.chunk());
  ConvertedChunk converted = builder_.Finish();
  ++chunk_number_;
  rows_of_names_.clear();
  for (const CarriedRow& open : carried) {
    std::tie(*open.run, *open.index) = CopyOpenRow(converted.chunk, open.line, open.row, builder_);
  }
  carried_fullness_ = builder_.Fullness();
  if (!converted.chunk.runs.empty()) output_.Deliver(std::move(converted));
}

void HostEvents::Flush() {
  size_t open_rows = 0;
  ForEachOpenRow([&](uint32_t /*run*/, uint32_t /*row*/) { ++open_rows; });
  const bool is_stale =
      !builder_.chunk().runs.empty() && output_.now_ns - builder_.anchor_ns() > kLongestChunkNs;
  if (builder_.row_count() > open_rows || is_stale || IsFull()) DeliverClosedRows();
  // A job that opens more than it ever ends must not make this grow. What is cut is delivered, with
  // a mark. Ranges go first, since they are what leaks as a rule.
  if (ranges_.size() >= ChunkBuilder::kMaxRows || carried_fullness_ >= kMaxOpenFullness) {
    output_.Count(Irregularity::kTooManyOpen, {}, std::nullopt);
    CutRanges(output_.now_ns, kCutByLoss);
    DeliverClosedRows();
  }
  if (carried_fullness_ < kMaxOpenFullness) return;
  for (auto& [writer, thread] : threads_) CutThread(thread, output_.now_ns, kCutByLoss);
  DeliverClosedRows();
}

void HostEvents::Finish(int64_t time_ns) {
  CutRanges(time_ns, kCutAtExit);
  for (auto& [writer, thread] : threads_) CutThread(thread, time_ns, kCutAtExit);
  DeliverClosedRows();
}

}  // namespace planetrace
