#pragma once

#include <rapidjson/stringbuffer.h>
#include <rapidjson/writer.h>

#include <map>
#include <set>
#include <string>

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
    int64_t pid = 0;
    int64_t tid = 0;
    int64_t time_ps = 0;
  };
  // The lines that are drawn as one thread.
  struct Thread {
    const Track* track = nullptr;  // The one that names it.
    int64_t pid = 0;
    Lanes lanes;
    SampleSlicer slicer;
    std::vector<int64_t> tids;
  };
  struct ProcessState {
    std::map<int, int64_t> pids;  // By plane.
    std::set<std::pair<int64_t, int64_t>> taken_tids;
    std::map<std::tuple<int, int64_t, int>, Thread> threads;
    std::vector<Thread*> thread_of_track;
    RecentMap<Place> launches{1 << 18};
    RecentMap<Place> producers{1 << 18};
  };

  int64_t PidOf(const Plane& plane);
  Thread& ThreadOf(const Track& track);
  Place PlaceOf(const Event& event);
  void AddEvent(const Event& event);
  void AddStackSample(const Event& event);
  void AddSampleSlices(const Thread& thread, std::span<const SampleSlice> slices);
  void AddSample(const Event& event, const StatValue& value);
  void AddArguments(const Event& event, const EventLinks& links);
  void AddFlows(const EventLinks& links, const Place& place);
  void AddFlow(absl::string_view category, const Place* from, const Place& to);
  void NameThreads();
  void AddMetadata(absl::string_view what, const Place& place, const NamedStat& argument);

  void BeginRecord(absl::string_view phase, absl::string_view category, absl::string_view name,
                   const Place& place);
  void EndRecord();
  void Put(absl::string_view key, const StatValue& value);
  void PutTime(absl::string_view key, int64_t time_ps);
  void Flush();

  Session& session_;
  OutputFile& output_;
  std::set<int> hosts_;  // Those that have been added.
  const bool as_pytorch_;
  rapidjson::StringBuffer buffer_;
  rapidjson::Writer<rapidjson::StringBuffer> json_;
  bool has_records_ = false;
  std::set<int64_t> taken_pids_;
  int64_t next_spare_id_ = 1 << 23;  // Above Linux's pids.
  int64_t last_flow_id_ = 0;
  uint64_t launching_processes_ = 0;
  std::optional<uint64_t> correlation_offset_;  // Of the current process.
  ProcessState process_;
};

}  // namespace planetrace
