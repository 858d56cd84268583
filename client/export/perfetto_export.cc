#include "client/export/perfetto_export.h"

#include <algorithm>
#include <map>

#include "client/export/perfetto_writer.h"
#include "client/export/timeline.h"
#include "proto/base/contract.h"
#include "proto/base/recent_map.h"
#include "proto/base/status.h"
#include "proto/base/units.h"
#include "proto/xplane/vocabulary.h"

namespace planetrace {
namespace {

using perfetto::TrackDescriptor;
using perfetto::TrackEvent;

constexpr size_t kMaxCounterTracks = 1 << 16;  // Further samples become instants.
constexpr int kFirstDeviceOrder = 1 << 28;
constexpr int kCounterOrder = kFirstDeviceOrder - 1;

// A thread's tracks from the top, as its calls go.
constexpr std::pair<LineKind, absl::string_view> kThreadTracks[] = {
    {LineKind::kSteps, " (steps)"},   {LineKind::kPhases, " (phases)"},
    {LineKind::kPauses, " (pauses)"}, {LineKind::kPython, " (Python)"},
    {LineKind::kScopes, ""},          {LineKind::kNvtx, " (NVTX)"},
    {LineKind::kTorch, " (PyTorch)"}, {LineKind::kCollectives, " (collectives)"},
    {LineKind::kNccl, " (NCCL)"},     {LineKind::kCudaApi, " (CUDA)"},
    {LineKind::kStream, ""},          {LineKind::kSamples, " (samples)"},
};

size_t PlaceInThread(LineKind kind) {
  return std::find_if(std::begin(kThreadTracks), std::end(kThreadTracks),
                      [&](const auto& track) { return track.first == kind; }) -
         std::begin(kThreadTracks);
}

std::string PerfettoTitle(const Track& track) {
  const size_t place = PlaceInThread(track.line.kind);
  return absl::StrCat(LineTitle(track), place < std::size(kThreadTracks)
                                            ? kThreadTracks[place].second
                                            : SuffixOf(track.line.kind));
}

TrackDescriptor ChildTrack(uint64_t parent, const std::string& name, int order) {
  TrackDescriptor track;
  if (parent != 0) track.set_parent_uuid(parent);
  track.set_name(name);
  track.set_sibling_order_rank(order);
  return track;
}

TrackDescriptor GroupTrack(uint64_t parent, const std::string& name, int order) {
  TrackDescriptor track = ChildTrack(parent, name, order);
  track.set_child_ordering(TrackDescriptor::EXPLICIT);
  return track;
}

// A flow has no branches, so a launch with several kernels, such as a graph's, starts a flow for
// each. The launch is written first, so they are counted beforehand.
class LaunchFlows {
 public:
  void Count(const Track& track, const Chunk& chunk, const Run& run) {
    if (!IsDeviceWork(track)) return;
    // Where a row of each shape has its id, counted from 1, or 0 for nowhere.
    std::vector<std::optional<size_t>> places(chunk.shapes.size());
    for (const Row& row : run.rows) {
      std::optional<size_t>& place = places[row.shape];
      if (!place) place = FindInteger(chunk, chunk.shapes[row.shape], stat::kCorrelationId);
      if (*place > 0) CountKernel(chunk.values[row.values_at + *place - 1]);
    }
  }

  // How many flows a call starts. One that is nested in another has its id, and passes on the
  // first.
  uint32_t Start(uint64_t launch_id) {
    const auto found = branching_.find(launch_id);
    if (found == branching_.end() || std::exchange(found->second.has_started, true)) return 1;
    return found->second.kernels;
  }

  // Which of its launch's flows the next kernel ends.
  uint32_t End(uint64_t launch_id) {
    const auto found = branching_.find(launch_id);
    return found == branching_.end() ? 0 : found->second.ended++;
  }

 private:
  static constexpr size_t kMaxBranchingLaunches = 3 << 20;
  struct Launch {
    uint32_t kernels = 0;
    uint32_t ended = 0;
    bool has_started = false;
  };

  void CountKernel(uint64_t launch_id) {
    if (const auto found = branching_.find(launch_id); found != branching_.end()) {
      ++found->second.kernels;
      return;
    }
    if (launch_id / 64 != word_id_) {
      recent_.Put(word_id_, word_);
      word_id_ = launch_id / 64;
      const uint64_t* known = recent_.Find(word_id_);
      word_ = known == nullptr ? 0 : *known;
    }
    const uint64_t bit = uint64_t{1} << (launch_id % 64);
    if ((word_ & bit) != 0 && branching_.size() < kMaxBranchingLaunches) {
      branching_[launch_id].kernels = 2;
    }
    word_ |= bit;
  }

  // A bit for each launch that has a kernel, in words of 64. Ids count up, so most kernels find
  // theirs in the word of the one before, which is kept out of the map.
  RecentMap<uint64_t> recent_{1 << 18};
  uint64_t word_id_ = 0;
  uint64_t word_ = 0;
  absl::flat_hash_map<uint64_t, Launch> branching_;
};

// Writes the events of one process, or those of a host as a whole.
class PerfettoProcess {
 public:
  PerfettoProcess(PerfettoWriter& writer, uint64_t host_group)
      : writer_(writer), host_(host_group) {}

  absl::Status Write(EventStream& stream, const OutputFile& output) {
    stream.DecodeAhead();
    // This also settles the tracks' names: Perfetto keeps the first name that a track is given.
    stream.Preview([this](const Track& track, const Chunk& chunk, const Run& run) {
      launches_.Count(track, chunk, run);
    });
    while (const Event* event = stream.Next()) {
      if (writer_.StartOverIfFull()) stream.ClearMemos();
      Add(*event);
      if (!output.status().ok()) return output.status();
    }
    for (Line& line : lines_) {
      EndSampleSlices(line, line.slicer.Finish());
      line.lanes.EndUpTo(INT64_MAX,
                         [&](int64_t time_ns) { writer_.EndSlice(line.uuids[0], time_ns); });
    }
    return absl::OkStatus();
  }

 private:
  struct Line {
    TrackTraits traits;
    Lanes lanes;
    SampleSlicer slicer;
    TrackDescriptor descriptor;
    std::vector<uint64_t> uuids;  // Lanes share a name, which makes Perfetto draw them as one.
  };

  uint64_t GroupOf(const Plane& plane) {
    if (process_ == 0) {
      const v1::Process* process = plane.process;
      process_ = process == nullptr
                     ? host_
                     : writer_.Describe(GroupTrack(
                           host_, ProcessTitle(*process),
                           process->rank() == kNoRank ? kCounterOrder - 1 : process->rank()));
    }
    if (plane.name == kHostPlane) return process_;
    uint64_t& group = groups_[plane.index];
    if (group == 0) {
      TrackDescriptor track =
          GroupTrack(process_, plane.name, kFirstDeviceOrder + static_cast<uint16_t>(plane.id));
      if (!plane.gpu_uuid.empty()) track.set_description(plane.gpu_uuid);
      group = writer_.Describe(std::move(track));
    }
    return group;
  }

  Line& LineOf(const Track& track) {
    const auto index = static_cast<size_t>(track.index);
    if (line_of_track_.size() <= index) line_of_track_.resize(index + 1);
    Line*& line = line_of_track_[index];
    if (line == nullptr) line = &lines_.emplace_back(Line{TrackTraits(track)});
    return *line;
  }

  // A line of counters has no track of its own, so one is made only for the first slice.
  void DescribeLine(const Track& track, Line& line) {
    const size_t thread = threads_.try_emplace(track.line.id, threads_.size()).first->second;
    const size_t order = thread * (std::size(kThreadTracks) + 1) + PlaceInThread(track.line.kind);
    line.descriptor =
        ChildTrack(GroupOf(*track.plane), PerfettoTitle(track), static_cast<int>(order));
    line.uuids.push_back(writer_.Describe(line.descriptor));
  }

  uint64_t CounterOf(const Event& event) {
    const Plane& plane = *event.track->plane;
    const auto [entry, is_new] = counters_.try_emplace({plane.index, event.name()});
    if (is_new) {
      TrackDescriptor track = ChildTrack(GroupOf(plane), event.name(), kCounterOrder);
      track.mutable_counter();
      entry->second = writer_.Describe(std::move(track));
    }
    return entry->second;
  }

  // Flow ids hold across the whole trace.
  uint64_t FlowId(uint64_t id, uint64_t branch = 0) const {
    constexpr uint64_t kProcessScatter = 0x9e3779b97f4a7c15;
    constexpr uint64_t kBranchScatter = 0xc2b2ae3d27d4eb4f;
    return id + process_ * kProcessScatter + branch * kBranchScatter;
  }

  void AddFlows(const EventLinks& links) {
    if (links.launch_id && links.is_launch) {
      const uint32_t count = launches_.Start(*links.launch_id);
      for (uint32_t i = 0; i < count; ++i) writer_.StartFlow(FlowId(*links.launch_id, i));
    } else if (links.launch_id) {
      writer_.EndFlow(FlowId(*links.launch_id, launches_.End(*links.launch_id)));
    }
    if (links.produces) writer_.StartFlow(FlowId(*links.produces));
    if (links.consumes && links.consumes != links.produces) {
      writer_.EndFlow(FlowId(*links.consumes));
    }
  }

  void EndSampleSlices(const Line& line, std::span<const SampleSlice> slices) {
    for (const SampleSlice& slice : slices) writer_.EndSlice(line.uuids[0], slice.end_ps / 1000);
  }

  void AddStackSample(const Event& event, Line& line) {
    if (line.uuids.empty()) DescribeLine(*event.track, line);
    const SampleSlicer::Change change = SliceSample(event, line.slicer);
    EndSampleSlices(line, change.ended);
    for (const SampleSlice& slice : change.begun) {
      const PerfettoWriter::Label label = writer_.LabelOf(slice.name, kSampleCategory);
      for (const NamedStat& stat : slice.Stats()) writer_.AddStat(stat);
      writer_.Emit(label, line.uuids[0], slice.start_ps / 1000, TrackEvent::SLICE_BEGIN);
    }
  }

  PerfettoWriter::Label LabelOf(const Event& event, const TrackTraits& track, bool is_launch) {
    const uint64_t ids = MemoOfType(event, track, is_launch, [&] {
      const PerfettoWriter::Label label =
          writer_.LabelOf(event.name(), NameOf(CategoryOf(event.name(), track, is_launch)));
      return uint64_t{label.category} << 32 | label.name;
    });
    return {.name = static_cast<uint32_t>(ids), .category = static_cast<uint32_t>(ids >> 32)};
  }

  void Add(const Event& event) {
    Line& line = LineOf(*event.track);
    if (line.traits.kind == LineKind::kSamples) return AddStackSample(event, line);
    const EventLinks links(event, line.traits);
    const int64_t start_ns = std::max<int64_t>(event.start_ps / 1000, 0);
    const int64_t end_ns = std::max(event.end_ps() / 1000, start_ns);
    if (links.sample && counters_.size() < kMaxCounterTracks) {
      return writer_.Sample(CounterOf(event), start_ns, *links.sample);
    }
    if (line.uuids.empty()) DescribeLine(*event.track, line);
    const size_t lane =
        line.lanes.Place(start_ns, end_ns, !line.traits.is_device_work,
                         [&](int64_t time_ns) { writer_.EndSlice(line.uuids[0], time_ns); });
    if (lane == line.uuids.size()) line.uuids.push_back(writer_.Describe(line.descriptor));

    const PerfettoWriter::Label label = LabelOf(event, line.traits, links.is_launch);
    writer_.AddStats(event);
    AddFlows(links);
    const bool is_instant = end_ns == start_ns;
    writer_.Emit(label, line.uuids[lane], start_ns,
                 is_instant ? TrackEvent::INSTANT : TrackEvent::SLICE_BEGIN);
    if (lane > 0 && !is_instant) writer_.EndSlice(line.uuids[lane], end_ns);
  }

  PerfettoWriter& writer_;
  const uint64_t host_;
  uint64_t process_ = 0;
  std::map<int, uint64_t> groups_;
  std::map<int64_t, size_t> threads_;
  std::deque<Line> lines_;
  std::vector<Line*> line_of_track_;
  LaunchFlows launches_;
  absl::flat_hash_map<std::pair<int, std::string>, uint64_t> counters_;
};

uint64_t DescribeHost(PerfettoWriter& writer, const v1::Host& host, int index) {
  TrackDescriptor track = GroupTrack(0, host.name(), index);
  const int64_t bound_ns = host.clock().error_bound_ns();
  track.set_description(bound_ns == kUnknownBound
                            ? "No clock bound is known."
                            : "Clock bound: " + FormatNanoseconds(static_cast<double>(bound_ns)));
  return writer.Describe(std::move(track));
}

void WriteCaveats(PerfettoWriter& writer, const std::vector<std::string>& caveats) {
  if (caveats.empty()) return;
  const uint64_t track = writer.Describe(ChildTrack(0, "planetrace warnings", -1));
  for (const std::string& caveat : caveats) {
    writer.Emit(writer.LabelOf(caveat, "planetrace"), track, 0, TrackEvent::INSTANT);
  }
}

}  // namespace

absl::StatusOr<uint64_t> ExportPerfetto(Session& session, const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const std::vector<int> hosts, HostsWithData(session));
  ASSIGN_OR_RETURN(const std::unique_ptr<OutputFile> output, OutputFile::Create(path));
  PerfettoWriter writer(*output, session.origin_ns());
  for (const int host : hosts) {
    const uint64_t group = DescribeHost(writer, session.host(host), host);
    for (const uint32_t process : ProcessIdsOf(session.host(host))) {
      EventStream stream(session, host, process);
      RETURN_IF_ERROR(PerfettoProcess(writer, group).Write(stream, *output));
    }
  }
  WriteCaveats(writer, CaveatsOf(session));
  RETURN_IF_ERROR(output->Commit());
  return output->bytes_written();
}

}  // namespace planetrace
