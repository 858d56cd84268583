#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "client/export/host_steps.h"
#include "client/export/overview_steps.h"
#include "client/export/precision.h"
#include "client/export/xevent_encoder.h"
#include "client/export/xspace_writer.h"
#include "client/session/session.h"
#include "proto/stream/event_stream.h"

namespace planetrace {

// Merges the planes of many processes and hosts into one XSpace as XProf wants it: a single
// /host:CPU, a plane for each card, and line, correlation and flow ids that do not collide.
class XSpaceMerger {
 public:
  // With `many_hosts`, lines carry their host's name.
  XSpaceMerger(const Session& session, bool many_hosts, std::filesystem::path scratch_folder);

  // Brackets the chunks and events of one host's stream. With `steps`, it draws them for XProf's
  // overview page.
  void BeginHost(const EventStream& stream, const HostSteps* steps);
  void AddChunk(LoadedChunk& loaded);
  void AddEvent(const Event& event);
  void EndHost();

  // Repeats the planes, with their stats, that the previous part of a split file has met.
  void ContinueFrom(const XSpaceMerger& previous);

  uint64_t size() const { return writer_.size(); }
  absl::Status status() const { return status_.ok() ? writer_.status() : status_; }
  absl::Status WriteTo(const tensorflow::profiler::XSpace& header, OutputFile& output);

 private:
  struct OutputPlane {
    XSpaceWriter::Plane* writer = nullptr;
    std::set<std::string> stat_names;
    std::map<uint32_t, uint64_t> row_owners;  // XProf keys rows by 32 bits of their id.
    uint32_t next_spare_row = 1U << 30;
    PrecisionMarks precision;
  };
  // What becomes of one plane of the stream.
  struct Source {
    OutputPlane* output = nullptr;
    uint64_t ordinal = 0;  // Of its process, among all in the file.
    Chunk description;     // Its plane stats.
  };
  // Where a track's events go.
  struct Target {
    XSpaceWriter::Line* line = nullptr;
    OutputPlane* output = nullptr;
    uint64_t ordinal = 0;
    OverviewSteps* overview = nullptr;  // Null if the track has no part in one.
  };
  // What a stat's key means here. The values of the first three are ids that must not collide.
  enum class KeyRole : uint64_t { kCorrelation, kFlow, kDevice, kRoot, kStep, kShape, kOther };
  // What AddStats met.
  struct Noted {
    size_t root_end = 0;  // The size of the event just after its `_r` of 1, if it has one.
    std::optional<int64_t> step;
    const std::string* shape = nullptr;
  };

  Source& SourceOf(const Plane& plane);
  OutputPlane& OutputOf(const std::string& key, const std::string& name, int64_t id);
  OutputPlane& DeviceOutputOf(const Plane& plane);
  Target& TargetOf(const Track& track);
  int64_t ClaimRow(OutputPlane& plane, int64_t id, uint64_t owner);
  void AddPlaneStats(OutputPlane& plane, const Chunk& chunk);
  std::string LabelOf(const Plane& plane) const;
  int64_t TypeIdOf(LoadedChunk& loaded, uint32_t type, bool is_counter);
  uint64_t MemoizeString(LoadedChunk& loaded, uint64_t string, XSpaceWriter::Plane& plane);
  int64_t OpIdOf(const Event& event, int64_t type_id, XSpaceWriter::Plane& plane);
  Noted AddStats(const Event& event, const Target& target, XEventEncoder& encoder);
  void CommitMarker(const Event& event, const Target& target, const Noted& noted,
                    XEventEncoder& encoder);
  void WriteOverviews();
  void AddStackSample(const Event& event, const Target& target);
  void EndSampleSlices(XSpaceWriter::Line& line, std::span<const SampleSlice> slices);

  uint64_t Remap(KeyRole role, uint64_t id, uint64_t ordinal) const;

  bool many_hosts_;
  XSpaceWriter writer_;
  absl::Status status_;
  std::map<std::string, OutputPlane> outputs_;
  std::set<std::string> device_names_;
  std::set<std::pair<bool, int64_t>> device_ids_;  // GPUs apart from other devices.
  uint64_t process_count_ = 0;
  uint64_t line_count_ = 0;
  absl::flat_hash_map<int64_t, int64_t> op_of_type_;  // Ids in /host:CPU; 0 for no op.
  int64_t op_key_ = 0;

  // Of the current host.
  const EventStream* stream_ = nullptr;
  const HostSteps* steps_ = nullptr;
  std::map<uint64_t, std::pair<const Plane*, OverviewSteps>> overviews_;  // By ordinal.
  std::deque<Source> sources_;
  std::vector<Target> targets_;  // By track.
  std::map<std::tuple<int, int64_t, int>, XSpaceWriter::Line*> folded_lines_;
  std::map<int, SampleSlicer> slicers_;  // By track.
  std::map<const v1::Process*, uint64_t> ordinals_;
  std::map<std::pair<uint64_t, uint64_t>, uint64_t> gpu_of_ordinal_;
};

}  // namespace planetrace
