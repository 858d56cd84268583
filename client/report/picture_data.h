// The three pictures of a finding.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "client/diagnose/findings.h"

namespace planetrace::report {

// Ranks against time. Its times are on the profile's timeline.
struct RankTimeline {
  // One collective or compilation, or several that overlap or are too short to draw apart.
  struct Span : Interval {
    int64_t covered_ps = 0;  // Less than its length if there are gaps between them.
    int count = 1;
    int name = 0;  // Of the first, in `names`.
  };
  // One step, or several that are too short to draw apart.
  struct Steps : Interval {
    int64_t first = 0;
    int64_t last = 0;
    int64_t work_ps = 0;
    analysis::StepParts parts;
  };
  // One process. In a large job it stands for several that are alike.
  struct Lane {
    std::string label;    // Of all that it stands for.
    std::string process;  // The one that is drawn: their median by time in collectives.
    std::string host;
    int processes = 1;
    bool is_at_fault = false;
    int64_t least_waited_ps = 0;  // Of them all, in the window.
    int64_t most_waited_ps = 0;
    Interval seen;
    std::vector<Steps> steps;
    std::vector<Span> waits;
    std::vector<Span> compilations;
    Interval open;  // The collective that it never left. It has no length if there is none.
    std::string open_name;
    int64_t end_ps = 0;
    std::string ending;  // "was killed by SIGKILL". Empty if it does not end in the window.
  };

  Interval window;
  double window_start_ns = 0;        // As the user is told it.
  std::optional<Interval> incident;  // Without one, the window is a typical stretch.
  std::vector<Lane> lanes;
  std::vector<std::string> names;
};

// Who waits for whom. No process is in two nodes.
struct WaitGraph {
  struct Node {
    std::string label;
    int processes = 0;
    bool is_at_fault = false;
  };
  struct Arrow {
    int from = 0;  // Both are indexes into `nodes`.
    int to = 0;
    std::string where;  // These two are of the longest of its waits.
    double ns = 0;
    int waits = 0;
  };

  std::vector<Node> nodes;
  std::vector<Arrow> arrows;
};

// Two flame graphs over one tree: a culprit's, and what it is compared with.
struct FlameComparison {
  struct Frame {
    std::string name;
    int parent = -1;    // An earlier frame.
    double own_ns = 0;  // Both include callees.
    double usual_ns = 0;
  };

  std::string title;  // "Loader workers".
  std::string own_label;
  std::string usual_label;
  bool is_sampled = false;
  bool has_running_lines = false;  // Else a frame's line is its function's first.
  std::vector<Frame> frames;
};

struct FindingPictures {
  // These three say whose they are. A place in the list would not: a baseline adds findings later.
  std::string kind;
  std::string job;
  std::string summary;

  std::optional<RankTimeline> timeline;
  std::optional<WaitGraph> waits;
  std::vector<FlameComparison> flames;  // The one that shows the cause comes first.
};

// Each is empty if the profile or the finding lacks the data.
std::optional<RankTimeline> MakeRankTimeline(const Profile& profile, const Finding& finding);
std::optional<WaitGraph> MakeWaitGraph(const Profile& profile, const Finding& finding);
std::vector<FlameComparison> CompareFlames(const Profile& profile, const Finding& finding);

// By process. A culprit that only serves as an example, as the first of many to be killed does, is
// not at fault.
std::vector<bool> WhoIsAtFault(const Profile& profile, const Finding& finding);

}  // namespace planetrace::report
