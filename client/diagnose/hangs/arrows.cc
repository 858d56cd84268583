#include "client/diagnose/hangs/arrows.h"

#include <map>
#include <set>

#include "absl/strings/str_cat.h"

namespace planetrace::report::hang {
namespace {

// Those that are further away, or in yet other calls, share the last arrow.
constexpr size_t kMaxArrows = 6;

struct Arrow {
  std::vector<int> meetings;
  std::vector<int> waiting;
  std::vector<int> awaited;
};

class ArrowFinder {
 public:
  ArrowFinder(const WaitGraph& graph, const Hang& hang)
      : graph_(graph),
        lacking_(graph.members.size()),
        is_reached_(graph.members.size()),
        is_drawn_(graph.meetings.size()) {
    for (int i = 0; i < std::ssize(graph.meetings); ++i) {
      for (const int member : graph.meetings[i].awaited) lacking_[member].push_back(i);
    }
    const bool is_absence = hang.kind == Hang::Kind::kAbsent;
    if (is_absence) Reach(hang.at_fault);
    std::vector<int> next = hang.meetings;
    // The sides of a mismatch or of a small circle are what the picture is about.
    bool keeps_apart = hang.kind == Hang::Kind::kMismatch ||
                       (hang.kind == Hang::Kind::kDeadlock && next.size() < kMaxArrows);
    for (bool is_first = true; !next.empty(); is_first = keeps_apart = false) {
      next = AddLayer(next, keeps_apart, /*keeps_all_awaited=*/is_first && !is_absence);
    }
  }

  std::vector<Arrow>& arrows() { return arrows_; }

 private:
  // Returns those that were not reached before.
  std::vector<int> Reach(const std::vector<int>& members) {
    std::vector<int> fresh;
    for (const int i : members) {
      if (!is_reached_[i]) fresh.push_back(i);
      is_reached_[i] = true;
    }
    return fresh;
  }

  // Returns the meetings that lack a rank which waits in one of these.
  std::vector<int> AddLayer(std::vector<int> meetings, bool keeps_apart, bool keeps_all_awaited) {
    // A rank with several calls open is shown in the oldest.
    if (!keeps_apart) {
      std::ranges::stable_sort(meetings, {},
                               [&](int i) { return graph_.meetings[i].call.start_ps; });
    }
    std::map<int64_t, size_t> arrow_of;
    std::vector<int> next;
    for (const int index : meetings) {
      if (is_drawn_[index]) continue;
      is_drawn_[index] = true;
      const Meeting& meeting = graph_.meetings[index];
      std::vector<int> awaited = meeting.awaited;
      awaited.insert(awaited.end(), meeting.suspects.begin(), meeting.suspects.end());
      if (!keeps_all_awaited) std::erase_if(awaited, [&](int i) { return !is_reached_[i]; });
      const std::vector<int> waiting = Reach(meeting.waiting);
      if (waiting.empty()) continue;
      const int64_t key = keeps_apart ? int64_t{index} : int64_t{meeting.call.name};
      const auto [entry, is_new] =
          arrow_of.try_emplace(key, std::min(arrows_.size(), kMaxArrows - 1));
      if (entry->second == arrows_.size()) arrows_.emplace_back();
      Arrow& arrow = arrows_[entry->second];
      arrow.meetings.push_back(index);
      arrow.waiting.insert(arrow.waiting.end(), waiting.begin(), waiting.end());
      arrow.awaited.insert(arrow.awaited.end(), awaited.begin(), awaited.end());
      for (const int i : waiting) next.insert(next.end(), lacking_[i].begin(), lacking_[i].end());
    }
    return next;
  }

  const WaitGraph& graph_;
  std::vector<std::vector<int>> lacking_;  // By member: the meetings that await it.
  std::vector<bool> is_reached_;
  std::vector<bool> is_drawn_;
  std::vector<Arrow> arrows_;
};

// "all_reduce 31 of group 0", or for a meeting that only stacks show, the line of its first rank.
std::string MeetingText(const Profile& profile, const WaitGraph& graph, const Meeting& meeting) {
  if (meeting.basis == Meeting::Basis::kStacks) {
    const auto line_of = [&](int i) { return LineText(profile, graph.members[i].place); };
    const std::string line = line_of(meeting.waiting[0]);
    const bool is_one =
        std::ranges::all_of(meeting.waiting, [&](int i) { return line_of(i) == line; });
    return is_one ? line : line + " or a call like it";
  }
  const Collective& call = meeting.call;
  return absl::StrCat(profile.names[call.name],
                      call.sequence < 0 ? "" : absl::StrCat(" ", call.sequence),
                      call.group == kNoName ? "" : " of group " + profile.names[call.group]);
}

std::string WhereText(const Profile& profile, const WaitGraph& graph,
                      const std::vector<int>& meetings) {
  const Meeting& first = graph.meetings[meetings[0]];
  if (meetings.size() == 1) return MeetingText(profile, graph, first);
  const bool is_alike = std::ranges::all_of(
      meetings, [&](int i) { return graph.meetings[i].call.name == first.call.name; });
  if (!is_alike) return absl::StrCat(meetings.size(), " different calls");
  const std::string& name = profile.names[first.call.name];
  return IsTransfer(profile, first.call) ? name
                                         : absl::StrCat(name, " of ", meetings.size(), " groups");
}

}  // namespace

std::vector<Wait> ArrowsTo(const Profile& profile, const WaitGraph& graph, const Hang& hang) {
  ArrowFinder finder(graph, hang);
  std::vector<Wait> waits;
  waits.reserve(finder.arrows().size());
  for (const Arrow& arrow : finder.arrows()) {
    const int64_t wait_ps = graph.is_dump ? 0 : graph.meetings[arrow.meetings[0]].wait_ps;
    waits.push_back({ProcessesOf(graph, arrow.waiting), ProcessesOf(graph, arrow.awaited),
                     WhereText(profile, graph, arrow.meetings), ToNs(wait_ps)});
  }
  return waits;
}

std::vector<int> ProcessesOf(const Standing& standing, const std::vector<int>& members) {
  std::set<int> processes;
  for (const int i : members) processes.insert(standing.members[i].process);
  return {processes.begin(), processes.end()};
}

}  // namespace planetrace::report::hang
