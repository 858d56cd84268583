#pragma once

#include <deque>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "proto/profiler.pb.h"
#include "proto/xplane.pb.h"
#include "proto/xplane/sample_slices.h"

namespace planetrace {

// One host's capture as the XSpace that XProf wants: a single /host:CPU and a plane for each card.
// It is built in memory, with events kept encoded, so the caller must bound size().
class ReplySpace {
 public:
  explicit ReplySpace(const v1::CaptureReport& report);

  // Chunks with no rows must come first, since they say which card a plane is.
  void Add(const Chunk& chunk, uint32_t process_id);
  uint64_t size() const { return size_; }
  std::string Finish() &&;

 private:
  struct Line {
    struct Event {
      int64_t start_ps;
      int64_t duration_ps;
      uint32_t offset;  // In `bytes`.
      uint32_t size;
    };
    tensorflow::profiler::XLine head;
    std::string bytes;
    std::deque<Event> events;
    SampleSlicer slicer;
  };
  struct Plane {
    tensorflow::profiler::XPlane head;
    absl::flat_hash_map<std::string, int64_t> stat_ids;
    absl::flat_hash_map<std::string, int64_t> type_ids;
    std::set<std::string> stat_names;
    std::set<uint32_t> line_ids;
    std::map<std::tuple<uint32_t, int64_t, LineKind>, Line> lines;
  };

  Plane& PlaneOf(const Chunk& chunk, uint32_t process_id);
  Line& LineOf(Plane& plane, const LineInfo& info, uint32_t process_id);
  int64_t StatId(Plane& plane, absl::string_view name);
  int64_t TypeId(Plane& plane, const std::string& name, const std::string& display_name);
  void SetStat(Plane& plane, const NamedStat& stat, tensorflow::profiler::XStat& out);
  StatValue Fold(const NamedStat& stat, uint32_t process_id) const;
  void Append(Line& line, const tensorflow::profiler::XEvent& event);
  void AddSampleSlices(Plane& plane, Line& line, std::span<const SampleSlice> slices);
  std::string LabelOf(uint32_t process_id) const;
  static std::string Encode(Plane plane);

  const v1::CaptureReport report_;
  std::map<uint32_t, int> ordinals_;
  std::map<std::string, Plane> planes_;                   // By name, or a card's by its UUID.
  std::map<std::pair<uint32_t, int64_t>, Plane*> cards_;  // By process and its own number for it.
  std::set<int64_t> card_ids_;
  uint64_t size_ = 0;
};

}  // namespace planetrace
