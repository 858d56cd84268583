#pragma once

#include <map>
#include <set>
#include <string>

#include "client/export/chrome_arguments.h"
#include "client/export/json_text.h"
#include "client/export/output_file.h"
#include "client/export/timeline.h"
#include "proto/base/recent_map.h"

namespace planetrace {

// Streams one file of Chrome's trace JSON, with PyTorch's categories and arguments.
class ChromeWriter {
 public:
  struct Rank {
    int rank = 0;
    int world_size = 0;
  };

  // `rank` is the whole file's. With `as_pytorch`, steps and copies also get PyTorch's names.
  ChromeWriter(Session& session, OutputFile& output, std::optional<Rank> rank, bool as_pytorch);

  absl::Status AddProcess(int host, uint32_t process_id);
  absl::Status Finish();

 private:
  struct Place {
    int32_t pid = 0;
    int32_t tid = 0;
    int64_t time_ps = 0;
  };
  // The lines that are drawn as one thread.
  struct Thread {
    const Track* track = nullptr;  // The one that names it.
    int32_t pid = 0;
    Lanes lanes;
    SampleSlicer slicer;
    std::vector<int32_t> tids;
  };
  struct Line {
    TrackTraits traits;
    Thread* thread = nullptr;  // A line of counters has none.
  };
  struct ProcessState {
    std::map<int, int32_t> pids;  // By plane.
    std::set<std::pair<int64_t, int64_t>> taken_tids;
    std::map<std::tuple<int, int64_t, int>, Thread> threads;
    std::vector<std::optional<Line>> lines;  // By track.
    RecentMap<Place> launches{1 << 18};
    RecentMap<Place> producers{1 << 18};
  };

  int32_t PidOf(const Plane& plane);
  Line& LineOf(const Track& track);
  Thread& ThreadOf(const Track& track, Line& line);
  Place PlaceOf(const Event& event, Line& line);
  void AddEvent(const Event& event);
  void AddSlice(const Event& event, const TrackTraits& track, const EventLinks& links,
                const Place& place);
  void AddStackSample(const Event& event, Line& line);
  void AddSampleSlices(const Thread& thread, std::span<const SampleSlice> slices);
  void AddSample(const Event& event, const StatValue& value);
  void AddFlows(const EventLinks& links, const Place& place);
  void AddFlow(absl::string_view category, const Place* from, const Place& to);
  void NameThreads();
  void AddMetadata(absl::string_view what, const Place& place, const NamedStat& argument);

  // A record has "ph", "cat" and "name" between these two. The caller closes it.
  void BeginRecord(JsonText& json);
  static void PutPlace(JsonText& json, const Place& place);

  Session& session_;
  OutputFile& output_;
  std::set<int> hosts_;  // Those that have been added.
  const bool as_pytorch_;
  ChromeArguments arguments_;
  bool has_records_ = false;
  std::set<int64_t> taken_pids_;
  int64_t next_spare_id_ = 1 << 23;  // Above Linux's pids.
  int64_t last_flow_id_ = 0;
  ProcessState process_;
};

}  // namespace planetrace
