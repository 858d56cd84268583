#include "client/session/torch_import.h"

#include <cmath>

#include "absl/numeric/int128.h"
#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "client/session/torch_event.h"
#include "client/session/torch_join.h"
#include "proto/common/outcome.h"
#include "proto/common/status.h"
#include "proto/common/text.h"
#include "proto/common/units.h"
#include "proto/xplane/vocabulary.h"

namespace planetrace {
namespace {

constexpr int64_t kMaxTraceSpanPs = int64_t{5} * 86400 * 1'000'000'000'000;
constexpr int64_t kMaxTraceDevices = 1024;
// Of threads, of events that have begun, and of flows that teach thread numbers.
constexpr size_t kMaxTraceTableSize = 1 << 18;
constexpr int64_t kFirstSpareLine = int64_t{1} << 30;

// Exact, from a decimal number of microseconds.
std::optional<absl::int128> ParsePicoseconds(absl::string_view text) {
  constexpr int64_t kMaxUs = kLatestImportNs / 1000;
  const size_t point = std::min(text.find('.'), text.size());
  const absl::string_view digits = text.substr(std::min(point + 1, text.size()));
  if (int64_t us = 0; absl::SimpleAtoi(text.substr(0, point), &us) && us < kMaxUs && us > -kMaxUs &&
                      std::all_of(digits.begin(), digits.end(), absl::ascii_isdigit)) {
    int64_t ps = 0;
    for (size_t i = 0; i < 6; ++i) ps = ps * 10 + (i < digits.size() ? digits[i] - '0' : 0);
    return absl::int128(us) * 1'000'000 + (text[0] == '-' ? -ps : ps);
  }
  double us = 0;
  if (!absl::SimpleAtod(text, &us) || !(std::abs(us) < kMaxUs)) return std::nullopt;
  return absl::int128(std::round(us * 1e6));
}

// The first pass: events into a scratch session as they come, and the rest into `output`.
class TorchStager {
 public:
  TorchStager(ImportedHost& staged, ImportedHost& output) : staged_(staged), output_(output) {}

  absl::Status Add(const JsonRecord& record) {
    const JsonFields& fields = record.fields;
    if (record.section == kTraceEvents) return AddEvent(record);
    if (record.section == "deviceProperties") {
      const int64_t id = fields.Integer("id").value_or(-1);
      if (id >= 0 && id < kMaxTraceDevices) {
        ChunkBuilder& plane = descriptions_.insert_or_assign(id, ChunkBuilder("")).first->second;
        for (const NamedStat& stat : DeviceStatsOf(fields)) plane.AddPlaneStat(stat);
      }
    } else if (record.section == "distributedInfo") {
      output_.process().set_rank(static_cast<int32_t>(fields.Integer("rank").value_or(kNoRank)));
      output_.process().set_world_size(
          static_cast<int32_t>(fields.Integer("world_size").value_or(0)));
    } else if (record.section.empty()) {
      const int64_t base_ns = fields.Integer("baseTimeNanoseconds").value_or(0);
      if (base_ns > 0 && base_ns < kLatestImportNs) facts_.base_ns = base_ns;
      if (const auto name = fields.Text("host_name"); !name.empty()) host_name_ = std::string(name);
    }
    return absl::OkStatus();
  }

  absl::Status Finish() {
    for (auto& [key, events] : begun_) {
      for (Begun& event : events) RETURN_IF_ERROR(End(event, last_ps_, /*is_cut=*/true));
    }
    ApplyNames();
    // Kineto lists every card of the machine, used or not.
    for (const auto& [id, staged_plane] : devices_) {
      const auto described = descriptions_.find(id);
      if (described == descriptions_.end()) continue;
      ChunkBuilder& plane = output_.PlaneOf(absl::StrCat(kGpuPlanePrefix, id), id);
      const Chunk& description = described->second.chunk();
      for (const Stat& stat : description.plane_stats)
        plane.AddPlaneStat(description.Resolve(stat));
    }
    for (const auto& [id, flow] : flows_) {
      if (flow.line && flow.number != 0) facts_.torch_threads[*flow.line] = flow.number;
    }
    if (facts_.torch_threads.empty()) facts_.default_torch_thread = last_forward_thread_;
    v1::Process& process = output_.process();
    process.set_pid(static_cast<int32_t>(pid_.value_or(0)));
    if (process.dropped() > 0) {
      Degrade(process, kPartial,
              Plural(process.dropped(), "event") + " of its trace had no usable time or device");
    }
    return absl::OkStatus();
  }

  bool has_events() const { return zero_ns_.has_value(); }
  const TorchTraceFacts& facts() const { return facts_; }
  const std::string& host_name() const { return host_name_; }

 private:
  struct Place {
    std::optional<int64_t> device;
    LineInfo line;
  };
  // Only other writers of this format split an event into a begin and an end.
  struct Begun {
    Place place;
    int64_t start_ps = 0;
    std::string name;
    std::vector<std::tuple<std::string, StatValue, std::string>> stats;
  };
  struct AutogradFlow {
    std::optional<int64_t> line;
    int64_t number = 0;
  };

  absl::Status AddEvent(const JsonRecord& record) {
    const absl::string_view phase = record.fields.Text("ph");
    if (phase == "M") return AddMetadata(record);
    if (phase == "s" || phase == "f" || phase == "t") return AddFlow(record, phase == "s");
    if (phase.size() != 1 || !absl::StrContains("XiIRnCBEbe", phase)) {
      ++(*output_.process().mutable_counts())["trace events of other kinds"];
      return absl::OkStatus();
    }
    event_.Translate(record);
    const std::optional<int64_t> start_ps = StartOf(record);
    const absl::int128 duration_ps = ParsePicoseconds(record.fields.Text("dur")).value_or(0);
    const int64_t device = event_.device().value_or(0);
    if (!start_ps || duration_ps > kMaxTraceSpanPs || device < 0 || device >= kMaxTraceDevices) {
      return Drop();
    }
    Place place{event_.device(), {LineIdOf(record), event_.kind(), "", *zero_ns_}};
    if (place.device) place.line.id = record.args.Integer("stream").value_or(place.line.id);
    if (phase == "C") return AddCounter(record, *start_ps);
    if (absl::StrContains("BEbe", phase)) return AddHalf(record, phase[0], place, *start_ps);
    if (duration_ps < 0) event_.stats().push_back({stat::kCut, StatValue::Text("stop")});
    return Write(place, *start_ps, duration_ps < 0 ? 0 : static_cast<int64_t>(duration_ps),
                 event_.name(), event_.stats());
  }

  absl::Status Drop() {
    output_.process().set_dropped(output_.process().dropped() + 1);
    return absl::OkStatus();
  }

  std::optional<int64_t> StartOf(const JsonRecord& record) {
    const std::optional<absl::int128> time_ps = ParsePicoseconds(record.fields.Text("ts"));
    if (!time_ps) return std::nullopt;
    if (!zero_ns_) zero_ns_ = static_cast<int64_t>(*time_ps / 1000);
    const absl::int128 start_ps = *time_ps - absl::int128(*zero_ns_) * 1000;
    // CUPTI gives 0 to a kernel that it could not time.
    const bool is_untimed = *time_ps == 0 && event_.device() && *zero_ns_ > 60'000'000'000;
    if (is_untimed || start_ps > kMaxTraceSpanPs || start_ps < -kMaxTraceSpanPs)
      return std::nullopt;
    return static_cast<int64_t>(start_ps);
  }

  // The thread's id, unless that is no number or belongs to a second process.
  int64_t LineIdOf(const JsonRecord& record) {
    const std::optional<int64_t> pid = record.fields.Integer("pid");
    const std::optional<int64_t> tid = record.fields.Integer("tid");
    if (tid && event_.device()) return *tid;
    if (!pid_ && event_.kind() != LineKind::kOverhead) pid_ = pid;
    if (tid && pid == pid_) return *tid;
    if (tid && pid && event_.kind() != LineKind::kOverhead && output_.host().notes().empty()) {
      output_.host().add_notes("its trace holds several processes, which are read as one");
    }
    return SpareLineOf(record);
  }

  int64_t SpareLineOf(const JsonRecord& record) {
    if (spare_lines_.size() >= kMaxTraceTableSize) return kFirstSpareLine;
    const absl::string_view tid = record.fields.Text("tid");
    const auto [entry, is_new] = spare_lines_.try_emplace(
        absl::StrCat(record.fields.Text("pid"), " ", tid), kFirstSpareLine + spare_lines_.size());
    if (is_new) {
      facts_.thread_names[entry->second] =
          record.fields.Integer("tid") ? entry->first : std::string(tid.empty() ? "Profiler" : tid);
    }
    return entry->second;
  }

  // These may come before the first event, which tells the host's pid from those of its devices.
  absl::Status AddMetadata(const JsonRecord& record) {
    const absl::string_view what = record.fields.Text("name");
    if ((what != "process_name" && what != "thread_name") || names_.size() >= kMaxTraceTableSize) {
      return absl::OkStatus();
    }
    const absl::string_view tid = what == "thread_name" ? record.fields.Text("tid") : "";
    names_[{std::string(record.fields.Text("pid")), std::string(tid)}] =
        ValidUtf8(absl::StripAsciiWhitespace(record.args.Text("name")));
    return absl::OkStatus();
  }

  void ApplyNames() {
    for (const auto& [key, name] : names_) {
      const auto& [pid, tid] = key;
      const bool is_main = pid_ && pid == absl::StrCat(*pid_);
      if (int64_t id = 0; is_main && absl::SimpleAtoi(tid, &id)) {
        facts_.thread_names[id] = name;
      } else if (is_main && tid.empty()) {
        output_.process().set_command(name);
      } else if (const auto spare = spare_lines_.find(absl::StrCat(pid, " ", tid));
                 spare != spare_lines_.end()) {
        facts_.thread_names[spare->second] = name;
      }
    }
  }

  // Launches are found by correlation id, and forward ops by sequence number. Only these flows tell
  // which thread a backward op's "Fwd thread id" means; each end comes right after its op.
  absl::Status AddFlow(const JsonRecord& record, bool is_start) {
    const std::optional<int64_t> id = record.fields.Integer("id");
    const absl::string_view category = record.fields.Text("cat");
    if (!id || (category != "fwdbwd" && category != "forward_backward")) return absl::OkStatus();
    if (flows_.size() >= kMaxTraceTableSize && !flows_.contains(*id)) return absl::OkStatus();
    if (is_start) {
      flows_[*id].line = record.fields.Integer("tid");
    } else {
      flows_[*id].number = last_forward_thread_;
    }
    return absl::OkStatus();
  }

  absl::Status AddCounter(const JsonRecord& record, int64_t time_ps) {
    const Place place{std::nullopt, {0, LineKind::kCounters, "", *zero_ns_}};
    const absl::string_view name = record.fields.Text("name");
    for (const JsonField& series : record.args) {
      if (!series.is_number) continue;
      const bool is_plain = series.key == name || series.key == stat::kCounterValue;
      RETURN_IF_ERROR(Write(place, time_ps, 0,
                            is_plain ? std::string(name) : absl::StrCat(name, " ", series.key),
                            {{stat::kCounterValue, series.ToStat()}}));
    }
    return absl::OkStatus();
  }

  absl::Status AddHalf(const JsonRecord& record, char phase, Place place, int64_t time_ps) {
    const JsonFields& fields = record.fields;
    const bool is_async = absl::ascii_islower(phase);
    const std::string key =
        is_async ? absl::StrCat(fields.Text("cat"), " ", fields.Text("id"), fields.Text("id2"))
                 : absl::StrCat(fields.Text("pid"), "/", fields.Text("tid"));
    if (is_async && !place.device) place.line.kind = LineKind::kRanges;
    if (absl::ascii_tolower(phase) == 'b') {
      if (begun_count_ >= kMaxTraceTableSize) return Drop();
      ++begun_count_;
      Begun& event = begun_[key].emplace_back(Begun{place, time_ps, std::string(event_.name())});
      for (const NamedStat& stat : event_.stats()) {
        event.stats.emplace_back(stat.key, stat.value, stat.value.text);
      }
      return absl::OkStatus();
    }
    const auto found = begun_.find(key);
    if (found == begun_.end()) return absl::OkStatus();  // It began before the trace.
    RETURN_IF_ERROR(End(found->second.back(), time_ps, /*is_cut=*/false));
    --begun_count_;
    found->second.pop_back();
    if (found->second.empty()) begun_.erase(found);
    return absl::OkStatus();
  }

  absl::Status End(const Begun& event, int64_t end_ps, bool is_cut) {
    std::vector<NamedStat> stats;
    for (const auto& [key, value, text] : event.stats) {
      stats.push_back({key, {value.kind, value.bits, text}});
    }
    if (is_cut) stats.push_back({stat::kCut, StatValue::Text("stop")});
    return Write(event.place, event.start_ps, std::max<int64_t>(end_ps - event.start_ps, 0),
                 event.name, stats);
  }

  absl::Status Write(const Place& place, int64_t start_ps, int64_t duration_ps,
                     absl::string_view name, const std::vector<NamedStat>& stats) {
    for (const NamedStat& stat : stats) {
      if (stat.key == stat::kForwardThread) last_forward_thread_ = stat.value.AsInt();
    }
    last_ps_ = std::max(last_ps_, start_ps + duration_ps);
    const uint32_t process = place.device ? kStagedDeviceEvents : kStagedHostEvents;
    ChunkBuilder*& plane = place.device ? devices_[*place.device] : host_plane_;
    if (plane == nullptr) {
      plane =
          &staged_.PlaneOf(place.device ? absl::StrCat(kGpuPlanePrefix, *place.device) : kHostPlane,
                           place.device.value_or(0), process);
    }
    plane->Add(plane->RunOf(place.line), start_ps, duration_ps, name, stats);
    return staged_.FlushIfFull(*plane, process);
  }

  ImportedHost& staged_;
  ImportedHost& output_;
  TorchEvent event_;
  TorchTraceFacts facts_;
  std::string host_name_;
  std::optional<int64_t> pid_;
  std::optional<int64_t> zero_ns_;  // The time of the first event.
  int64_t last_ps_ = 0;
  int64_t last_forward_thread_ = 0;
  ChunkBuilder* host_plane_ = nullptr;
  std::map<int64_t, ChunkBuilder*> devices_;
  std::map<int64_t, ChunkBuilder> descriptions_;
  absl::flat_hash_map<std::string, int64_t> spare_lines_;
  std::map<std::pair<std::string, std::string>, std::string> names_;  // By pid and tid.
  std::map<int64_t, AutogradFlow> flows_;
  std::map<std::string, std::vector<Begun>> begun_;
  size_t begun_count_ = 0;
};

}  // namespace

absl::StatusOr<ImportedHost> ImportTorchTrace(InputFile& input) {
  ASSIGN_OR_RETURN(ImportedHost staging, ImportedHost::Create());
  ASSIGN_OR_RETURN(ImportedHost output, ImportedHost::Create());
  TorchStager stager(staging, output);
  RETURN_IF_ERROR(
      ReadTraceJson(input, [&](const JsonRecord& record) { return stager.Add(record); }));
  if (!stager.has_events()) return ForeignFileError(input.path(), "JSON with no trace events");
  RETURN_IF_ERROR(stager.Finish());
  RETURN_IF_ERROR(staging.Close("staged"));
  ASSIGN_OR_RETURN(Session staged, std::move(staging).Finish());
  RETURN_IF_ERROR(JoinTorchEvents(staged, stager.facts(), output));

  const std::string stem = ProfileStem(input.path());
  std::string name = stager.host_name().empty() ? stem : stager.host_name();
  // Each trace is a host of its own, even where ranks shared a machine.
  if (!stager.host_name().empty() && output.process().rank() != kNoRank) {
    absl::StrAppend(&name, "-rank", output.process().rank());
  }
  output.clues().path = input.path();
  output.clues().machine = stager.host_name();
  RETURN_IF_ERROR(output.Close(name));
  return output;
}

}  // namespace planetrace
