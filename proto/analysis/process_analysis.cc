#include "proto/analysis/process_analysis.h"

#include "absl/hash/hash.h"
#include "absl/strings/str_cat.h"
#include "proto/analysis/scope_role.h"
#include "proto/xplane/cuts.h"
#include "proto/xplane/training_stats.h"
#include "proto/xplane/vocabulary.h"

namespace planetrace::analysis {

uint64_t ThreadKeyOf(const Chunk& chunk, const LineInfo& line) {
  return absl::HashOf(chunk.plane_id, chunk.plane_name, line.id);
}

// Hands the few events of one chunk that matter to the finders.
class ProcessAnalysis::ChunkReader {
 public:
  ChunkReader(ProcessAnalysis& analysis, const Chunk& chunk)
      : analysis_(analysis),
        chunk_(chunk),
        time_base_(analysis.options_.time_base),
        decoder_(analysis.names_, analysis.options_.selected),
        type_may_matter_(chunk.types.size(), 1),
        shape_may_matter_(chunk.shapes.size(), 1) {
    memos_.ResetMemos(chunk);
  }

  void Read(const Run& run) {
    line_ = &run.line;
    const TimeBase::PlacedRun placed = time_base_.Place(run);
    const LineRole role = RoleOfLine(chunk_.plane_name, run.line);
    if (role == LineRole::kScopes || role == LineRole::kImportedHost) return ReadScopes(placed);
    if (role == LineRole::kDevice) return ReadDeviceWork(placed);
    if (role == LineRole::kPhases || role == LineRole::kPauses) return ReadActivities(placed);
    if (run.line.kind == LineKind::kCollectives) ReadCollectiveStarts(placed);
    if (role != LineRole::kSteps && role != LineRole::kRanges && role != LineRole::kCollectives) {
      return;
    }
    for (const Row& row : placed.rows) {
      const DecodedEvent event = Decode(placed, row);
      if (!Counts(event)) continue;
      if (role == LineRole::kSteps && event.Has(kStepField)) {
        AddStepMarker(event);
      } else if (run.line.kind == LineKind::kCollectives) {
        AddCollective(CollectiveSource::kIssued, event);
      } else if (role == LineRole::kCollectives && event.Has(kCollectiveSequenceField)) {
        AddQueuedCollective(event);
      } else if (role == LineRole::kRanges && TraitsOf(event).is_backend_collective) {
        AddCollective(CollectiveSource::kBackend, event);
      }
    }
  }

 private:
  [[gnu::always_inline]] DecodedEvent Decode(const TimeBase::PlacedRun& placed, const Row& row) {
    return decoder_.Decode(chunk_, memos_, row,
                           {time_base_.WithoutDrift(placed.line_ps + row.start_ps),
                            time_base_.WithoutDrift(placed.line_ps + row.end_ps())});
  }

  bool Counts(const DecodedEvent& event) const {
    return event.is_selected && event.start_ps < decoder_.selected().end_ps &&
           !event.Has(kAggregateField);
  }

  const NameTraits& TraitsOf(const DecodedEvent& event) {
    return analysis_.names_.TraitsOf(event.name);
  }

  // Nearly all scopes are plain, which their type and shape show. Once one row has shown it for
  // both, the others are passed over without being decoded.
  void ReadScopes(const TimeBase::PlacedRun& placed) {
    uint8_t* const type_may_matter = type_may_matter_.data();
    uint8_t* const shape_may_matter = shape_may_matter_.data();
    for (const Row& row : placed.rows) {
      if ((type_may_matter[row.type] | shape_may_matter[row.shape]) == 0) continue;
      const DecodedEvent scope = Decode(placed, row);
      const NameTraits& traits = TraitsOf(scope);
      if (!traits.loads_batch && !traits.is_backend_collective &&
          !traits.is_named_like_collective && !traits.numbers_step) {
        type_may_matter[row.type] = 0;
      }
      if (IsLaunch(scope) || !(scope.Has(kStepField) || scope.Has(kForwardThreadField) ||
                               scope.Has(kCollectiveSequenceField))) {
        shape_may_matter[row.shape] = 0;
      }
      const bool is_frame = line_->kind == LineKind::kImported && traits.is_imported_frame;
      if (Counts(scope) && !IsLaunch(scope) && !is_frame) AddScope(scope, traits);
    }
  }

  void AddScope(const DecodedEvent& scope, const NameTraits& traits) {
    IterationFinder& iterations = analysis_.steps_.iterations();
    if (traits.loads_batch) {
      const bool job_waits = traits.is_loader_op || line_->id == analysis_.options_.main_thread;
      iterations.AddLoaderCall(scope.start_ps,
                               job_waits ? std::nullopt : std::optional(ThreadKey()));
    }
    if (scope.Has(kForwardThreadField)) iterations.AddBackwardOp(scope.start_ps);
    if (traits.numbers_step && line_->kind == LineKind::kNvtx) AddNumberedRange(scope);
    switch (RoleOfScope(scope, traits)) {
      case ScopeRole::kStep:
        return AddStepMarker(scope);
      case ScopeRole::kBackendCollective:
      case ScopeRole::kNumberedCollective:
        return AddCollective(CollectiveSource::kBackend, scope);
      case ScopeRole::kNamedCollective:
        return AddCollective(CollectiveSource::kName, scope);
      case ScopeRole::kPlain:
        return;
    }
  }

  void AddNumberedRange(const DecodedEvent& range) {
    const std::optional<int64_t> number = StepNumberIn(analysis_.names_[range.name]);
    if (!number || range.Has(kCutField) || range.selected_ps != range.ps()) return;
    analysis_.steps_.repeats().AddNumberedRange(range, *number, ThreadKey());
  }

  int64_t IntStatOr(const Row& row, absl::string_view key, int64_t fallback) const {
    const std::optional<StatValue> value = chunk_.FindStat(row, key);
    return value && value->is_integer() ? value->AsInt() : fallback;
  }

  bool HasTrueStart(const DecodedEvent& event) {
    const std::string& cut = analysis_.names_[decoder_.TextOf(event, kCutField)];
    return event.start_ps >= decoder_.selected().start_ps && cut != kCutAtStart &&
           cut != kCutAtBoth;
  }

  void ReadActivities(const TimeBase::PlacedRun& placed) {
    constexpr int64_t kLongestBriefNs = 1'000'000'000;
    if (line_->id == analysis_.options_.main_thread) analysis_.main_thread_key_ = ThreadKey();
    IterationFinder& iterations = analysis_.steps_.iterations();
    for (const Row& row : placed.rows) {
      const DecodedEvent event = Decode(placed, row);
      const auto kind = StepActivity::KindOf(chunk_.types[row.type].name);
      if (!kind || !Counts(event)) continue;
      StepActivity activity{decoder_.SelectedPartOf(event), ThreadKey()};
      activity.kind = *kind;
      activity.count = IntStatOr(row, stat::kPhaseCount, -1);
      const int64_t brief_ns = IntStatOr(row, stat::kBriefCollectionsNs, 0);
      activity.brief_ps = std::clamp<int64_t>(brief_ns, 0, kLongestBriefNs) * 1000;
      activity.has_start = HasTrueStart(event);
      activity.has_end = !event.Has(kCutField) && activity.end_ps == event.end_ps;
      analysis_.steps_.AddActivity(activity);
      if (kind == StepActivity::Kind::kLoading) {
        iterations.AddLoaderCall(event.start_ps, activity.thread);
      } else if (kind == StepActivity::Kind::kBackward) {
        iterations.AddBackwardOp(event.start_ps);
      }
    }
  }

  // A job with no other sign of its steps may show them by the collectives that it issues.
  void ReadCollectiveStarts(const TimeBase::PlacedRun& placed) {
    for (const Row& row : placed.rows) {
      const DecodedEvent event = Decode(placed, row);
      // A quiet group reports its progress every second, which would pass for a loop.
      const bool is_progress = event.Has(kCommunicatorField) && !event.Has(kCollectiveField);
      if (!Counts(event) || !HasTrueStart(event) || is_progress) continue;
      const StatValue group = chunk_.FindStat(row, stat::kGroupName).value_or(StatValue());
      // Abseil's hashes differ from run to run, and the choice among the kinds must not.
      const std::hash<std::string> hash;
      const uint64_t kind = hash(absl::StrCat(chunk_.types[row.type].name, " ", group.text, " ",
                                              IntStatOr(row, stat::kCollectiveBytes, 0)));
      analysis_.steps_.repeats().AddCollective(event.start_ps, kind, ThreadKey());
    }
  }

  void ReadDeviceWork(const TimeBase::PlacedRun& placed) {
    auto& devices = analysis_.devices_;
    const int32_t device =
        devices.try_emplace({chunk_.plane_id, chunk_.plane_name}, devices.size()).first->second;
    DeviceSteps& device_steps = analysis_.steps_.device_steps();
    for (const Row& row : placed.rows) {
      const DecodedEvent work = Decode(placed, row);
      // Work of no length could not be timed, so not even its start can be trusted.
      if (!Counts(work) || work.ps() == 0) continue;
      if (work.Has(kStepField))
        device_steps.Add(work.Int(kStepField), decoder_.SelectedPartOf(work));
      if (work.device_kind() == DeviceWorkKind::kCommunication) {
        // Decoding it again lets the compiler keep `work` in registers for all other kernels.
        AddCollective(CollectiveSource::kKernel, Decode(placed, row), device);
      }
    }
  }

  void AddStepMarker(const DecodedEvent& event) {
    // Only the name tells apart imported lines that share an id.
    const absl::string_view name =
        line_->kind == LineKind::kImported ? absl::string_view(line_->name) : "";
    const uint64_t thread = ThreadKey();
    analysis_.steps_.AddMarker(ReadStepMarker(decoder_, event, line_->kind),
                               absl::HashOf(thread, line_->kind, name), thread);
  }

  // On the NCCL line a collective lasts from when it was queued, so its length includes the wait
  // for earlier work, and a healthy job has several open at the stop. Only its start is used, and
  // only if the window holds that.
  void AddQueuedCollective(DecodedEvent event) {
    if (!HasTrueStart(event)) return;
    event.end_ps = event.start_ps;
    event.selected_ps = 0;
    event.fields &= ~(1U << kCutField);
    AddCollective(CollectiveSource::kPlugin, event);
  }

  void AddCollective(CollectiveSource source, const DecodedEvent& event,
                     int32_t device = Collective::kOnHost) {
    analysis_.collectives_.Add(source, decoder_, event, device);
  }

  uint64_t ThreadKey() const { return ThreadKeyOf(chunk_, *line_); }

  ProcessAnalysis& analysis_;
  const Chunk& chunk_;
  const TimeBase time_base_;
  EventDecoder decoder_;
  ChunkMemos memos_;
  std::vector<uint8_t> type_may_matter_;
  std::vector<uint8_t> shape_may_matter_;
  const LineInfo* line_ = nullptr;  // Of the run that is being read.
};

ProcessAnalysis::ProcessAnalysis(const Options& options, Names& names, MemoryBudget& budget)
    : options_(options),
      names_(names),
      steps_(options.selected, options.max_kept, options.max_pending_steps, budget),
      collectives_(options.max_collectives.value_or(options.max_kept),
                   options.keeps_latest_collectives) {}

void ProcessAnalysis::AddChunk(const Chunk& chunk) {
  ChunkReader reader(*this, chunk);
  for (const Run& run : chunk.runs) {
    if (!run.rows.empty()) reader.Read(run);
  }
  steps_.EndChunk();
}

ProcessSummary ProcessAnalysis::Finish() {
  CollectiveSummary found = collectives_.Finish();
  StepSummary steps = steps_.Finish(main_thread_key_, found.collectives);
  ProcessSummary summary{std::move(steps), std::move(found)};
  // Which GPU was seen first is an accident of delivery, so they are numbered again by their ids.
  std::vector<int32_t> final_numbers(devices_.size());
  int32_t next_number = 0;
  for (const auto& [plane, device] : devices_) final_numbers[device] = next_number++;
  const auto renumber = [&](Collective& item) {
    if (item.device != Collective::kOnHost) item.device = final_numbers[item.device];
  };
  for (Collective& item : summary.collectives) renumber(item);
  for (Collective& item : summary.open) renumber(item);
  for (CollectiveSeries& series : summary.series) renumber(series.last);
  return summary;
}

}  // namespace planetrace::analysis
