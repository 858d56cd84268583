#include "client/export/chrome_writer.h"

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

}  // namespace

ChromeWriter::ChromeWriter(Session& session, OutputFile& output, std::optional<Rank> rank,
                           bool as_pytorch)
    : session_(session), output_(output), as_pytorch_(as_pytorch), arguments_(as_pytorch) {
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
  arguments_.BeginProcess();
  EventStream stream(session_, host, process_id);
  stream.DecodeAhead();
  while (const Event* event = stream.Next()) {
    AddEvent(*event);
    if (!output_.status().ok()) return output_.status();
  }
  for (auto& [key, thread] : process_.threads) AddSampleSlices(thread, thread.slicer.Finish());
  NameThreads();
  return absl::OkStatus();
}

absl::Status ChromeWriter::Finish() {
  std::vector<std::string> warnings = CaveatsOf(session_);
  for (std::string& warning : warnings) warning = JsonString(warning);
  output_.Write(absl::StrCat("\n],\n\"warnings\": [", absl::StrJoin(warnings, ","), "]"));
  if (const FileShortfalls shortfalls = ShortfallsOfFile(session_, hosts_);
      !shortfalls.own.empty()) {
    output_.Write(absl::StrCat(",\n\"", kShortfallsKey,
                               "\": ", JsonString(absl::StrJoin(shortfalls.own, "; "))));
  }
  output_.Write("}\n");
  return output_.Commit();
}

// As in PyTorch's traces, a device is a process whose pid is its number, where that is free.
int32_t ChromeWriter::PidOf(const Plane& plane) {
  const auto [entry, is_new] = process_.pids.try_emplace(plane.index);
  if (!is_new) return entry->second;
  const v1::Process* process = plane.process;
  int64_t pid = IsDevicePlane(plane)            ? plane.id
                : process && process->pid() > 0 ? process->pid()
                                                : -1;
  while (pid < 0 || pid > INT32_MAX || !taken_pids_.insert(pid).second) pid = next_spare_id_++;
  const Place place{.pid = entry->second = static_cast<int32_t>(pid)};

  std::string name = plane.host->name();
  if (process != nullptr) absl::StrAppend(&name, " ", ProcessTitle(*process));
  if (plane.name != kHostPlane) absl::StrAppend(&name, " ", plane.name);
  const int rank = process == nullptr ? kNoRank : process->rank();
  AddMetadata("process_name", place, {"name", StatValue::Text(name)});
  AddMetadata("process_sort_index", place, {"sort_index", StatValue::Int(taken_pids_.size())});
  if (rank != kNoRank) {
    AddMetadata("process_labels", place, {"labels", StatValue::Text(absl::StrCat("rank ", rank))});
  }
  return place.pid;
}

ChromeWriter::Line& ChromeWriter::LineOf(const Track& track) {
  const auto index = static_cast<size_t>(track.index);
  if (process_.lines.size() <= index) process_.lines.resize(index + 1);
  std::optional<Line>& line = process_.lines[index];
  if (!line) line = Line{TrackTraits(track)};
  return *line;
}

ChromeWriter::Thread& ChromeWriter::ThreadOf(const Track& track, Line& line) {
  Thread*& thread = line.thread;
  if (thread != nullptr) return *thread;
  thread = &process_.threads[{track.plane->index, track.line.id,
                              SharesThreadLine(track.line.kind) ? -1 : track.index}];
  if (thread->track == nullptr || thread->track->line.name.empty()) thread->track = &track;
  thread->pid = PidOf(*track.plane);
  return *thread;
}

ChromeWriter::Place ChromeWriter::PlaceOf(const Event& event, Line& line) {
  Thread& thread = ThreadOf(*event.track, line);
  const size_t lane = thread.lanes.Place(event.start_ps, event.end_ps(),
                                         !line.traits.is_device_work, [](int64_t) {});
  if (lane == thread.tids.size()) {
    const LineKind kind = line.traits.kind;
    const bool keeps_id =
        SharesThreadLine(kind) || kind == LineKind::kStream || kind == LineKind::kImported;
    int64_t tid = keeps_id ? event.track->line.id : -1;
    while (tid <= 0 || tid > INT32_MAX || !process_.taken_tids.emplace(thread.pid, tid).second) {
      tid = next_spare_id_++;
    }
    thread.tids.push_back(static_cast<int32_t>(tid));
  }
  return {thread.pid, thread.tids[lane], event.start_ps};
}

void ChromeWriter::AddEvent(const Event& event) {
  Line& line = LineOf(*event.track);
  if (line.traits.kind == LineKind::kSamples) return AddStackSample(event, line);
  EventLinks links(event, line.traits);
  if (links.sample) return AddSample(event, *links.sample);
  // A driver call inside a runtime call has the same id, and tools expect one launch for each.
  if (links.is_launch && process_.launches.Find(*links.launch_id) != nullptr)
    links.launch_id.reset();
  const Place place = PlaceOf(event, line);
  if (as_pytorch_ && links.step && !absl::StartsWith(event.name(), "ProfilerStep#")) {
    JsonText json(output_);
    BeginRecord(json);
    json.Raw(R"("ph":"X","cat":"user_annotation","name":"ProfilerStep#)")
        .Int(*links.step)
        .Raw("\"");
    PutPlace(json, place);
    json.Raw(R"(,"dur":)").Time(event.duration_ps).Raw("}");
  }
  AddSlice(event, line.traits, links, place);
  AddFlows(links, place);
}

void ChromeWriter::AddSlice(const Event& event, const TrackTraits& track, const EventLinks& links,
                            const Place& place) {
  const std::string& name = event.name();
  const uint64_t memo = MemoOfType(event, track, links.is_launch, [&] {
    return static_cast<uint64_t>(CategoryOf(name, track, links.is_launch)) << 1 |
           (IsPlainInJson(name) ? 1 : 0);
  });
  const auto category = static_cast<Category>(memo >> 1);
  const bool is_instant =
      event.duration_ps <= 0 && !links.launch_id && !links.produces && !links.consumes;
  JsonText json(output_);
  BeginRecord(json);
  json.Raw(is_instant ? R"("ph":"i","cat":")" : R"("ph":"X","cat":")");
  json.Raw(NameOf(category)).Raw(R"(","name":)");
  if (as_pytorch_ && category == Category::kGpuMemcpy) {
    json.String(PyTorchCopyName(event));
  } else {
    json.String(name, /*is_plain=*/(memo & 1) != 0);
  }
  PutPlace(json, place);
  if (is_instant) {
    json.Raw(R"(,"s":"t")");
  } else {
    json.Raw(R"(,"dur":)").Time(event.duration_ps);
  }
  json.Raw(R"(,"args":{)");
  arguments_.Put(event, track, links, json);
  json.Raw("}}");
}

void ChromeWriter::AddStackSample(const Event& event, Line& line) {
  Thread& thread = ThreadOf(*event.track, line);
  if (thread.tids.empty()) PlaceOf(event, line);  // That gives the thread its id.
  AddSampleSlices(thread, SliceSample(event, thread.slicer).ended);
}

// A slice is written when it ends, so after those that ended inside it. Viewers sort them.
void ChromeWriter::AddSampleSlices(const Thread& thread, std::span<const SampleSlice> slices) {
  for (const SampleSlice& slice : slices) {
    JsonText json(output_);
    BeginRecord(json);
    json.Raw(R"("ph":"X","cat":")").Raw(kSampleCategory).Raw(R"(","name":)").String(slice.name);
    PutPlace(json, {thread.pid, thread.tids[0], slice.start_ps});
    json.Raw(R"(,"dur":)").Time(slice.end_ps - slice.start_ps).Raw(R"(,"args":{)");
    absl::string_view comma = "";
    for (const NamedStat& stat : slice.Stats()) {
      json.Raw(std::exchange(comma, ",")).String(stat.key).Raw(":").Value(stat.value);
    }
    json.Raw("}}");
  }
}

void ChromeWriter::AddSample(const Event& event, const StatValue& value) {
  const int32_t pid = PidOf(*event.track->plane);
  JsonText json(output_);
  BeginRecord(json);
  json.Raw(R"("ph":"C","cat":"counter","name":)").String(event.name());
  PutPlace(json, {pid, 0, event.start_ps});
  json.Raw(R"(,"args":{")").Raw(stat::kCounterValue).Raw(R"(":)").Value(value).Raw("}}");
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
  const int64_t id = ++last_flow_id_;
  JsonText json(output_);
  BeginRecord(json);
  json.Raw(R"("ph":"s","cat":")").Raw(category).Raw(R"(","name":")").Raw(category).Raw("\"");
  PutPlace(json, *from);
  json.Raw(R"(,"id":)").Int(id).Raw("}");
  BeginRecord(json);
  json.Raw(R"("ph":"f","cat":")").Raw(category).Raw(R"(","name":")").Raw(category).Raw("\"");
  PutPlace(json, to);
  json.Raw(R"(,"id":)").Int(id).Raw(R"(,"bp":"e"})");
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
  JsonText json(output_);
  BeginRecord(json);
  json.Raw(R"("ph":"M","name":)").String(what);
  PutPlace(json, place);
  json.Raw(R"(,"args":{)").String(argument.key).Raw(":").Value(argument.value).Raw("}}");
}

// One record to a line, for grep.
void ChromeWriter::BeginRecord(JsonText& json) {
  if (std::exchange(has_records_, true)) json.Raw(",");
  json.Raw("\n{");
}

void ChromeWriter::PutPlace(JsonText& json, const Place& place) {
  json.Raw(R"(,"pid":)").Int(place.pid).Raw(R"(,"tid":)").Int(place.tid);
  json.Raw(R"(,"ts":)").Time(place.time_ps);
}

}  // namespace planetrace
