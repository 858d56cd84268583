#include "server/convert/host_events.h"

#include <bit>

#include "proto/xplane/vocabulary.h"

namespace planetrace {
namespace {

constexpr size_t kMaxEarlyRangeEnds = 1 << 18;

LineKind LineKindOf(abi::Track track) {
  switch (track) {
    case abi::Track::kTorch:
      return LineKind::kTorch;
    case abi::Track::kPython:
      return LineKind::kPython;
    case abi::Track::kSteps:
      return LineKind::kSteps;
    case abi::Track::kNvtx:
      return LineKind::kNvtx;
    default:
      return track >= abi::Track::kFirstNvtxDomain ? LineKind::kNvtx : LineKind::kScopes;
  }
}

uint32_t HistoryKey(abi::Track track, uint32_t depth) {
  return static_cast<uint32_t>(track) << 16 | depth;
}

// An open row on its way into the next chunk, and the places that point to it.
struct CarriedRow {
  uint32_t* run;
  uint32_t* index;
  LineInfo line;
  Row row;
};

}  // namespace

HostEvents::HostEvents(const PlaneOutput& output, NameTable& names, ThreadNames& thread_names)
    : output_(output), names_(names), thread_names_(thread_names), builder_(kHostPlane) {}

HostEvents::Thread& HostEvents::ThreadOf(uint32_t writer, uint32_t thread_id) {
  return threads_.try_emplace(writer, Thread{thread_id}).first->second;
}

void HostEvents::EndThread(uint32_t writer, int64_t time_ps) {
  const auto found = threads_.find(writer);
  if (found == threads_.end()) return;
  CutThread(found->second, time_ps, kCutAtExit);
  if (history_ != nullptr) history_->EndThread(found->second.id);
  threads_.erase(found);
}

uint32_t HostEvents::FindRun(Thread& thread, abi::Track id) {
  Track& track = TrackOf(thread, id);
  if (std::exchange(track.chunk_number, chunk_number_) != chunk_number_) {
    track.run = builder_.RunOf(output_.Line(thread.id, LineKindOf(id)));
  }
  return track.run;
}

bool HostEvents::BeginSlowly(Thread& thread, const abi::RecordHead& head, int64_t time_ps) {
  const std::optional<absl::string_view> name = names_.Find(head.value);
  if (!name) return false;
  named_.SetName(*name);
  if (named_.is_step || history_ != nullptr) {
    Begin(thread, head, time_ps, named_);
    return true;
  }
  const Row row = builder_.MakeRow(named_.name, named_.stats);
  if (rows_of_names_.size() <= head.value) rows_of_names_.resize(head.value + 1);
  rows_of_names_[head.value] = {row.type, row.shape, row.values_at};
  Open(thread, head, time_ps, rows_of_names_[head.value]);
  return true;
}

void HostEvents::Begin(Thread& thread, const abi::RecordHead& head, int64_t time_ps,
                       WideRecord& record) {
  // The steps that a tracer finds give way to the job's own.
  const bool is_found_step = head.track == abi::Track::kSteps;
  if (record.is_step && !is_found_step) job_marks_steps_ = true;
  if (is_found_step && job_marks_steps_) {
    record.is_step = false;
    record.stats.clear();
  }
  const Row row = builder_.MakeRow(record.name, record.stats);
  const Track& track = Open(thread, head, time_ps, {row.type, row.shape, row.values_at});
  if (history_ != nullptr) Remember(thread, head.track, track.open.back(), record.is_step);
}

void HostEvents::Remember(const Thread& thread, abi::Track track, const OpenScope& open,
                          bool is_step) {
  if (track == abi::Track::kPython) return;
  Row& row = RowOf(thread.tracks[static_cast<size_t>(track)].run, open.row);
  const Chunk& chunk = builder_.chunk();
  remembered_.kind = LineKindOf(track);
  remembered_.thread_id = thread.id;
  remembered_.name = chunk.types[row.type].name;
  remembered_.stats.clear();
  chunk.ForEachStat(row, [this](const NamedStat& stat) { remembered_.stats.push_back(stat); });
  const ScopeHistory::Context step =
      history_->Open(remembered_, HistoryKey(track, open.depth), row.start_ps, is_step);
  if (step == 0 || chunk.FindStat(row, stat::kProducerId)) return;
  const NamedStat flow[] = {{stat::kProducerType, StatValue::Int(kGenericFlow)},
                            {stat::kProducerId, StatValue::Uint(FlowOfStep(step))}};
  AddStats(builder_, row, flow);
}

void HostEvents::KeepHistory(ScopeHistory& history) {
  history_ = &history;
  for (auto& [writer, thread] : threads_) {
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
      Remember(thread, static_cast<abi::Track>(id), track.open[i],
               builder_.chunk().FindStat(row, stat::kStepNumber).has_value());
    }
  }
}

void HostEvents::End(Thread& thread, const abi::RecordHead& head, int64_t time_ps,
                     std::span<const NamedStat> stats) {
  CutFrom(thread, head.track, head.depth + 1, time_ps, kCutByLoss);
  Track& track = TrackOf(thread, head.track);
  // Otherwise its begin was dropped, and counted.
  if (track.open.empty() || track.open.back().depth != head.depth) return;
  Row& row = RowOf(track.run, track.open.back().row);
  SetEnd(row, time_ps);
  if (!stats.empty()) AddStats(builder_, row, stats);
  track.open.pop_back();
  if (history_ != nullptr && head.track != abi::Track::kPython) {
    history_->Close(thread.id, HistoryKey(head.track, head.depth), time_ps);
  }
}

void HostEvents::Gap(Thread& thread, const abi::RecordHead& head, int64_t time_ps) {
  CutFrom(thread, head.track, head.depth, time_ps, kCutByLoss);
}

void HostEvents::Cut(Row& row, int64_t time_ps, absl::string_view why) {
  SetEnd(row, time_ps);
  if (time_ps <= output_.window.stop_ps) MarkCut(builder_, row, why);
}

void HostEvents::CutFrom(Thread& thread, abi::Track id, uint32_t depth, int64_t time_ps,
                         absl::string_view why) {
  Track& track = TrackOf(thread, id);
  for (; !track.open.empty() && track.open.back().depth >= depth; track.open.pop_back()) {
    Cut(RowOf(track.run, track.open.back().row), time_ps, why);
    if (history_ != nullptr) {
      history_->Close(thread.id, HistoryKey(id, track.open.back().depth), time_ps);
    }
  }
}

void HostEvents::CutThread(Thread& thread, int64_t time_ps, absl::string_view why) {
  for (size_t id = 0; id < thread.tracks.size(); ++id) {
    CutFrom(thread, static_cast<abi::Track>(id), 0, time_ps, why);
  }
}

void HostEvents::AddPoint(uint32_t run, int64_t time_ps, absl::string_view name,
                          std::span<const NamedStat> stats) {
  Row row = builder_.MakeRow(name, stats);
  row.start_ps = time_ps;
  builder_.Append(run, row);
}

void HostEvents::Instant(Thread& thread, abi::Track track, int64_t time_ps,
                         const WideRecord& record) {
  AddPoint(FindRun(thread, track), time_ps, record.name, record.stats);
}

void HostEvents::Collective(Thread& thread, const abi::RecordHead& head, const WideRecord& record) {
  AddPoint(builder_.RunOf(output_.Line(thread.id, LineKind::kNccl)),
           output_.clock.PsOfTicks(head.ticks), record.name, record.stats);
  if (history_ == nullptr) return;
  const auto launch = std::bit_cast<abi::CollectiveLaunch>(record.id);
  const ScopeHistory::Scope scope{LineKind::kNccl, launch.thread_id, record.name, record.stats};
  const int64_t time_ps =
      output_.clock.PsOfTicks(head.ticks - (uint64_t{launch.lead} << abi::kLeadShift));
  if (launch.lead != 0) return history_->AddCollective(scope, time_ps, std::nullopt);
  // CUPTI also knows of launches from before the agent recorded. They belong to other collectives.
  history_->AddCollective(scope, output_.recording_since_ps, time_ps);
}

void HostEvents::Counter(int64_t time_ps, const WideRecord& record) {
  LineInfo line = output_.Line(0, LineKind::kCounters);
  line.name = kCounterLine;
  const NamedStat value{stat::kCounterValue, {StatKind::kDouble, record.id}};
  AddPoint(builder_.RunOf(line), time_ps, record.full_name, {&value, 1});
}

void HostEvents::StartRange(Thread& thread, int64_t time_ps, const WideRecord& record) {
  const uint32_t run = builder_.RunOf(output_.Line(thread.id, LineKind::kRanges));
  Row row = builder_.MakeRow(record.name, record.stats);
  row.start_ps = time_ps;
  row.duration_ps = PlaneOutput::kLeftOut;
  const auto early_end = early_range_ends_.extract(record.id);
  if (early_end) SetEnd(row, early_end.mapped());
  const uint32_t index = builder_.Append(run, row);
  if (!early_end) ranges_[record.id] = {run, index};
}

void HostEvents::EndRange(uint64_t id, int64_t time_ps) {
  if (const auto range = ranges_.extract(id)) {
    return SetEnd(RowOf(range.mapped().run, range.mapped().row), time_ps);
  }
  if (early_range_ends_.size() >= kMaxEarlyRangeEnds) early_range_ends_.clear();
  early_range_ends_[id] = time_ps;
}

void HostEvents::ScopeToRange(Thread& thread, const abi::RecordHead& head, int64_t time_ps,
                              uint64_t id) {
  CutFrom(thread, head.track, head.depth + 1, time_ps, kCutByLoss);
  Track& track = TrackOf(thread, head.track);
  if (track.open.empty() || track.open.back().depth != head.depth) return;
  const uint32_t row = track.open.back().row;
  track.open.pop_back();
  if (history_ != nullptr) history_->Close(thread.id, HistoryKey(head.track, head.depth), time_ps);
  if (const auto early_end = early_range_ends_.extract(id)) {
    SetEnd(RowOf(track.run, row), early_end.mapped());
  } else {
    ranges_[id] = {track.run, row};
  }
}

void HostEvents::CutRanges(int64_t time_ps, absl::string_view why) {
  for (const auto& [id, range] : ranges_) Cut(RowOf(range.run, range.row), time_ps, why);
  ranges_.clear();
}

void HostEvents::DeliverClosedRows() {
  std::vector<CarriedRow> carried;
  const auto carry = [&](uint32_t& run, uint32_t& index) {
    const Run& old = builder_.chunk().runs[run];
    carried.push_back({&run, &index, old.line, old.rows[index]});
  };
  for (auto& [writer, thread] : threads_) {
    for (Track& track : thread.tracks) {
      for (OpenScope& open : track.open) carry(track.run, open.row);
      if (!track.open.empty()) track.chunk_number = chunk_number_ + 1;
    }
  }
  for (auto& [id, range] : ranges_) carry(range.run, range.row);

  thread_names_.Apply(builder_);
  const Chunk chunk = output_.Clip(builder_);
  ++chunk_number_;
  rows_of_names_.clear();
  std::vector<NamedStat> stats;
  for (CarriedRow& open : carried) {
    stats.clear();
    chunk.ForEachStat(open.row, [&](const NamedStat& stat) { stats.push_back(stat); });
    Row row = builder_.MakeRow(chunk.types[open.row.type].name, stats);
    row.start_ps = open.row.start_ps;
    row.duration_ps = PlaneOutput::kLeftOut;
    *open.run = builder_.RunOf(open.line);
    *open.index = builder_.Append(*open.run, row);
  }
  carried_rows_ = carried.size();
  if (chunk.RowCount() > 0) output_.deliver(chunk);
}

void HostEvents::Flush() {
  // Rows that were carried and have since ended wait for company, or for the end.
  if (builder_.row_count() > carried_rows_ || IsFull()) DeliverClosedRows();
  if (!IsFull()) return;
  // The job opens more than it ever ends. Cutting them bounds the memory and loses no event.
  CutRanges(output_.clock.NowPs(), kCutByLoss);
  DeliverClosedRows();
  if (!IsFull()) return;
  for (auto& [writer, thread] : threads_) CutThread(thread, output_.clock.NowPs(), kCutByLoss);
  DeliverClosedRows();
}

void HostEvents::Finish(int64_t time_ps) {
  CutRanges(time_ps, kCutAtExit);
  for (auto& [writer, thread] : threads_) CutThread(thread, time_ps, kCutAtExit);
  DeliverClosedRows();
  thread_names_.AddRenamedLines(builder_, output_);
  if (builder_.chunk().runs.empty()) return;
  thread_names_.Apply(builder_);
  output_.deliver(builder_.Finish());
}

}  // namespace planetrace
