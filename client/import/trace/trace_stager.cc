#include "client/import/trace/trace_stager.h"

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "proto/base/status.h"
#include "proto/base/text.h"
#include "proto/xplane/annotation.h"
#include "proto/xplane/vocabulary.h"
#include "re2/re2.h"

namespace planetrace {
namespace {

constexpr size_t kMaxTracePids = 1 << 16;
constexpr size_t kMaxTraceNameBytes = 1024;

// The phases of the Trace Event Format.
constexpr absl::string_view kTimedPhases = "XiIRnC";
constexpr absl::string_view kHalfPhases = "BEbeSF";
constexpr absl::string_view kFlowPhases = "stf";
constexpr absl::string_view kUnusedPhases = "NODPVvcTp()=";

std::string ShortName(absl::string_view text) {
  return ValidUtf8(absl::StripAsciiWhitespace(text.substr(0, kMaxTraceNameBytes)));
}

}  // namespace

TraceStager::TraceStager(ImportedHost scratch)
    : stager_(std::move(scratch)),
      pairs_([this](const TraceHalf& begin, std::optional<absl::int128> end_ps) {
        return AddPair(begin, end_ps);
      }) {}

absl::Status TraceStager::Add(const JsonRecord& record) {
  if (record.section == TraceSection::kEvent) return AddEvent(record);
  AddTopLevel(record);
  return absl::OkStatus();
}

void TraceStager::AddTopLevel(const JsonRecord& record) {
  const JsonFields& fields = record.fields;
  const auto int32_or = [&](absl::string_view key, int32_t absent) {
    const int64_t value = fields.Integer(key).value_or(-1);
    return value >= 0 && value <= INT32_MAX ? static_cast<int32_t>(value) : absent;
  };
  if (record.section == TraceSection::kDevice && IsDeviceNumber(int32_or("id", -1))) {
    ChunkBuilder plane("");
    for (const NamedStat& stat : DeviceStatsOf(fields)) plane.AddPlaneStat(stat);
    trace_.device_descriptions[int32_or("id", -1)] = plane.Finish();
  } else if (record.section == TraceSection::kDistributedInfo) {
    trace_.rank = int32_or("rank", kNoRank);
    trace_.world_size = int32_or("world_size", 0);
    // Each rank lists only the groups that it is in, so the lists themselves cannot be compared.
    trace_.process_groups = ShortName(absl::StrCat(
        fields.Text("backend"), " ", fields.Text("nccl_version"), " ", fields.Text("pg_count")));
  } else if (record.section == TraceSection::kValue && !fields.empty()) {
    const auto& [key, text, is_number] = *fields.begin();
    if (key == kShortfallsKey) trace_.shortfalls = std::string(text);
    if (key == "host_name") trace_.host_name = ShortName(text);
    if (key == "PT_PROFILER_JOB_NAME" || key == "PT_PROFILER_JOB_VERSION" ||
        key == "PT_PROFILER_JOB_ATTEMPT_INDEX") {
      trace_.job_variables[std::string(key)] = ShortName(text);
    }
    if (double base_ns = 0; key == "baseTimeNanoseconds" && absl::SimpleAtod(text, &base_ns) &&
                            base_ns > 0 && base_ns < kLatestImportNs) {
      // It is no integer if a tool that rewrote the trace put it through a double.
      trace_.base_ns = fields.Integer(key).value_or(static_cast<int64_t>(base_ns));
    }
  }
}

absl::Status TraceStager::AddEvent(const JsonRecord& record) {
  const absl::string_view text = record.fields.Text("ph");
  const char phase = text.size() == 1 ? text[0] : '?';
  const auto is_one_of = [&](absl::string_view phases) { return absl::StrContains(phases, phase); };
  const bool is_lost = record.loss == JsonLoss::kEvent;
  if (is_one_of(kUnusedPhases)) {
    ++trace_.counts["trace events of other kinds"];
    return absl::OkStatus();
  }
  const bool is_timed = is_one_of(kTimedPhases) || is_one_of(kHalfPhases);
  if (is_timed ? is_lost : phase != 'M' && !is_one_of(kFlowPhases)) {
    // XLA ends its array with an empty object, to spare itself the last comma.
    if (is_lost || !record.fields.empty() || !record.args.empty()) ++trace_.broken_events;
    return absl::OkStatus();
  }
  if (is_lost) return absl::OkStatus();
  const std::optional<int> pid = PidOf(record.fields.Text("pid"));
  if (!pid) {
    trace_.excess_events += is_timed ? 1 : 0;
  } else if (is_timed) {
    return AddTimedEvent(record, phase, *pid);
  } else if (phase == 'M') {
    AddMetadata(record, *pid);
  } else {
    AddFlow(record, phase == 's', *pid);
  }
  return absl::OkStatus();
}

absl::Status TraceStager::AddTimedEvent(const JsonRecord& record, char phase, int pid) {
  event_.Translate(record, trace_.pids[pid].number);
  if (event_.category() == TraceCategory::kStackSample) {
    ++trace_.counts["slices of stack samples"];
    return absl::OkStatus();
  }
  if (event_.category() == TraceCategory::kProfilerMark) {
    ++trace_.counts[kProfilerMarksCount];
    return absl::OkStatus();
  }
  const std::optional<absl::int128> start_ps = ParsePicoseconds(record.fields.Text("ts"));
  const absl::string_view duration = phase == 'X' ? record.fields.Text("dur") : "0";
  // Chrome leaves out the duration of an event that had not ended, and Kineto made it negative.
  const std::optional<absl::int128> duration_ps =
      duration.empty() && !record.was_repaired ? -1 : ParsePicoseconds(duration);
  // A device reports only work that has ended, so there such a duration is simply wrong.
  const bool is_untimed_work = event_.kind() == LineKind::kStream && phase == 'X' &&
                               (duration_ps < 0 || (start_ps == 0 && duration_ps == 0));
  if (!start_ps || !duration_ps || is_untimed_work ||
      !IsDeviceNumber(event_.device().value_or(0))) {
    ++trace_.untimed_events;
    return absl::OkStatus();
  }
  has_events_ = true;
  if (record.loss == JsonLoss::kArguments) ++trace_.events_with_lost_arguments;
  if (phase == 'C') return AddCounter(record, pid, *start_ps);
  const std::optional<int64_t> line = event_.stream() ? event_.stream() : LineOf(record, pid);
  if (!line) {
    ++trace_.excess_events;
    return absl::OkStatus();
  }
  const TracePlace place{pid, event_.category(), event_.device(), *line, event_.kind()};
  if (absl::StrContains(kHalfPhases, phase)) return AddHalf(record, phase, place, *start_ps);
  if (*duration_ps < 0) event_.stats().push_back({stat::kCut, StatValue::Text("stop")});
  return stager_.Write(place, *start_ps, *duration_ps, event_.name(), event_.stats());
}

std::optional<int> TraceStager::PidOf(absl::string_view text) {
  text = WithoutZeroFraction(text.substr(0, kMaxTraceNameBytes));
  if (!trace_.pids.empty() && trace_.pids[last_pid_].text == text) return last_pid_;
  if (const auto found = pids_.find(text); found != pids_.end()) return last_pid_ = found->second;
  if (pids_.size() >= kMaxTracePids) return std::nullopt;
  TracePid& pid = trace_.pids.emplace_back(TracePid{std::string(text)});
  static const LazyRE2 kPrefixed = {R"(\[([^\]]+)\] ?(.*))"};
  std::string rest = pid.text;
  RE2::FullMatch(pid.text, *kPrefixed, &pid.prefix, &rest);
  if (int64_t number = 0; absl::SimpleAtoi(rest, &number)) pid.number = number;
  return last_pid_ = pids_[text] = static_cast<int>(trace_.pids.size() - 1);
}

std::optional<int64_t> TraceStager::LineOf(const JsonRecord& record, int pid) {
  if (const std::optional<int64_t> tid = record.fields.Integer("tid")) return tid;
  const std::pair key(pid, ShortName(record.fields.Text("tid")));
  if (const auto found = spare_lines_.find(key); found != spare_lines_.end()) return found->second;
  if (spare_lines_.size() >= kMaxTraceTableSize) return std::nullopt;
  const int64_t line = kFirstSpareLine + std::ssize(spare_lines_);
  trace_.pids[pid].thread_names[line] = key.second;
  return spare_lines_[key] = line;
}

void TraceStager::AddMetadata(const JsonRecord& record, int pid) {
  const absl::string_view what = record.fields.Text("name");
  if (what == "process_name") trace_.pids[pid].name = ShortName(record.args.Text("name"));
  if (what == "process_labels") trace_.pids[pid].labels = ShortName(record.args.Text("labels"));
  if (what != "thread_name" || ++thread_names_ > kMaxTraceTableSize) return;
  if (const std::optional<int64_t> line = LineOf(record, pid)) {
    trace_.pids[pid].thread_names[*line] = ShortName(record.args.Text("name"));
  }
}

// Launches are found by correlation id, and forward ops by sequence number. Only these flows tell
// which thread a backward op's "Fwd thread id" means; each end comes right after its op.
void TraceStager::AddFlow(const JsonRecord& record, bool is_start, int pid) {
  const absl::string_view category = record.fields.Text("cat");
  if (category != "fwdbwd" && category != "forward_backward") return;
  const std::optional<int64_t> id = record.fields.Integer("id");
  if (!id || (flows_.size() >= kMaxTraceTableSize && !flows_.contains({pid, *id}))) return;
  if (is_start) {
    flows_[{pid, *id}].line = record.fields.Integer("tid");
  } else {
    flows_[{pid, *id}].number = trace_.pids[pid].default_torch_thread;
  }
}

absl::Status TraceStager::AddCounter(const JsonRecord& record, int pid, absl::int128 time_ps) {
  const absl::string_view id = record.fields.Text("id");
  const std::string name = absl::StrCat(record.fields.Text("name"), id.empty() ? "" : " ", id);
  // Kineto's hardware counters have the same names on each card, under the pid "GPU 3 Counters".
  const TracePid& owner = trace_.pids[pid];
  absl::string_view card = owner.number ? owner.name : owner.text;
  if (!absl::ConsumeSuffix(&card, "Counters")) card = "";
  bool has_value = false;
  for (const JsonField& series : record.args) {
    const StatValue value = ParseStatValue(series.text);
    if (value.is_text()) continue;
    has_value = true;
    const bool is_plain =
        series.key.empty() || series.key == name || series.key == stat::kCounterValue;
    RETURN_IF_ERROR(
        stager_.Write({.pid = pid, .kind = LineKind::kCounters}, time_ps, 0,
                      absl::StrCat(card, name, is_plain ? "" : " ", is_plain ? "" : series.key),
                      {{stat::kCounterValue, value}}));
  }
  if (!has_value) ++trace_.counts["counter samples with no number"];
  return absl::OkStatus();
}

absl::Status TraceStager::AddHalf(const JsonRecord& record, char phase, TracePlace place,
                                  absl::int128 time_ps) {
  const JsonFields& fields = record.fields;
  const bool is_async = phase != 'B' && phase != 'E';
  if (is_async && !place.device) place.kind = LineKind::kRanges;
  TraceHalf half{.is_begin = phase == 'B' || phase == 'b' || phase == 'S',
                 .key = is_async
                            ? absl::StrCat(fields.Text("cat"), " ", fields.Text("scope"), " ",
                                           fields.Text("id"), fields.Text("id2"))
                            : absl::StrCat(place.pid, "/", WithoutZeroFraction(fields.Text("tid"))),
                 .is_async = is_async,
                 .place = place,
                 .time_ps = time_ps,
                 .name = std::string(event_.name())};
  // An end that has no arguments must not replace the begin's with the defaults of a translation.
  if (half.is_begin || !record.args.empty()) {
    for (const NamedStat& stat : event_.stats()) {
      half.stats.push_back({std::string(stat.key), stat.value, std::string(stat.value.text)});
    }
  }
  stager_.eras().Add(time_ps, 0);
  return pairs_.Add(std::move(half));
}

absl::Status TraceStager::AddPair(const TraceHalf& begin, std::optional<absl::int128> end_ps) {
  std::vector<NamedStat> stats;
  stats.reserve(begin.stats.size() + 1);
  for (const auto& [key, value, text] : begin.stats) {
    stats.push_back({key, {value.kind, value.bits, text}});
  }
  if (!end_ps) {
    const TraceEras::Era& era = stager_.eras()[stager_.eras().Largest()];
    end_ps = absl::int128(era.origin_ns) * 1000 + era.latest_ps;
    stats.push_back({stat::kCut, StatValue::Text("stop")});
  }
  return stager_.Write(begin.place, begin.time_ps, *end_ps - begin.time_ps, begin.name, stats);
}

absl::StatusOr<StagedTrace> TraceStager::Finish() && {
  RETURN_IF_ERROR(pairs_.Finish());
  trace_.excess_events += pairs_.dropped();
  if (pairs_.lone_ends() > 0) {
    trace_.counts["ends of events that began before the trace"] = pairs_.lone_ends();
  }
  for (const auto& [key, flow] : flows_) {
    if (flow.line && flow.number != 0)
      trace_.pids[key.first].torch_threads[*flow.line] = flow.number;
  }
  for (TracePid& pid : trace_.pids) {
    if (!pid.torch_threads.empty()) pid.default_torch_thread = 0;
  }
  return std::move(stager_).Finish();
}

}  // namespace planetrace
