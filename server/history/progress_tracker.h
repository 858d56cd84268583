#pragma once

#include <algorithm>
#include <deque>
#include <map>
#include <string>

#include "proto/profiler.pb.h"
#include "proto/xplane/chunk.h"
#include "server/convert/timeline.h"

namespace planetrace {

// Follows how far one process has come, from its chunks, in a few kilobytes. `planetrace watch` and
// the metrics read the result. It is not thread-safe.
class ProgressTracker {
 public:
  explicit ProgressTracker(int64_t main_thread) : main_thread_(main_thread) {}

  void Add(const Chunk& chunk);
  // `open` has the events that have not ended yet.
  void SetOpenEvents(const Chunk& open);

  // Leaves `process_id`, `since_ns` and `ended_ns` unset.
  v1::Progress Describe(int64_t now_ns) const;

 private:
  struct TwoLongest {
    void Add(int64_t ns) {
      second_ns = std::max(second_ns, std::min(first_ns, ns));
      first_ns = std::max(first_ns, ns);
    }
    int64_t first_ns = 0;
    int64_t second_ns = 0;
  };

  void AddSamples(const Chunk& chunk);
  void AddEvent(const Chunk& chunk, const LineInfo& line, const Row& row);
  void AddPhase(int64_t thread, const std::string& name, Span span);
  void AddStep(const LineInfo& line, int64_t number, Span span);
  int64_t UsualStepNs() const;

  const int64_t main_thread_;
  v1::Progress progress_;
  int64_t step_thread_ = 0;  // 0 until there has been a step.
  bool job_marks_steps_ = false;
  int64_t last_compilation_ns_ = 0;
  int64_t sampled_until_ns_ = 0;
  std::deque<int64_t> step_times_ns_;  // The latest.
  // The longest steps of each of the latest hours, by the hour's number.
  std::map<int64_t, TwoLongest> longest_step_ns_;
  // The latest phases of the steps' thread that no phase is known to lie around.
  std::deque<Span> outer_phases_;
  std::map<std::string, double> unfinished_phase_ns_;  // Of the step that is under way.
  // Sums over the recent steps, in which the older weigh less.
  std::map<std::string, double> recent_phase_ns_;
  double recent_step_ns_ = 0;
};

}  // namespace planetrace
