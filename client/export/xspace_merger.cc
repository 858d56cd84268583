#include "client/export/xspace_merger.h"

#include "absl/strings/match.h"
#include "client/export/timeline.h"
#include "client/session/overview_line.h"
#include "proto/base/outcome.h"
#include "proto/base/status.h"
#include "proto/xplane/chunk_builder.h"
#include "proto/xplane/vocabulary.h"
#include "proto/xplane/xstat.h"

namespace planetrace {
namespace {

using tensorflow::profiler::XEventMetadata;
using tensorflow::profiler::XLine;
using tensorflow::profiler::XStat;

constexpr int64_t kMaxGpuPlanes = 500;

void SetStat(XSpaceWriter::Plane& plane, const NamedStat& stat, XStat& out) {
  out.set_metadata_id(plane.StatId(stat.key));
  SetStatValue(stat.value, stat.value.kind == StatKind::kRef ? plane.StatId(stat.value.text) : 0,
               out);
}

}  // namespace

XSpaceMerger::XSpaceMerger(const Session& session, bool many_hosts,
                           std::filesystem::path scratch_folder)
    : many_hosts_(many_hosts), writer_(std::move(scratch_folder)) {
  ChunkBuilder window(kTaskEnvironmentPlane);
  window.AddPlaneStat({stat::kProfileStartTime, StatValue::Uint(session.origin_ns())});
  window.AddPlaneStat({stat::kProfileStopTime, StatValue::Uint(session.manifest().stop_ns())});
  AddPlaneStats(OutputOf(kTaskEnvironmentPlane, kTaskEnvironmentPlane, 0), window.chunk());
}

void XSpaceMerger::BeginHost(const EventStream& stream, const HostSteps* steps) {
  stream_ = &stream;
  steps_ = steps;
  overviews_.clear();
  sources_.clear();
  targets_.clear();
  folded_lines_.clear();
  ordinals_.clear();
  gpu_of_ordinal_.clear();
}

void XSpaceMerger::ContinueFrom(const XSpaceMerger& previous) {
  for (const Plane& plane : stream_->planes()) {
    if (static_cast<size_t>(plane.index) >= previous.sources_.size()) break;
    Source& source = SourceOf(plane);
    source.description = previous.sources_[plane.index].description;
    AddPlaneStats(*source.output, source.description);
  }
}

XSpaceMerger::OutputPlane& XSpaceMerger::OutputOf(const std::string& key, const std::string& name,
                                                  int64_t id) {
  OutputPlane& output = outputs_[key];
  if (output.writer == nullptr) {
    output.writer = &writer_.AddPlane();
    output.writer->header.set_id(id);
    output.writer->header.set_name(name);
  }
  return output;
}

// A device keeps its id and name unless another has them.
XSpaceMerger::OutputPlane& XSpaceMerger::DeviceOutputOf(const Plane& plane) {
  const std::string key = !plane.gpu_uuid.empty()
                              ? plane.gpu_uuid
                              : absl::StrCat(plane.host->name(), "/", plane.index, plane.name);
  if (outputs_.contains(key)) return outputs_[key];
  const bool is_gpu = absl::StartsWith(plane.name, kGpuPlanePrefix);
  int64_t id = plane.id;
  std::string name = plane.name;
  for (int64_t spare = 0; device_ids_.contains({is_gpu, id}) || device_names_.contains(name) ||
                          (is_gpu && id >= kMaxGpuPlanes && spare <= kMaxGpuPlanes);) {
    id = spare++;
    name = absl::StrCat(plane.name.substr(0, plane.name.rfind(':') + 1), id);
  }
  if (is_gpu && id >= kMaxGpuPlanes) {
    status_ = absl::OutOfRangeError(absl::StrCat(
        "XProf tells apart at most ", kMaxGpuPlanes,
        " GPUs in one file, and this has more: use --format xprof, which writes a file per host"));
  }
  device_ids_.insert({is_gpu, id});
  device_names_.insert(name);
  return OutputOf(key, name, id);
}

XSpaceMerger::Source& XSpaceMerger::SourceOf(const Plane& plane) {
  const auto index = static_cast<size_t>(plane.index);
  if (sources_.size() <= index) sources_.resize(index + 1);
  Source& source = sources_[index];
  if (source.output != nullptr) return source;
  if (plane.process != nullptr) {
    const auto [entry, is_new] = ordinals_.try_emplace(plane.process, process_count_);
    process_count_ += is_new ? 1 : 0;
    source.ordinal = entry->second;
  }
  if (IsDevicePlane(plane)) {
    source.output = &DeviceOutputOf(plane);
    if (plane.process != nullptr) {
      gpu_of_ordinal_[{source.ordinal, plane.id}] = source.output->writer->header.id();
    }
  } else {
    source.output = &OutputOf(plane.name, plane.name, plane.id);
  }
  return source;
}

void XSpaceMerger::AddPlaneStats(OutputPlane& plane, const Chunk& chunk) {
  const std::set<std::string> earlier = plane.stat_names;
  for (const Stat& stat : chunk.plane_stats) {
    if (earlier.contains(chunk.strings[stat.key])) continue;
    plane.stat_names.insert(chunk.strings[stat.key]);
    SetStat(*plane.writer, chunk.Resolve(stat), *plane.writer->header.add_stats());
  }
}

void XSpaceMerger::AddChunk(LoadedChunk& loaded) {
  const Chunk& chunk = loaded.chunk;
  Source& source = SourceOf(*loaded.plane);
  // Imported metadata is kept even if no event uses it: that is where HLO programs are.
  for (const StatMetadata& metadata : chunk.stat_metadata) {
    source.output->writer->StatId(chunk.strings[metadata.string], metadata.description);
  }
  for (uint32_t type = 0; type < chunk.types.size(); ++type) {
    if (chunk.types[type].id) TypeIdOf(loaded, type, false);
  }
  writer_.Trim();
  if (chunk.plane_stats.size() <= source.description.plane_stats.size()) return;
  AddPlaneStats(*source.output, chunk);
  ChunkBuilder description(chunk.plane_name);
  for (const Stat& stat : chunk.plane_stats) description.AddPlaneStat(chunk.Resolve(stat));
  source.description = description.Finish();
}

int64_t XSpaceMerger::ClaimRow(OutputPlane& plane, int64_t id, uint64_t owner) {
  while (plane.row_owners.try_emplace(static_cast<uint32_t>(id), owner).first->second != owner) {
    id = plane.next_spare_row++;
  }
  return id;
}

XSpaceMerger::Target& XSpaceMerger::TargetOf(const Track& track) {
  const auto index = static_cast<size_t>(track.index);
  if (targets_.size() <= index) targets_.resize(index + 1);
  if (targets_[index].line != nullptr) return targets_[index];

  const Source& source = SourceOf(*track.plane);
  const LineInfo& info = track.line;
  const bool is_imported = info.kind == LineKind::kImported;
  // XProf ties a launch to its step only when both are on one line.
  const LineKind kind = SharesThreadLine(info.kind) ? LineKind::kScopes : info.kind;
  XSpaceWriter::Line*& line = folded_lines_[{
      track.plane->index, info.id, is_imported ? -1 - track.index : static_cast<int>(kind)}];
  if (line == nullptr) {
    line = &source.output->writer->AddLine();
    // An imported process's lines keep whatever ids they share among themselves.
    const uint64_t owner = is_imported ? ~source.ordinal : line_count_++;
    const bool keeps_id = is_imported || kind == LineKind::kScopes || kind == LineKind::kStream;
    OutputPlane& output = *source.output;
    line->header.set_id(ClaimRow(output, keeps_id ? info.id : output.next_spare_row++, owner));
    if (info.display_id != 0) line->header.set_display_id(ClaimRow(output, info.display_id, owner));
    line->header.set_duration_ps(info.duration_ps);
  }
  // Another tool's XSpace is already as XProf wants it.
  OverviewSteps* overview = nullptr;
  if (steps_ != nullptr && !is_imported && track.plane->process != nullptr) {
    overview = &overviews_.try_emplace(source.ordinal, track.plane, OverviewSteps(source.ordinal))
                    .first->second.second;
  }
  return targets_[index] = {line, source.output, source.ordinal, overview};
}

std::string XSpaceMerger::LabelOf(const Plane& plane) const {
  std::string label = many_hosts_ ? plane.host->name() + " " : "";
  if (plane.process != nullptr && (plane.process->pid() != 0 || plane.process->rank() != kNoRank)) {
    absl::StrAppend(&label, ProcessLabel(*plane.process), " ");
  }
  return label;
}

void XSpaceMerger::WriteOverviews() {
  for (auto& [ordinal, entry] : overviews_) {
    const Plane& source = *entry.first;
    const auto new_line = [&](XSpaceWriter::Plane& plane) -> XSpaceWriter::Line& {
      OutputPlane& output = std::find_if(outputs_.begin(), outputs_.end(), [&](const auto& named) {
                              return named.second.writer == &plane;
                            })->second;
      XSpaceWriter::Line& line = plane.AddLine();
      line.header.set_id(ClaimRow(output, output.next_spare_row++, line_count_++));
      line.header.set_name("Overview");
      line.header.set_display_name(absl::StrCat(LabelOf(source), kOverviewSuffix));
      return line;
    };
    const analysis::StepSummary steps = steps_->StepsOf(*source.process);
    if (steps.steps.empty()) continue;
    entry.second.Write(steps, writer_, *OutputOf(kHostPlane, kHostPlane, 0).writer, new_line);
  }
}

void XSpaceMerger::EndHost() {
  WriteOverviews();
  for (auto& [track, slicer] : std::exchange(slicers_, {})) {
    EndSampleSlices(*targets_[track].line, slicer.Finish());
  }
  for (const Track& track : stream_->tracks()) {
    const LineInfo& info = track.line;
    const auto index = static_cast<size_t>(track.index);
    const bool has_events = index < targets_.size() && targets_[index].line != nullptr;
    if (!has_events && info.kind != LineKind::kImported) continue;
    XLine& line = TargetOf(track).line->header;
    if (info.name.empty() && !line.name().empty()) continue;
    const bool is_unnamed = info.name.empty() && info.kind != LineKind::kImported;
    line.set_name(is_unnamed ? absl::StrCat("Thread ", info.id) : info.name);
    const bool is_alone = !many_hosts_ && track.plane->host->processes_size() == 1;
    const std::string label =
        is_alone && info.kind == LineKind::kImported ? "" : LabelOf(*track.plane);
    const std::string shown = info.display_name.empty() ? line.name() : info.display_name;
    line.set_display_name(label.empty() && info.kind == LineKind::kImported
                              ? info.display_name
                              : absl::StrCat(label, shown, SuffixOf(info.kind)));
  }
}

int64_t XSpaceMerger::TypeIdOf(LoadedChunk& loaded, uint32_t index, bool is_counter) {
  // Imported ids take all 64 bits and may be 0, so the memo holds the id's complement.
  uint64_t& memo = loaded.type_memo[index];
  const EventType& type = loaded.chunk.types[index];
  const Plane& source = *loaded.plane;
  XSpaceWriter::Plane& plane = *SourceOf(source).output->writer;
  if (is_counter) {
    // XProf draws one series for each name in a plane, whoever wrote it.
    const bool is_shared = many_hosts_ || (source.process && source.host->processes_size() > 1);
    return plane.TypeId(is_shared && source.gpu_uuid.empty() ? LabelOf(source) + type.name
                                                             : type.name);
  }
  if (!type.id) {
    memo = ~static_cast<uint64_t>(plane.TypeId(type.name, type.display_name));
    return static_cast<int64_t>(~memo);
  }
  XEventMetadata metadata;
  metadata.set_id(*type.id);
  metadata.set_name(type.name);
  metadata.set_display_name(type.display_name);
  metadata.set_metadata(type.metadata);
  for (const Stat& stat : type.stats) {
    SetStat(plane, loaded.chunk.Resolve(stat), *metadata.add_stats());
  }
  metadata.mutable_child_id()->Add(type.child_ids.begin(), type.child_ids.end());
  memo = ~static_cast<uint64_t>(plane.ImportType(std::move(metadata)));
  return static_cast<int64_t>(~memo);
}

absl::Status XSpaceMerger::WriteTo(const tensorflow::profiler::XSpace& header, OutputFile& output) {
  RETURN_IF_ERROR(status_);
  return writer_.WriteTo(header, output);
}

}  // namespace planetrace
