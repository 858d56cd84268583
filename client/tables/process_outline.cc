#include "client/tables/process_outline.h"

#include "proto/analysis/process_analysis.h"
#include "proto/base/outcome.h"
#include "proto/xplane/cuts.h"
#include "proto/xplane/sample.h"
#include "proto/xplane/vocabulary.h"

namespace planetrace::tables {
namespace {

// A table lists every step and collective, so memory grows with those of one process.
constexpr size_t kNoLimit = SIZE_MAX / 4;

}  // namespace

ProcessOutline::ProcessOutline(HostSession& host, const v1::Process& record, analysis::Names& names)
    : record_(record), names_(names) {
  const analysis::ProcessAnalysis::Options options{.time_base = host.time_base(),
                                                   .main_thread = record.pid(),
                                                   .max_kept = kNoLimit,
                                                   .max_pending_steps = kNoLimit};
  analysis::MemoryBudget budget;
  analysis::ProcessAnalysis whole(options, names, budget);
  // It is left out until a GPU shows, since only a GPU's work can make the two differ.
  std::optional<analysis::ProcessAnalysis> host_alone;
  MarkerStarts markers;
  const uint64_t delivered = host.ForEachChunk(record.id(), [&](const Chunk& chunk) {
    if (analysis::IsDevicePlaneName(chunk.plane_name)) {
      if (!host_alone) host_alone.emplace(whole);
    } else if (host_alone) {
      host_alone->AddChunk(chunk);
    }
    whole.AddChunk(chunk);
    NoteLines(host, chunk, markers);
    NoteUntimedCollectives(host, chunk, names);
  });
  summary_ = whole.Finish();
  IndexSteps(summary_.runs_ahead_of_gpu ? host_alone->Finish().steps : summary_.steps, markers);
  if (delivered < record.events()) {
    Degrade(record_, kPartial,
            absl::StrCat(record.events() - delivered, " of its ", record.events(),
                         " events are missing from the session, or damaged"));
  }
}

ProcessOutline::ProcessOutline(const v1::Process& record, const report::ProcessProfile* summary,
                               const analysis::Names& names)
    : record_(record), names_(names), events_(record.events()), samples_(record.samples()) {
  if (summary == nullptr) return;
  summary_ = static_cast<const analysis::ProcessSummary&>(*summary);
  // Of too many steps, a summary keeps the latest, and the collectives from then on.
  const bool lacks_steps = summary_.step_times.count() > std::ssize(summary_.steps);
  summary_.has_more_steps |= lacks_steps;
  summary_.has_more_collectives |= lacks_steps || summary->folding.has_value();
  IndexSteps(summary_.steps, {});
}

ProcessOutline::LineKey ProcessOutline::KeyOf(const Chunk& chunk, const LineInfo& line) {
  // Only the name tells apart imported lines that share an id.
  return {chunk.plane_id, chunk.plane_name, line.id, line.kind,
          line.kind == LineKind::kImported ? line.name : ""};
}

void ProcessOutline::NoteLines(HostSession& host, const Chunk& chunk, MarkerStarts& markers) {
  if (HoldsSamples(chunk)) samples_ += CountSamples(chunk);
  for (const Run& run : chunk.runs) {
    const LineInfo& line = run.line;
    std::string& name = thread_names_[KeyOf(chunk, line)];
    if (!line.name.empty()) name = line.name;
    if (!line.display_name.empty()) name = line.display_name;

    const TimeBase::PlacedRun placed = host.Place(run);
    if (line.kind != LineKind::kSamples && line.kind != LineKind::kFaults) {
      events_ += placed.rows.size();
    }
    if (line.kind != LineKind::kSteps) continue;
    for (const Row& row : placed.rows) {
      const std::optional<StatValue> number = chunk.FindStat(row, stat::kStepNumber);
      if (!number || !number->is_integer()) continue;
      markers[number->AsInt()] = host.TimeOf(placed, row).start_ps;
    }
  }
}

void ProcessOutline::NoteUntimedCollectives(HostSession& host, const Chunk& chunk,
                                            analysis::Names& names) {
  analysis::EventDecoder decoder(names, {0, kTimelineNs * 1000});
  std::optional<ChunkMemos> memos;
  for (const Run& run : chunk.runs) {
    if (run.line.kind != LineKind::kCollectives) continue;
    if (!memos) memos.emplace().ResetMemos(chunk);
    const TimeBase::PlacedRun placed = host.Place(run);
    for (const Row& row : placed.rows) {
      const analysis::DecodedEvent event =
          decoder.Decode(chunk, *memos, row, host.TimeOf(placed, row));
      if (event.Has(analysis::kCollectiveField) &&
          names[decoder.TextOf(event, analysis::kCutField)] == kCutByLoss) {
        untimed_.push_back(analysis::ReadCollective(decoder, event));
      }
    }
  }
}

void ProcessOutline::IndexSteps(std::vector<analysis::Step> on_host, const MarkerStarts& markers) {
  for (const analysis::Step& step : summary_.steps) steps_of_launches_[step.number] = step.number;
  // The host may have finished steps whose GPU work the recording cuts.
  std::erase_if(on_host, [&](auto& step) { return !steps_of_launches_.contains(step.number); });
  host_steps_ = StepIndex(std::move(on_host));
  device_steps_ = StepIndex(summary_.steps);
  if (summary_.step_origin != analysis::StepOrigin::kOptimizer) return;
  // Several calls of an optimizer may have been joined into one step, which has another number.
  steps_of_launches_.clear();
  for (const auto& [number, start_ps] : markers) {
    const std::optional<int64_t> step = host_steps_.OfProcess().At(start_ps);
    if (step) steps_of_launches_[number] = *step;
  }
}

std::optional<int64_t> ProcessOutline::StepOfLaunch(int64_t number) const {
  const auto step = steps_of_launches_.find(number);
  return step == steps_of_launches_.end() ? std::nullopt : std::optional(step->second);
}

const std::string& ProcessOutline::ThreadName(const Chunk& chunk, const LineInfo& line) const {
  const auto name = thread_names_.find(KeyOf(chunk, line));
  return name == thread_names_.end() ? line.name : name->second;
}

}  // namespace planetrace::tables
