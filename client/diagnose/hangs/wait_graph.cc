#include "client/diagnose/hangs/wait_graph.h"

#include "client/diagnose/hangs/counts.h"
#include "client/diagnose/hangs/crossed_queues.h"
#include "client/diagnose/hangs/mismatches.h"

namespace planetrace::report::hang {
namespace {

// Each meeting of a lane is checked against all of its members, so their number is limited.
constexpr int kMaxMeetingsOfLane = 8;
// Ranks queue the same collective less far apart than this.
constexpr int64_t kRunAheadPs = kSecondPs;

int64_t MedianPs(const std::vector<int>& members, const auto& ps_of) {
  std::vector<double> values;
  values.reserve(members.size());
  for (const int member : members) values.push_back(static_cast<double>(ps_of(member)));
  return static_cast<int64_t>(Median(std::move(values)));
}

class GraphBuilder {
 public:
  GraphBuilder(const Profile& profile, const Job& job, WaitGraph& graph)
      : profile_(profile),
        graph_(graph),
        members_(graph.members),
        counts_(profile, job, graph),
        is_settled_(graph.members.size()) {}

  void Build() {
    graph_.has_one_communicator = counts_.HasOneCommunicator();
    AddMismatches();
    for (int i = 0; i < std::ssize(members_); ++i) {
      members_[i].has_fallen_behind = HasFallenBehind(i);
      if (members_[i].silent_ps > 0 || members_[i].has_fallen_behind) is_settled_[i] = true;
    }
    AddOpenCollectives();
    AddQueuedCollectives();
    // A collective is the surer wait, since a transfer may have been posted ahead of time.
    Settle();
    AddTransfers();
    Settle();
    AddOldest();
    if (graph_.meetings.empty()) AddCrossedQueues();
    AddStacks();
  }

 private:
  struct Entry {
    int member = 0;
    const Collective* call = nullptr;
  };
  // How many members of a communicator are where, with respect to one collective.
  struct Turnout {
    int finished = 0;
    int unfinished = 0;
    int missing = 0;
  };

  const ProcessProfile& ProcessOf(int member) const {
    return profile_.processes[members_[member].process];
  }

  void Settle() {
    for (size_t i = 0; i < members_.size(); ++i) {
      if (!members_[i].meetings.empty()) is_settled_[i] = true;
    }
  }

  int Add(Meeting meeting) {
    const int index = static_cast<int>(graph_.meetings.size());
    meeting.wait_ps = MedianPs(meeting.waiting, [&](int i) { return members_[i].still_ps; });
    for (const int i : meeting.waiting) members_[i].meetings.push_back(index);
    graph_.meetings.push_back(std::move(meeting));
    return index;
  }

  void AddMismatches() {
    for (std::vector<Meeting>& sides : FindMismatches(profile_, graph_, counts_)) {
      std::vector<int>& added = graph_.mismatches.emplace_back();
      for (size_t i = 1; i < sides.size(); ++i) {
        sides[0].awaited.insert(sides[0].awaited.end(), sides[i].waiting.begin(),
                                sides[i].waiting.end());
        if (i < kMaxMeetingsOfLane) sides[i].awaited = sides[0].waiting;
      }
      for (Meeting& side : sides) added.push_back(Add(std::move(side)));
    }
    Settle();
  }

  bool HasFallenBehind(int member) {
    if (members_[member].open.empty()) return false;
    const Collective& oldest = members_[member].open[0];
    const Lane lane = counts_.LaneOf(oldest);
    if (lane.kind != Lane::Kind::kCollectives || oldest.sequence < 0) return false;
    const auto [entry, is_new] = turnouts_.try_emplace({lane, oldest.sequence});
    Turnout& turnout = entry->second;
    if (is_new) {
      const Communicator& group = counts_.CommunicatorOf(lane.communicator);
      turnout.missing = group.unseen;
      for (const int i : group.members) {
        const Counts::Count count = counts_.Of(i, lane);
        ++(count.finished >= oldest.sequence  ? turnout.finished
           : count.entered >= oldest.sequence ? turnout.unfinished
                                              : turnout.missing);
      }
    }
    // The root of a gather is the last to finish, and may be waiting for one that is missing.
    return turnout.missing == 0 && turnout.finished >= turnout.unfinished;
  }

  bool IsSuspect(int member) const {
    return members_[member].is_still && members_[member].open.empty();
  }

  // Adds the first collective of the lane that some have entered and another has not.
  void AddFirstIncomplete(const Lane& lane, const std::vector<Entry>& entries,
                          Meeting::Basis basis) {
    const Communicator& group = counts_.CommunicatorOf(lane.communicator);
    int64_t lowest = INT64_MAX;
    for (const int i : group.members) {
      lowest = std::min(lowest, counts_.Of(i, lane).entered.value_or(INT64_MAX));
    }
    Meeting meeting{.basis = basis, .unseen = group.unseen};
    for (const auto& [member, call] : entries) {
      if (call->sequence <= lowest) continue;
      if (meeting.waiting.empty() || call->sequence < meeting.call.sequence) meeting.call = *call;
      if (meeting.waiting.empty() || meeting.waiting.back() != member) {
        meeting.waiting.push_back(member);
      }
    }
    if (meeting.waiting.empty()) return;
    if (basis == Meeting::Basis::kQueued) meeting.call.sequence = lowest + 1;
    for (const int i : group.members) {
      const std::optional<int64_t> entered = counts_.Of(i, lane).entered;
      if (entered && *entered < meeting.call.sequence) meeting.awaited.push_back(i);
      if (!entered && IsSuspect(i)) meeting.suspects.push_back(i);
    }
    Add(std::move(meeting));
  }

  void AddOpenCollectives() {
    std::map<Lane, std::vector<Entry>> lanes;
    for (int i = 0; i < std::ssize(members_); ++i) {
      for (const OpenCollective& call : members_[i].open) {
        const Lane lane = counts_.LaneOf(call);
        if (is_settled_[i] || lane.kind != Lane::Kind::kCollectives || call.sequence < 0) continue;
        lanes[lane].push_back({i, &call});
      }
    }
    for (const auto& [lane, entries] : lanes) {
      AddFirstIncomplete(lane, entries, Meeting::Basis::kOpen);
    }
  }

  void AddQueuedCollectives() {
    std::map<Lane, std::vector<Entry>> lanes;
    for (int i = 0; i < std::ssize(members_); ++i) {
      if (is_settled_[i] || !members_[i].is_still || members_[i].has_exited) continue;
      for (const analysis::CollectiveSeries& series : ProcessOf(i).series) {
        const Lane lane = counts_.LaneOf(series.last);
        if (!series.is_only_queued || lane.kind != Lane::Kind::kCollectives) continue;
        if (lane.communicator != 0) lanes[lane].push_back({i, &series.last});
      }
    }
    for (const auto& [lane, entries] : lanes) {
      // A member that shows none of this kind may have queued it just before its recording.
      const Collective& call = *entries[0].call;
      for (const int i : counts_.CommunicatorOf(lane.communicator).members) {
        const int64_t from_ps = std::max(profile_.window.start_ps, ProcessOf(i).seen.start_ps);
        const bool is_well_inside = call.start_ps - kRunAheadPs >= from_ps;
        if (is_well_inside && !counts_.Of(i, lane).entered && !ProcessOf(i).series.empty()) {
          counts_.SetEntered(i, lane, call.sequence - 1);
        }
      }
      AddFirstIncomplete(lane, entries, Meeting::Basis::kQueued);
    }
  }

  // The other end of a transfer, and its lane there. There is none if it was not captured.
  std::optional<std::pair<int, Lane>> OtherEndOf(int member, const Lane& lane) {
    const Communicator& group = counts_.CommunicatorOf(lane.communicator);
    const auto peer = group.member_at.find(lane.peer);
    const auto own = group.rank_of.find(member);
    if (peer == group.member_at.end() || own == group.rank_of.end()) return std::nullopt;
    const bool sends = lane.kind == Lane::Kind::kSends;
    return std::pair(peer->second,
                     Lane{lane.communicator, sends ? Lane::Kind::kReceives : Lane::Kind::kSends,
                          kNoName, own->second});
  }

  void AddTransfers() {
    for (int i = 0; i < std::ssize(members_); ++i) {
      if (is_settled_[i]) continue;
      absl::flat_hash_set<int> awaited;
      for (const OpenCollective& call : members_[i].open) {
        const auto other = OtherEndOf(i, counts_.LaneOf(call));
        if (!other) continue;
        const Counts::Count count = counts_.Of(other->first, other->second);
        const bool is_posted =
            call.sequence >= 0 && count.entered ? count.entered >= call.sequence : count.has_open;
        if (is_posted || !awaited.insert(other->first).second) continue;
        Meeting meeting{.call = call, .waiting = {i}};
        (ProcessOf(other->first).no_agent ? meeting.suspects : meeting.awaited) = {other->first};
        Add(std::move(meeting));
      }
    }
  }

  // Whether the member has entered that lane, but cannot get to it yet.
  bool IsHeldUp(int member, const Lane& lane) {
    const Member& other = members_[member];
    if (!counts_.Of(member, lane).has_open) return false;
    return other.silent_ps > 0 || (!other.open.empty() && counts_.LaneOf(other.open[0]) != lane);
  }

  void AddOldestTransfer(int member, const Collective& call, const Lane& lane) {
    Meeting meeting{.call = call, .waiting = {member}};
    if (const auto other = OtherEndOf(member, lane); !other) {
      meeting.unseen = 1;
    } else if (IsHeldUp(other->first, other->second)) {
      meeting.awaited = {other->first};
    } else if (!counts_.Of(other->first, other->second).has_open) {
      return;  // It is over, and the job has not asked.
    }
    Add(std::move(meeting));
  }

  // For those whose meetings lack nobody, as far as the counts tell.
  void AddOldest() {
    std::map<std::pair<Lane, int64_t>, Meeting> meetings;
    for (int i = 0; i < std::ssize(members_); ++i) {
      if (is_settled_[i] || members_[i].open.empty()) continue;
      const Collective& call = members_[i].open[0];
      const Lane lane = counts_.LaneOf(call);
      if (lane.peer >= 0) {
        AddOldestTransfer(i, call, lane);
        continue;
      }
      Meeting& meeting = meetings[{lane, call.sequence}];
      if (meeting.waiting.empty()) meeting.call = call;
      meeting.waiting.push_back(i);
    }
    std::map<Lane, int> added;
    for (auto& [number, meeting] : meetings) {
      const auto& [lane, sequence] = number;
      const Communicator& group = counts_.CommunicatorOf(lane.communicator);
      meeting.unseen = group.unseen;
      // A kernel is open only once it runs, and until then its rank's GPU is at something else.
      const bool is_kernel = meeting.call.device != Collective::kOnHost;
      const bool is_checked = ++added[lane] <= kMaxMeetingsOfLane;
      for (size_t k = 0; is_checked && k < group.members.size(); ++k) {
        const int i = group.members[k];
        const Counts::Count count = counts_.Of(i, lane);
        if (sequence < 0 || !count.entered) {
          if (IsSuspect(i)) meeting.suspects.push_back(i);
        } else if (count.finished < sequence &&
                   (is_kernel ? !count.has_open || members_[i].has_fallen_behind
                              : IsHeldUp(i, lane))) {
          meeting.awaited.push_back(i);
        }
      }
      Add(std::move(meeting));
    }
  }

  void AddCrossedQueues() {
    for (Meeting& meeting : FindCrossedQueues(profile_, graph_)) {
      meeting.unseen = counts_.CommunicatorOf(meeting.call.communicator).unseen;
      Add(std::move(meeting));
      graph_.rests_on_order = true;
    }
  }

  // A hang on NCCL that began before the capture shows nothing but stacks.
  void AddStacks() {
    Meeting meeting{.basis = Meeting::Basis::kStacks};
    for (int i = 0; i < std::ssize(members_); ++i) {
      const Member& member = members_[i];
      if (!IsSuspect(i) || !member.meetings.empty()) continue;
      if (member.place.waits == Place::Waits::kYes && member.place.stay_ps >= kShortestStayPs) {
        meeting.waiting.push_back(i);
      } else if (!ProcessOf(i).code_times.empty() && !member.has_exited) {
        meeting.suspects.push_back(i);
      }
    }
    if (meeting.waiting.empty() || members_.size() < 2) return;
    meeting.wait_ps = MedianPs(meeting.waiting, [&](int i) {
      return std::min(members_[i].place.stay_ps, members_[i].still_ps);
    });
    graph_.meetings.push_back(std::move(meeting));
  }

  const Profile& profile_;
  WaitGraph& graph_;
  std::vector<Member>& members_;
  Counts counts_;
  std::vector<bool> is_settled_;  // It gets no more arrows.
  std::map<std::pair<Lane, int64_t>, Turnout> turnouts_;
};

}  // namespace

WaitGraph BuildWaitGraph(const Profile& profile, const Job& job) {
  WaitGraph graph{StandingOf(profile, job)};
  if (graph.ends_in_death || std::ranges::any_of(graph.members, &Member::is_still)) {
    GraphBuilder(profile, job, graph).Build();
  }
  return graph;
}

}  // namespace planetrace::report::hang
