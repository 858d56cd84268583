// A culprit's flame graph against its peers': sums both into one tree, and keeps what can be seen.
#include <functional>

#include "absl/strings/str_cat.h"
#include "client/report/picture_data.h"
#include "proto/analysis/code_origin.h"

namespace planetrace::report {
namespace {

constexpr size_t kMaxPeersDrawn = 16;
constexpr size_t kMaxFramesDrawn = 300;
constexpr double kMinFrameShare = 0.004;
constexpr double kPassedOnShare = 0.95;

// Self times by stack, on two sides. Frames are told apart by name.
class TwoSidedTree {
 public:
  enum Side { kOwn, kUsual };

  explicit TwoSidedTree(const Profile& profile) : profile_(profile) {}

  void AddTimes(const Tree& tree, const SelfTimes& times, Side side) {
    for (const auto& [node, ps] : times) {
      const size_t frame = Resolve(
          node, [&](NodeId id) { return tree[id].parent; },
          [&](NodeId id) { return profile_.LabelOf(tree[id]); });
      frames_[frame].ns[side] += ToNs(ps);
    }
  }

  // Adds what samples found its driving threads in, within `time` or outside it. Returns the sum.
  double AddSamples(const ProcessProfile& process, const Interval& time, bool within, Side side) {
    const SampledStacks& stacks = profile_.samples;
    double all_ns = 0;
    for (const ThreadTimeline& thread : process.threads) {
      if (!thread.drives_job) continue;
      for (const SampleRow& row : thread.rows) {
        const int64_t inside_ps = row.OverlapPs(time.start_ps, time.end_ps);
        const double ns = ToNs(within ? inside_ps : row.ps() - inside_ps);
        if (ns <= 0) continue;
        const size_t frame = Resolve(
            row.key.stack, [&](StackId id) { return stacks[id].caller; },
            [&](StackId id) { return RunningName(stacks[id]); });
        frames_[frame].ns[side] += ns;
        all_ns += ns;
      }
    }
    return all_ns;
  }

  // The frames that are wide enough to see, less the library's that only pass a call on.
  std::vector<FlameComparison::Frame> Finish(double usual_scale) {
    for (Frame& frame : frames_) frame.ns[kUsual] *= usual_scale;
    for (size_t i = frames_.size() - 1; i > 0; --i) {
      for (const Side side : {kOwn, kUsual})
        frames_[frames_[i].parent].ns[side] += frames_[i].ns[side];
    }
    if (frames_[0].ns[kOwn] <= 0) return {};
    std::vector<bool> is_wrapper(frames_.size());
    for (size_t i = 1; i < frames_.size(); ++i) {
      const Frame& caller = frames_[frames_[i].parent];
      if (frames_[i].ns[kOwn] >= kPassedOnShare * caller.ns[kOwn] &&
          frames_[i].ns[kUsual] >= kPassedOnShare * caller.ns[kUsual] && IsLibrary(caller) &&
          // The function that the job called says what all those below it are for.
          (caller.parent == 0 || IsLibrary(frames_[caller.parent]))) {
        is_wrapper[frames_[i].parent] = true;
      }
    }
    std::vector<size_t> shown;
    for (size_t i = 1; i < frames_.size(); ++i) {
      if (!is_wrapper[i] && frames_[i].width() >= kMinFrameShare * frames_[0].width()) {
        shown.push_back(i);
      }
    }
    // A caller is as wide as its callee or wider, and comes earlier, so it is kept if that is.
    std::ranges::stable_sort(shown, std::greater(), [&](size_t i) { return frames_[i].width(); });
    shown.resize(std::min(shown.size(), kMaxFramesDrawn));

    std::vector<FlameComparison::Frame> drawn;
    drawn.reserve(shown.size());
    std::vector<int> places(frames_.size(), -1);
    for (const size_t i : shown) {
      size_t parent = frames_[i].parent;
      while (is_wrapper[parent]) parent = frames_[parent].parent;
      places[i] = static_cast<int>(drawn.size());
      drawn.push_back(
          {frames_[i].name, places[parent], frames_[i].ns[kOwn], frames_[i].ns[kUsual]});
    }
    return drawn;
  }

 private:
  struct Frame {
    std::string name;
    size_t parent = 0;
    std::array<double, 2> ns = {};

    double width() const { return std::max(ns[kOwn], ns[kUsual]); }
  };

  static bool IsLibrary(const Frame& frame) {
    const std::string file = analysis::ParseFrameName(frame.name).file;
    return !file.empty() && analysis::OriginOfPythonFile(file) != analysis::CodeOrigin::kJob;
  }

  // Native frames below Python's have none, since only some samples have them.
  std::string RunningName(const SampledStacks::Frame& frame) const {
    const std::string& name = profile_.names[frame.name];
    if (frame.is_native) return frame.has_python ? "" : name;
    const analysis::FrameName parts = analysis::ParseFrameName(name);
    if (parts.file.empty() || frame.line <= 0) return name;
    return absl::StrCat(parts.file, ":", frame.line, " ", parts.function);
  }

  // The frame for a node of the one source that this tree is made from, whose root is 0. A node
  // with no name counts as its caller.
  template <typename CallerOf, typename NameOf>
  size_t Resolve(uint32_t id, CallerOf caller_of, NameOf name_of) {
    std::vector<uint32_t> missing;
    for (; !frame_of_.contains(id); id = caller_of(id)) missing.push_back(id);
    size_t frame = frame_of_[id];
    for (auto at = missing.rbegin(); at != missing.rend(); ++at) {
      if (std::string name = name_of(*at); !name.empty()) {
        const auto [child, is_new] = children_.try_emplace(std::pair(frame, name), frames_.size());
        if (is_new) frames_.push_back({std::move(name), frame});
        frame = child->second;
      }
      frame_of_[*at] = frame;
    }
    return frame;
  }

  const Profile& profile_;
  std::vector<Frame> frames_{1};  // The first is the root. A caller comes before its callees.
  absl::flat_hash_map<uint32_t, size_t> frame_of_ = {{0, 0}};
  absl::flat_hash_map<std::pair<size_t, std::string>, size_t> children_;
};

// What a process's time can be compared by.
struct FlameSource {
  const char* view;  // As in Cause.
  const char* title;
  Tree Profile::*tree;
  SelfTimes ProcessProfile::*times;
};

constexpr FlameSource kFlameSources[] = {
    {"kernels", "GPU kernels", &Profile::kernels, &ProcessProfile::kernel_times},
    {"workers", "Worker processes", &Profile::code, &ProcessProfile::worker_times},
    {"gil", "Holders of the GIL", &Profile::code, &ProcessProfile::gil_holder_times},
    {"code", "Main threads", &Profile::code, &ProcessProfile::code_times},
    {"scopes", "Scopes", &Profile::scopes, &ProcessProfile::scope_times}};

// Evenly spread over the finding's peers, or else over those that wait.
std::vector<int> PeersToDraw(const Finding& finding) {
  std::vector<int> all = finding.peers;
  if (all.empty()) {
    for (const Wait& wait : finding.waits) {
      all.insert(all.end(), wait.waiting.begin(), wait.waiting.end());
    }
  }
  std::ranges::sort(all);
  all.erase(std::unique(all.begin(), all.end()), all.end());
  std::erase(all, finding.culprits[0]);
  std::vector<int> spread(std::min(all.size(), kMaxPeersDrawn));
  for (size_t i = 0; i < spread.size(); ++i) spread[i] = all[i * all.size() / spread.size()];
  return spread;
}

std::string LabelOfMean(const Profile& profile, const std::vector<int>& peers) {
  if (peers.size() == 1) return profile.processes[peers[0]].label;
  return absl::StrCat("the mean of ", peers.size(), " peers");
}

// With no peers to compare with, a process is compared with the rest of its own time.
FlameComparison CompareIncident(const Profile& profile, const ProcessProfile& culprit,
                                std::vector<int> peers, const Interval& when) {
  TwoSidedTree tree(profile);
  const double own_ns = tree.AddSamples(culprit, when, /*within=*/true, TwoSidedTree::kOwn);
  std::erase_if(peers, [&](int i) {
    return tree.AddSamples(profile.processes[i], when, /*within=*/true, TwoSidedTree::kUsual) == 0;
  });
  FlameComparison comparison{.title = "During the incident",
                             .own_label = culprit.label,
                             .is_sampled = true,
                             .has_running_lines = true};
  if (!peers.empty()) {
    comparison.usual_label = LabelOfMean(profile, peers);
    comparison.frames = tree.Finish(1.0 / static_cast<double>(peers.size()));
  } else if (const double other_ns =
                 tree.AddSamples(culprit, when, /*within=*/false, TwoSidedTree::kUsual);
             other_ns > 0) {
    comparison.usual_label = "as long a stretch of its other time";
    comparison.frames = tree.Finish(own_ns / other_ns);
  }
  return comparison;
}

FlameComparison CompareWholeRuns(const Profile& profile, const ProcessProfile& culprit,
                                 std::vector<int> peers, const FlameSource& source) {
  // A peer that lacks this tracer is not one that spends no time.
  std::erase_if(peers, [&](int i) { return (profile.processes[i].*source.times).empty(); });
  if (peers.empty()) return {};
  TwoSidedTree tree(profile);
  tree.AddTimes(profile.*source.tree, culprit.*source.times, TwoSidedTree::kOwn);
  for (const int i : peers) {
    tree.AddTimes(profile.*source.tree, profile.processes[i].*source.times, TwoSidedTree::kUsual);
  }
  return {.title = source.title,
          .own_label = culprit.label,
          .usual_label = LabelOfMean(profile, peers),
          .is_sampled = source.times == &ProcessProfile::gil_holder_times ||
                        (source.tree == &Profile::code && culprit.code_is_sampled),
          .frames = tree.Finish(1.0 / static_cast<double>(peers.size()))};
}

bool ShowsCause(const FlameSource& source, const Finding& finding) {
  const absl::string_view view = source.view;
  return (!finding.causes.empty() && finding.causes[0].view == view) ||
         (view == "kernels" && finding.cause == RootCause::kGpu) ||
         (view == "workers" && finding.cause == RootCause::kLoader) ||
         (view == "gil" && finding.cause == RootCause::kGil);
}

}  // namespace

std::vector<FlameComparison> CompareFlames(const Profile& profile, const Finding& finding) {
  // Where time went explains neither a death nor where memory went.
  if (finding.culprits.empty() || finding.kind == "died" || finding.kind == "memory_growth")
    return {};
  const ProcessProfile& culprit = profile.processes[finding.culprits[0]];
  const std::vector<int> peers = PeersToDraw(finding);
  std::vector<FlameComparison> all;
  const auto add = [&](FlameComparison comparison) {
    if (!comparison.frames.empty()) all.push_back(std::move(comparison));
  };
  if (finding.when.ps() > 0) add(CompareIncident(profile, culprit, peers, finding.when));
  const bool has_incident = !all.empty();
  for (const FlameSource& source : kFlameSources) {
    const absl::string_view view = source.view;
    // The incident's samples are of the same threads as the last two sources.
    const bool is_wanted = view == "code"     ? !has_incident
                           : view == "scopes" ? all.empty()
                                              : ShowsCause(source, finding);
    if (is_wanted) add(CompareWholeRuns(profile, culprit, peers, source));
  }
  // A lasting fault shows in the whole run, and its main thread only waits for the cause.
  if (has_incident && finding.kind == "straggler")
    std::rotate(all.begin(), all.begin() + 1, all.end());
  return all;
}

}  // namespace planetrace::report
