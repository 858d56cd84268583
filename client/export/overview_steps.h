// Makes XProf's overview page count one process's steps and input time as a report does.
//
// For a job with a GPU, XProf looks at the GPU's plane alone. It times a step from its first device
// event to its last, and takes only copies for input. Without a GPU it drops a step that has no
// event inside it, and knows only TensorFlow's loader. So each step is drawn once more, on a line
// of its own, with the waits for the loader under names that XProf takes for input:
//
//   the thread   | load |       step 7        | load |       step 8        |
//   a stream              |##|###|####|#########|      |##|###|####|#########|
//   overview     |            step 7            |            step 8          |
//                | wait |                       |wait|
//
// A flow from the step's marker ties them to it. A marker that is no step in a report, such as a
// cut one or an epoch, gets `_r` = 0, which makes it none for XProf either.
#pragma once

#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "client/export/xspace_writer.h"
#include "proto/analysis/step.h"
#include "proto/stream/event_stream.h"

namespace planetrace {

// Calls must come in the order of their events' starts.
class OverviewSteps {
 public:
  using Interval = analysis::Interval;
  struct Flow {
    int64_t type = 0;
    uint64_t id = 0;
  };
  // An event that claims to be a step, as it was written.
  struct Marker : Interval {
    int64_t number = 0;
    Flow flow;  // It is its producer.
    XSpaceWriter::Line* line = nullptr;
    uint64_t root_offset = 0;  // Of the one byte of its `_r`, in that line.
  };
  // Makes the process's overview line in a plane.
  using NewLine = absl::FunctionRef<XSpaceWriter::Line&(XSpaceWriter::Plane&)>;

  // Past this many markers or phases of one process, its later steps are left as they are.
  static constexpr size_t kMaxKept = 1 << 16;

  // `ordinal` tells the process from the others in the file.
  explicit OverviewSteps(uint64_t ordinal) : ordinal_(ordinal) {}

  // One that nothing else in the file has.
  Flow NewFlow();

  void AddMarker(const Marker& marker, int64_t thread);
  // Any other event of the process. `plane` is where it is written.
  void AddEvent(const Event& event, XSpaceWriter::Plane& plane, std::optional<int64_t> step_number);

  // `summary` has the process's steps, also those in the other parts of a split file.
  void Write(const analysis::StepSummary& summary, XSpaceWriter& writer, XSpaceWriter::Plane& host,
             NewLine new_line);

 private:
  struct GpuWork {
    XSpaceWriter::Plane* gpu = nullptr;
    Interval time;
  };
  struct KeptMarker : Marker {
    std::vector<GpuWork> work;  // From its first kernel to its last, on each GPU.
    bool is_step = false;
  };
  struct Phase : Interval {
    absl::string_view name;
  };
  struct DrawnStep : Interval {
    int64_t number = 0;
    const KeptMarker* marker = nullptr;  // Null for a step that a report finds in what repeats.
    Flow flow;
  };
  class LineWriter;

  void AddWait(const Interval& wait, const Track& track);
  void AddPhase(const Interval& phase, absl::string_view name);
  void AddWork(XSpaceWriter::Plane* gpu, const Interval& work, std::optional<int64_t> step_number);
  void NoteStart(int64_t start_ps) { starts_ = {std::min(starts_.start_ps, start_ps), start_ps}; }
  bool HasRoom(size_t count, int64_t now_ps);
  KeptMarker* FindMarker(const analysis::Step& step, bool is_retimed);
  int64_t StartWithLoading(const Interval& gap, int64_t step_ps) const;
  std::vector<DrawnStep> ChooseSteps(const analysis::StepSummary& summary);
  bool GpuAloneShows(const std::vector<DrawnStep>& steps) const;
  void WriteOnHost(const std::vector<DrawnStep>& steps, LineWriter& line) const;
  void WriteOnGpu(const std::vector<DrawnStep>& steps, const XSpaceWriter::Plane* gpu,
                  LineWriter& line) const;

  uint64_t ordinal_;
  uint64_t flow_count_ = 0;
  Interval starts_{INT64_MAX, INT64_MIN};  // Of its events in this file.
  int64_t full_from_ps_ = INT64_MAX;
  std::optional<int64_t> step_thread_;
  std::vector<KeptMarker> markers_;
  absl::flat_hash_map<int64_t, size_t> latest_marker_;  // By number.
  std::vector<Interval> waits_;                         // They do not overlap.
  std::vector<Phase> phases_;                           // Nor do these.
  std::vector<XSpaceWriter::Plane*> gpus_;              // Those with work.
};

}  // namespace planetrace
