#include "client/export/chrome_writer.h"

#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "client/session/import_marks.h"
#include "proto/base/contract.h"
#include "proto/base/status.h"
#include "proto/xplane/vocabulary.h"
#include "re2/re2.h"

namespace planetrace {
namespace {

constexpr size_t kJsonBufferBytes = 1 << 18;
// Holistic Trace Analysis 0.5 puts row numbers into the narrowest type that holds the correlation
// ids, which with pandas 3 fails when those are small.
constexpr uint64_t kFirstPyTorchCorrelation = 1'000'000'000;
constexpr char kBandwidthArgument[] = "memory bandwidth (GB/s)";

// "Memcpy HtoD (Pageable -> Device)", by which Holistic Trace Analysis knows a copy.
std::string PyTorchCopyName(const Event& event) {
  static const LazyRE2 kDirection = {R"(Memcpy(\w)(?:To|2)(\w))"};
  static const LazyRE2 kKinds = {R"(kind_src:(\w+) kind_dst:(\w+))"};
  std::string from;
  std::string to;
  if (!RE2::FullMatch(event.name(), *kDirection, &from, &to)) return event.name();
  std::string name = absl::StrCat("Memcpy ", from, "to", to);
  const std::string details(event.FindStat(stat::kMemcpyDetails).value_or(StatValue()).text);
  if (!RE2::PartialMatch(details, *kKinds, &from, &to)) return name;
  from[0] = absl::ascii_toupper(from[0]);
  to[0] = absl::ascii_toupper(to[0]);
  return absl::StrCat(name, " (", from, " -> ", to, ")");
}

std::optional<int64_t> BytesMoved(const NamedStat& stat) {
  if (stat.key != stat::kMemcpyDetails && stat.key != stat::kMemsetDetails) return std::nullopt;
  static const LazyRE2 kSize = {R"((?:size|num_bytes):(\d+))"};
  int64_t bytes = 0;
  return RE2::PartialMatch({stat.value.text.data(), stat.value.text.size()}, *kSize, &bytes)
             ? std::optional(bytes)
             : std::nullopt;
}

}  // namespace

ChromeWriter::ChromeWriter(Session& session, OutputFile& output, std::optional<Rank> rank,
                           bool as_pytorch)
    : session_(session), output_(output), as_pytorch_(as_pytorch), json_(buffer_) {
  output_.Write("{\"schemaVersion\": 1,\n");
  // Holistic Trace Analysis finds the rank with a pattern that needs the space.
  if (rank) {
    output_.Write(absl::StrCat(R"("distributedInfo": {"rank": )", rank->rank, R"(, "world_size": )",
                               rank->world_size, "},\n"));
  }
  output_.Write(absl::StrCat(R"("displayTimeUnit": "ms", "baseTimeNanoseconds": )",
                             session.origin_ns(), ",\n\"traceEvents\": ["));
}

absl::Status ChromeWriter::AddProcess(int host, uint32_t process_id) {
  hosts_.insert(host);
  process_ = {};
  correlation_offset_.reset();
  EventStream stream(session_, host, process_id);
  while (const Event* event = stream.Next()) {
    AddEvent(*event);
    if (!output_.status().ok()) return output_.status();
  }
  for (auto& [key, thread] : process_.threads) AddSampleSlices(thread, thread.slicer.Finish());
  NameThreads();
  return absl::OkStatus();
}

absl::Status ChromeWriter::Finish() {
  Flush();
  output_.Write("\n],\n\"warnings\": ");
  json_.Reset(buffer_);
  json_.StartArray();
  for (const std::string& caveat : CaveatsOf(session_)) json_.String(caveat.data(), caveat.size());
  json_.EndArray();
  Flush();
  if (const FileShortfalls shortfalls = ShortfallsOfFile(session_, hosts_);
      !shortfalls.own.empty()) {
    const std::string text = absl::StrJoin(shortfalls.own, "; ");
    output_.Write(absl::StrCat(",\n\"", kShortfallsKey, "\": "));
    json_.Reset(buffer_);
    json_.String(text.data(), text.size());
    Flush();
  }
  output_.Write("}\n");
  return output_.Commit();
}

// As in PyTorch's traces, a device is a process whose pid is its number, where that is free.
int64_t ChromeWriter::PidOf(const Plane& plane) {
  const auto [entry, is_new] = process_.pids.try_emplace(plane.index);
  if (!is_new) return entry->second;
  const v1::Process* process = plane.process;
  int64_t pid = IsDevicePlane(plane)            ? plane.id
                : process && process->pid() > 0 ? process->pid()
                                                : -1;
  while (pid < 0 || pid > INT32_MAX || !taken_pids_.insert(pid).second) pid = next_spare_id_++;

  std::string name = plane.host->name();
  if (process != nullptr) absl::StrAppend(&name, " ", ProcessTitle(*process));
  if (plane.name != kHostPlane) absl::StrAppend(&name, " ", plane.name);
  const int rank = process == nullptr ? kNoRank : process->rank();
  AddMetadata("process_name", {pid}, {"name", StatValue::Text(name)});
  AddMetadata("process_sort_index", {pid}, {"sort_index", StatValue::Int(taken_pids_.size())});
  if (rank != kNoRank) {
    AddMetadata("process_labels", {pid}, {"labels", StatValue::Text(absl::StrCat("rank ", rank))});
  }
  return entry->second = pid;
}

ChromeWriter::Thread& ChromeWriter::ThreadOf(const Track& track) {
  const auto index = static_cast<size_t>(track.index);
  if (process_.thread_of_track.size() <= index) process_.thread_of_track.resize(index + 1);
  Thread*& thread = process_.thread_of_track[index];
  if (thread != nullptr) return *thread;
  thread = &process_.threads[{track.plane->index, track.line.id,
                              SharesThreadLine(track.line.kind) ? -1 : track.index}];
  if (thread->track == nullptr || thread->track->line.name.empty()) thread->track = &track;
  thread->pid = PidOf(*track.plane);
  return *thread;
}

ChromeWriter::Place ChromeWriter::PlaceOf(const Event& event) {
  const LineInfo& line = event.track->line;
  Thread& thread = ThreadOf(*event.track);
  const size_t lane = thread.lanes.Place(event.start_ps, event.end_ps(),
                                         !IsDeviceWork(*event.track), [](int64_t) {});
  if (lane == thread.tids.size()) {
    const bool keeps_id = SharesThreadLine(line.kind) || line.kind == LineKind::kStream ||
                          line.kind == LineKind::kImported;
    int64_t tid = keeps_id ? line.id : -1;
    while (tid <= 0 || tid > INT32_MAX || !process_.taken_tids.emplace(thread.pid, tid).second) {
      tid = next_spare_id_++;
    }
    thread.tids.push_back(tid);
  }
  return {thread.pid, thread.tids[lane], event.start_ps};
}

void ChromeWriter::AddEvent(const Event& event) {
  if (event.track->line.kind == LineKind::kSamples) return AddStackSample(event);
  EventLinks links(event);
  if (links.sample) return AddSample(event, *links.sample);
  // A driver call inside a runtime call has the same id, and tools expect one launch for each.
  if (links.is_launch && process_.launches.Find(*links.launch_id) != nullptr)
    links.launch_id.reset();
  const Place place = PlaceOf(event);
  const int64_t duration_ps = std::max<int64_t>(event.duration_ps, 0);
  if (as_pytorch_ && links.step && !absl::StartsWith(event.name(), "ProfilerStep#")) {
    BeginRecord("X", "user_annotation", absl::StrCat("ProfilerStep#", *links.step), place);
    PutTime("dur", duration_ps);
    EndRecord();
  }
  const absl::string_view category = CategoryOf(event, links.is_launch);
  const bool is_instant =
      duration_ps == 0 && !links.launch_id && !links.produces && !links.consumes;
  const std::string alias = as_pytorch_ && category == "gpu_memcpy" ? PyTorchCopyName(event) : "";
  BeginRecord(is_instant ? "i" : "X", category, alias.empty() ? event.name() : alias, place);
  if (is_instant) {
    Put("s", StatValue::Text("t"));
  } else {
    PutTime("dur", duration_ps);
  }
  AddArguments(event, links);
  EndRecord();
  AddFlows(links, place);
}

void ChromeWriter::AddStackSample(const Event& event) {
  Thread& thread = ThreadOf(*event.track);
  if (thread.tids.empty()) PlaceOf(event);  // That gives the thread its id.
  AddSampleSlices(thread, SliceSample(event, thread.slicer).ended);
}

// A slice is written when it ends, so after those that ended inside it. Viewers sort them.
void ChromeWriter::AddSampleSlices(const Thread& thread, std::span<const SampleSlice> slices) {
  for (const SampleSlice& slice : slices) {
    BeginRecord("X", kSampleCategory, slice.name, {thread.pid, thread.tids[0], slice.start_ps});
    PutTime("dur", slice.end_ps - slice.start_ps);
    json_.Key("args");
    json_.StartObject();
    for (const NamedStat& stat : slice.Stats()) Put(stat.key, stat.value);
    json_.EndObject();
    EndRecord();
  }
}

void ChromeWriter::AddSample(const Event& event, const StatValue& value) {
  BeginRecord("C", "counter", event.name(), {PidOf(*event.track->plane), 0, event.start_ps});
  json_.Key("args");
  json_.StartObject();
  Put(stat::kCounterValue, value);
  json_.EndObject();
  EndRecord();
}

void ChromeWriter::AddArguments(const Event& event, const EventLinks& links) {
  const Track& track = *event.track;
  const bool is_on_stream = IsDeviceWork(track) || track.line.kind == LineKind::kWaits;
  json_.Key("args");
  json_.StartObject();
  ForEachShownStat(event, [&](const Stat& shown) {
    const NamedStat stat = event.source->chunk.Resolve(shown);
    if (stat.key == stat::kCorrelationId && stat.value.is_integer() &&
        (links.launch_id || !links.is_launch)) {
      if (!correlation_offset_) {
        correlation_offset_ =
            (launching_processes_++ << 32) + (as_pytorch_ ? kFirstPyTorchCorrelation : 0);
      }
      return Put("correlation", StatValue::Uint(stat.value.bits + *correlation_offset_));
    }
    // The ProfilerStep around it is the step.
    if (as_pytorch_ && links.step && stat.key == stat::kIsRoot) return;
    // Tools take an event with a `stream` for a device's.
    const bool is_reserved = stat.key == "stream" || stat.key == "correlation";
    Put(is_reserved ? absl::StrCat(stat.key, "_") : stat.key, stat.value);
    if (const std::optional<int64_t> bytes = BytesMoved(stat)) {
      const double duration_ns =
          static_cast<double>(std::max<int64_t>(event.duration_ps, 1)) / 1000;
      Put("bytes", StatValue::Int(*bytes));
      if (event.FindStat(kBandwidthArgument)) return;
      Put(kBandwidthArgument, StatValue::Double(static_cast<double>(*bytes) / duration_ns));
    }
  });
  if (IsDevicePlane(*track.plane)) Put("device", StatValue::Int(track.plane->id));
  // A wait for the whole device has the id that CUPTI gives to no stream. Tools know that as -1.
  if (is_on_stream) Put("stream", StatValue::Int(track.line.id == UINT32_MAX ? -1 : track.line.id));
  json_.EndObject();
}

// Both ends are written once the second is met, so that a launch can have any number of arrows.
void ChromeWriter::AddFlows(const EventLinks& links, const Place& place) {
  if (links.launch_id && links.is_launch) {
    process_.launches.Put(*links.launch_id, place);
  } else if (links.launch_id) {
    AddFlow("ac2g", process_.launches.Find(*links.launch_id), place);
  }
  if (links.consumes) AddFlow("flow", process_.producers.Find(*links.consumes), place);
  if (links.produces) process_.producers.Put(*links.produces, place);
}

void ChromeWriter::AddFlow(absl::string_view category, const Place* from, const Place& to) {
  if (from == nullptr) return;
  const StatValue id = StatValue::Int(++last_flow_id_);
  BeginRecord("s", category, category, *from);
  Put("id", id);
  EndRecord();
  BeginRecord("f", category, category, to);
  Put("id", id);
  Put("bp", StatValue::Text("e"));
  EndRecord();
}

void ChromeWriter::NameThreads() {
  int64_t order = 0;
  for (const auto& [key, thread] : process_.threads) {
    const std::string title =
        absl::StrCat(LineTitle(*thread.track), SuffixOf(thread.track->line.kind));
    for (size_t lane = 0; lane < thread.tids.size(); ++lane) {
      const Place place{thread.pid, thread.tids[lane]};
      AddMetadata("thread_name", place,
                  {"name", StatValue::Text(lane == 0 ? title : title + " (overlapping)")});
      AddMetadata("thread_sort_index", place, {"sort_index", StatValue::Int(++order)});
    }
  }
}

void ChromeWriter::AddMetadata(absl::string_view what, const Place& place,
                               const NamedStat& argument) {
  BeginRecord("M", "", what, place);
  json_.Key("args");
  json_.StartObject();
  Put(argument.key, argument.value);
  json_.EndObject();
  EndRecord();
}

// One record to a line, for grep.
void ChromeWriter::BeginRecord(absl::string_view phase, absl::string_view category,
                               absl::string_view name, const Place& place) {
  if (std::exchange(has_records_, true)) buffer_.Put(',');
  buffer_.Put('\n');
  json_.Reset(buffer_);
  json_.StartObject();
  Put("ph", StatValue::Text(phase));
  if (!category.empty()) Put("cat", StatValue::Text(category));
  Put("name", StatValue::Text(name));
  Put("pid", StatValue::Int(place.pid));
  Put("tid", StatValue::Int(place.tid));
  PutTime("ts", place.time_ps);
}

void ChromeWriter::EndRecord() {
  json_.EndObject();
  if (buffer_.GetSize() >= kJsonBufferBytes) Flush();
}

void ChromeWriter::Put(absl::string_view key, const StatValue& value) {
  json_.Key(key.data(), key.size());
  if (value.is_text()) {
    json_.String(value.text.data(), value.text.size());
  } else if (value.kind == StatKind::kUint64) {
    json_.Uint64(value.bits);
  } else if (value.kind != StatKind::kDouble) {
    json_.Int64(value.AsInt());
  } else if (std::isfinite(value.AsDouble())) {
    json_.Double(value.AsDouble());
  } else {
    json_.String(value.ToString().c_str());  // JSON has no number for it.
  }
}

// In microseconds, with every digit.
void ChromeWriter::PutTime(absl::string_view key, int64_t time_ps) {
  time_ps = std::max<int64_t>(time_ps, 0);
  const int64_t fraction = time_ps % 1'000'000;
  const std::string text =
      absl::StrCat(time_ps / 1'000'000, ".",
                   fraction % 1000 == 0 ? absl::Dec(fraction / 1000, absl::kZeroPad3)
                                        : absl::Dec(fraction, absl::kZeroPad6));
  json_.Key(key.data(), key.size());
  json_.RawValue(text.data(), text.size(), rapidjson::kNumberType);
}

void ChromeWriter::Flush() {
  output_.Write({buffer_.GetString(), buffer_.GetSize()});
  buffer_.Clear();
}

}  // namespace planetrace
