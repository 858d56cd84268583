// Finds the same collective, and the same step, in the members of one job.
#pragma once

#include <span>
#include <vector>

#include "proto/scan/time_in_collectives.h"

namespace planetrace::report {

// When one process entered and left a collective.
struct Arrival : Interval {
  int process = 0;
  const Collective* event = nullptr;  // Null where steps are matched.
};

// Collectives, or steps, that were each found in two or more processes, which can be compared
// there.
class Matches {
 public:
  struct Match {
    NameId name = kNoName;
    uint64_t communicator = 0;
    bool is_on_device = false;
    bool has_root = false;  // As a broadcast does, so some ranks can leave it before others come.
    size_t first = 0;       // This and `size` locate its arrivals.
    size_t size = 0;
  };

  // Adds nothing if fewer than two processes arrive. One with several GPUs arrives with the last.
  void Add(const Collective& kind, bool has_root, std::vector<Arrival>& arrivals);
  void SortByTime();

  const std::vector<Match>& all() const { return matches_; }
  // By start.
  std::span<const Arrival> ArrivalsOf(const Match& match) const {
    return {&arrivals_[match.first], match.size};
  }
  size_t arrival_count() const { return arrivals_.size(); }

 private:
  std::vector<Match> matches_;
  std::vector<Arrival> arrivals_;
};

// Matches by communicator, name and sequence number. Without a sequence number it goes by time and
// order.
Matches MatchCollectives(const Profile& profile, const Job& job);

// Matches by step number. The arrival is when the step's work would have been done, had all
// processes begun it at the same moment.
Matches MatchSteps(const Profile& profile, const Job& job);

// How far apart two processes' clocks may be, or kUnknownBound.
int64_t ClockBoundPs(const Profile& profile, int process, int other);

// Completes a scan. For each job it works out the members of groups, numbers found steps alike on
// all ranks, takes a phase of the step that all ranks leave together as the job's collective if it
// shows no other, and decides whether the job is a pipeline. It also sets Step::collective_ps.
void LineUpProcesses(Profile& profile);

}  // namespace planetrace::report
