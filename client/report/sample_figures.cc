#include "client/report/sample_figures.h"

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"

namespace planetrace::report {
namespace {

constexpr size_t kMaxShares = 32;

// Where a sampled frame is among the timed calls.
struct TimedPlace {
  NodeId node = kRoot;      // Its own, or else that of its nearest caller that has one.
  bool is_lost = false;     // It or a caller is a Python frame that no timed call matches.
  NameId native = kNoName;  // The most telling native frame since the last Python one.
};

// Timed calls have built-ins between their Python frames, where samples have native frames or
// nothing. So both are matched by their Python frames alone.
std::vector<TimedPlace> PlaceAmongTimedCalls(const Profile& profile) {
  const Tree& code = profile.code;
  absl::flat_hash_map<std::pair<NodeId, NameId>, NodeId> callees;
  std::vector<NodeId> python_frame_of(code.size(), kRoot);
  for (NodeId id = kRoot + 1; id < code.size(); ++id) {
    const Node& node = code[id];
    python_frame_of[id] = python_frame_of[node.parent];
    if (node.calls.count() == 0 || node.kind != Kind::kPlain ||
        IsBuiltIn(profile.names[node.name])) {
      continue;
    }
    NodeId& callee = callees[{std::exchange(python_frame_of[id], id), node.name}];
    if (callee == kRoot || node.calls.total_ns() > code[callee].calls.total_ns()) callee = id;
  }

  const SampledStacks& stacks = profile.samples;
  std::vector<TimedPlace> places(stacks.size());
  for (StackId id = kNoStack + 1; id < stacks.size(); ++id) {
    const SampledStacks::Frame& frame = stacks[id];
    TimedPlace& place = places[id] = places[frame.caller];
    if (place.is_lost) continue;
    if (frame.is_native) {
      if (!IsRuntimeLibrary(SplitNativeName(profile.names[frame.name]).library)) {
        place.native = frame.name;
      }
    } else if (const auto callee = callees.find({place.node, frame.name});
               callee != callees.end()) {
      place = {callee->second};
    } else {
      place = {place.node, /*is_lost=*/true};
    }
  }
  return places;
}

void AddState(const StackAndState& key, double ns, double samples, SampleFigures& figures) {
  figures.samples += samples;
  figures.activity_ns[static_cast<size_t>(key.activity)] += ns;
  if (key.detail == kNoName) return;
  (key.activity == ThreadActivity::kBlocked ? figures.system_calls : figures.gil_holders)
      .Add(key.detail, ns);
}

}  // namespace

void TimeShares::Add(int64_t key, double ns) {
  auto share = absl::c_find_if(shares_, [key](const Share& one) { return one.first == key; });
  if (share != shares_.end()) {
    share->second += ns;
  } else if (shares_.size() < kMaxShares) {
    shares_.emplace_back(key, ns);
  } else {
    share = absl::c_min_element(shares_, [](auto& a, auto& b) { return a.second < b.second; });
    if (share->second < ns) *share = {key, ns};
  }
}

std::vector<TimeShares::Share> TimeShares::LongestFirst() const {
  std::vector<Share> sorted = shares_;
  absl::c_sort(sorted, [](const Share& a, const Share& b) {
    return std::tie(b.second, a.first) < std::tie(a.second, b.first);
  });
  return sorted;
}

void SampleFigures::operator+=(const SampleFigures& callee) {
  untimed_ns += callee.untimed_ns;
  samples += callee.samples;
  for (size_t i = 0; i < activity_ns.size(); ++i) activity_ns[i] += callee.activity_ns[i];
  system_calls += callee.system_calls;
  gil_holders += callee.gil_holders;
}

std::vector<SampleFigures> SampleFiguresOf(const Profile& profile) {
  const SampledStacks& stacks = profile.samples;
  if (stacks.times().empty()) return {};
  const Tree& code = profile.code;
  const std::vector<TimedPlace> places = PlaceAmongTimedCalls(profile);
  std::vector<SampleFigures> figures(code.size());
  std::vector<SampledTime> by_frame(stacks.size());
  for (const auto& [key, time] : stacks.times()) {
    by_frame[key.stack].ns += time.ns;
    by_frame[key.stack].timed_ns += time.timed_ns;
    if (const double ns = time.untimed_ns(); ns > 0) {
      AddState(key, ns, time.samples * ns / time.ns, figures[stacks[key.stack].node]);
    }
    if (const double ns = time.timed_ns; ns > 0) {
      const TimedPlace& place = places[key.stack];
      AddState(key, ns, time.samples * ns / time.ns, figures[place.node]);
      if (place.native != kNoName) figures[place.node].native.Add(place.native, ns);
    }
  }
  for (StackId id = stacks.size() - 1; id > kNoStack; --id) {
    const SampledStacks::Frame& frame = stacks[id];
    const SampledTime& time = by_frame[id];
    by_frame[frame.caller].ns += time.ns;
    by_frame[frame.caller].timed_ns += time.timed_ns;
    if (frame.is_native || frame.line <= 0) continue;
    // A frame that did not fit into the tree has its caller's node.
    if (time.untimed_ns() > 0 && frame.node != stacks[frame.caller].node) {
      figures[frame.node].lines.Add(frame.line, time.untimed_ns());
    }
    if (time.timed_ns > 0 && !places[id].is_lost) {
      figures[places[id].node].lines.Add(frame.line, time.timed_ns);
    }
  }
  for (NodeId id = kRoot + 1; id < code.size(); ++id) figures[id].untimed_ns = stacks.SelfNsOf(id);
  code.SumUpwards(figures);
  return figures;
}

bool IsBuiltIn(absl::string_view name) { return absl::StartsWith(name, "<built-in"); }

}  // namespace planetrace::report
