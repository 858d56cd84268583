#include "client/diagnose/hangs/hang_verdict.h"

#include <set>

#include "client/diagnose/hangs/circles.h"
#include "client/diagnose/hangs/standstill.h"

namespace planetrace::report::hang {
namespace {

using Basis = Meeting::Basis;

// A member that waits for nobody, and a meeting that lacks it.
struct Root {
  int member = 0;
  int meeting = 0;
};

class Judgement {
 public:
  Judgement(const Profile& profile, const Job& job, const WaitGraph& graph)
      : profile_(profile), job_(job), graph_(graph), members_(graph.members) {}

  Verdict Make() {
    for (const std::vector<int>& sides : graph_.mismatches) AddMismatch(sides);
    for (const Circle& circle : FindCircles(graph_)) AddCircle(circle);
    CollectRoots();
    AddAbsent(missing_);
    if (IsOpen()) AddAbsent(suspects_);
    if (IsOpen()) AddAbsent(waiting_elsewhere_);
    if (IsOpen() && !has_other_end_) AddStalledMeeting();
    if (IsOpen() && !has_other_end_) AddStandstill();
    return std::move(verdict_);
  }

 private:
  bool IsOpen() const { return verdict_.hangs.empty() && verdict_.pause.at_fault.empty(); }
  const ProcessProfile& ProcessOf(int member) const {
    return profile_.processes[members_[member].process];
  }
  int64_t ShortestWaitOf(const std::vector<int>& meetings) const {
    int64_t ps = INT64_MAX;
    for (const int i : meetings) ps = std::min(ps, graph_.meetings[i].wait_ps);
    return ps;
  }

  // Unless the commonest call stays so whatever the uncaptured members have called, nobody is
  // blamed.
  std::vector<int> MinorityOf(const std::vector<int>& sides) const {
    const Meeting& most = graph_.meetings[sides[0]];
    if (most.waiting.size() <= graph_.meetings[sides[1]].waiting.size() + most.unseen) return {};
    std::set<int> minority;
    for (size_t i = 1; i < sides.size(); ++i) {
      minority.insert(graph_.meetings[sides[i]].waiting.begin(),
                      graph_.meetings[sides[i]].waiting.end());
    }
    return {minority.begin(), minority.end()};
  }

  // No wait makes a mismatch right, and gloo aborts at once on one of sizes.
  void AddMismatch(const std::vector<int>& sides) {
    has_other_end_ = true;
    if (graph_.meetings[sides[0]].wait_ps < kShortestStayPs && !graph_.ends_in_death) return;
    verdict_.hangs.push_back({Hang::Kind::kMismatch, MinorityOf(sides), sides});
  }

  void AddCircle(const Circle& circle) {
    has_other_end_ = true;
    const auto waits = [&](int i) { return members_[i].place.waits != Place::Waits::kNo; };
    const auto is_transfer = [&](int i) { return IsTransfer(profile_, graph_.meetings[i].call); };
    if (std::ranges::any_of(circle.members, waits)) {
      const size_t before = missing_.size();
      for (const int meeting : circle.meetings) {
        for (const int i : graph_.meetings[meeting].awaited) {
          if (!waits(i)) missing_.push_back({i, meeting});
        }
      }
      if (missing_.size() > before) return;
    } else if (std::ranges::all_of(circle.meetings, is_transfer)) {
      return;
    }
    if (ShortestWaitOf(circle.meetings) < graph_.patience.ps) return;

    // NCCL numbers each kind apart, so different calls at one point of a group make a circle.
    const Meeting& fullest = graph_.meetings[circle.meetings[0]];
    const bool is_mismatch = std::ranges::all_of(circle.meetings, [&](int i) {
      return graph_.meetings[i].call.communicator == fullest.call.communicator && !is_transfer(i);
    });
    // One call shows both as queued and as a kernel, but each rank takes only one side.
    std::set<int> placed;
    std::vector<int> sides;
    for (const int i : circle.meetings) {
      const std::vector<int>& waiting = graph_.meetings[i].waiting;
      if (std::ranges::none_of(waiting, [&](int member) { return placed.contains(member); }))
        sides.push_back(i);
      placed.insert(waiting.begin(), waiting.end());
    }
    if (is_mismatch && sides.size() > 1) {
      verdict_.hangs.push_back({Hang::Kind::kMismatch, MinorityOf(sides), sides});
      return;
    }
    verdict_.hangs.push_back(
        {Hang::Kind::kDeadlock, OutOfOrder(profile_, graph_, circle), circle.meetings});
  }

  // A server's other ranks wait in a broadcast or a receive until its first one gets a request.
  bool IsIdleServer(int member, const Meeting& meeting) const {
    static const LazyRE2 kHandOut = {R"((?i)broadcast|bcast|recv|(^|[ :.])scatter)"};
    const ProcessProfile& process = ProcessOf(member);
    const bool trains = (!process.steps.empty() || process.cut_step_ps > 0) &&
                        process.step_origin != analysis::StepOrigin::kCollective;
    if (trains || !AwaitsRequests(profile_, members_[member].place)) return false;
    return meeting.basis == Basis::kStacks
               ? HasFrame(profile_, members_[meeting.waiting[0]].place, *kHandOut)
               : RE2::PartialMatch(profile_.names[meeting.call.name], *kHandOut);
  }

  // A rank that fell silent well before the wait began, or along with its whole host, may have come
  // since, for all that we know.
  bool IsOutOfSight(int member, const Meeting& meeting) const {
    const int64_t silent_ps = members_[member].silent_ps;
    return silent_ps > 0 &&
           (members_[member].host_is_silent || silent_ps > meeting.wait_ps + graph_.patience.ps);
  }

  void CollectAwaited(int index) {
    const Meeting& meeting = graph_.meetings[index];
    // Ranks that go on without the few that wait are not the ones that are out of step.
    const bool spares_busy =
        IsTransfer(profile_, meeting.call) || meeting.awaited.size() > meeting.waiting.size();
    const bool sees_all = job_.is_whole && members_.size() == job_.members.size();
    for (const int i : meeting.awaited) {
      const Member& member = members_[i];
      if (!member.meetings.empty() || IsOutOfSight(i, meeting)) continue;
      if ((spares_busy && !member.is_still) || IsIdleServer(i, meeting)) {
        has_other_end_ = true;
      } else if (member.place.MayWait() && member.silent_ps == 0) {
        if (meeting.basis == Basis::kOpen && sees_all) waiting_elsewhere_.push_back({i, index});
      } else if (meeting.basis == Basis::kOpen || member.has_exited ||
                 !member.place.frames.empty() || graph_.has_one_communicator) {
        missing_.push_back({i, index});
      } else {
        unexplained_.push_back({i, index});
      }
    }
  }

  void CollectSuspects(int index, size_t waiting_in_job) {
    const Meeting& meeting = graph_.meetings[index];
    std::vector<Root> plain;
    for (const int i : meeting.suspects) {
      const Member& member = members_[i];
      // With no agent, only a long call that is no wait shows that it is in no collective.
      const bool is_unclear = ProcessOf(i).no_agent && member.place.stay_ps < kShortestStayPs;
      if (!member.meetings.empty() || member.place.MayWait() || is_unclear ||
          IsOutOfSight(i, meeting)) {
        continue;
      }
      if (IsIdleServer(i, meeting)) {
        has_other_end_ = true;
      } else {
        plain.push_back({i, index});
      }
    }
    if (plain.size() > waiting_in_job) {
      has_other_end_ = true;
    } else {
      suspects_.insert(suspects_.end(), plain.begin(), plain.end());
    }
  }

  void CollectRoots() {
    const size_t waiting = std::ranges::count_if(members_, [](const Member& member) {
      return !member.meetings.empty() || member.place.waits == Place::Waits::kYes;
    });
    for (int i = 0; i < std::ssize(graph_.meetings); ++i) {
      CollectAwaited(i);
      CollectSuspects(i, waiting);
    }
    // With no stacks, all but one of several that are behind on NCCL may be waiting in transfers.
    const auto is_first = [&](const Root& root) { return root.member == unexplained_[0].member; };
    if (missing_.empty() && std::ranges::all_of(unexplained_, is_first)) missing_ = unexplained_;
  }

  bool HasLastedTooLong(const Root& root) const {
    const Member& member = members_[root.member];
    const Patience& patience = graph_.patience;
    const int64_t wait_ps = graph_.meetings[root.meeting].wait_ps;
    if (wait_ps < patience.ps) return false;
    if (IsCompiling(profile_, member.place)) return wait_ps >= patience.ForCompilation();
    // In a pipeline, the rank that the others wait for changes while they go on waiting.
    const bool is_at_work = member.still_ps < patience.ps || IsAtWork(profile_, member.place);
    return !is_at_work || wait_ps >= patience.ForWork();
  }

  void AddAbsent(const std::vector<Root>& roots) {
    std::set<int> absent;
    std::set<int> meetings;
    for (const Root& root : roots) {
      if (!HasLastedTooLong(root)) continue;
      absent.insert(root.member);
      meetings.insert(root.meeting);
    }
    if (!absent.empty()) {
      verdict_.hangs.push_back({Hang::Kind::kAbsent,
                                {absent.begin(), absent.end()},
                                {meetings.begin(), meetings.end()}});
    } else if (!roots.empty()) {
      verdict_.pause = {Hang::Kind::kAbsent, {roots[0].member}, {roots[0].meeting}};
    }
  }

  // How long a meeting that lacks nobody who can be blamed must have lasted. A checkpoint or an
  // evaluation waits for its GPU or its peers as well, and so looks like one more that waits.
  int64_t PatienceWith(const Meeting& meeting) const {
    const Patience& patience = graph_.patience;
    int64_t ps = meeting.basis == Basis::kStacks ? patience.ForStacksAlone() : patience.ps;
    for (const std::vector<int>* some : {&meeting.waiting, &meeting.awaited, &meeting.suspects}) {
      for (const int i : *some) {
        const Place& place = members_[i].place;
        if (IsCompiling(profile_, place)) return patience.ForCompilation();
        const bool comes_back_from_waits = some != &meeting.waiting && place.is_sampled &&
                                           place.MayWait() && place.stay_ps < patience.ps / 2;
        if (comes_back_from_waits || IsAtWork(profile_, place)) ps = patience.ForWork();
      }
    }
    return ps;
  }

  void AddStalledMeeting() {
    const auto is_root = [&](int i) { return members_[i].meetings.empty(); };
    const auto waits = [&](int i) { return members_[i].place.waits != Place::Waits::kNo; };
    std::vector<int> ends;
    for (int i = 0; i < std::ssize(graph_.meetings); ++i) {
      const Meeting& meeting = graph_.meetings[i];
      const bool by_stacks = meeting.basis == Basis::kStacks;
      if (meeting.wait_ps < PatienceWith(meeting) ||
          !(meeting.awaited.empty() || std::ranges::any_of(meeting.awaited, is_root))) {
        continue;
      }
      // The other end of a transfer, or a peer that no stack shows, may simply be busy.
      if (by_stacks ? std::ranges::all_of(members_, &Member::is_still)
                    : !IsTransfer(profile_, meeting.call) || waits(meeting.waiting[0])) {
        ends.push_back(i);
      }
    }
    if (!ends.empty()) verdict_.hangs.push_back({Hang::Kind::kStalled, {}, std::move(ends)});
  }

  void AddStandstill() {
    Hang hang{Hang::Kind::kStalled};
    for (int i = 0; i < std::ssize(members_); ++i) {
      if (members_[i].meetings.empty() && StandsStill(profile_, job_, graph_, members_[i]))
        hang.still.push_back(i);
    }
    if (hang.still.empty()) return;
    // What holds up every rank is the fault of none.
    if (members_.size() == 1 || hang.still.size() < members_.size()) hang.at_fault = hang.still;
    std::erase_if(hang.at_fault,
                  [&](int i) { return members_[i].place.MayWait() && job_.world_size > 1; });
    verdict_.hangs.push_back(std::move(hang));
  }

  const Profile& profile_;
  const Job& job_;
  const WaitGraph& graph_;
  const std::vector<Member>& members_;
  Verdict verdict_;
  std::vector<Root> missing_;  // These three are the kinds that the header lists.
  std::vector<Root> suspects_;
  std::vector<Root> waiting_elsewhere_;
  std::vector<Root> unexplained_;
  bool has_other_end_ = false;  // Some path ends at something that is no stall.
};

}  // namespace

Verdict Judge(const Profile& profile, const Job& job, const WaitGraph& graph) {
  return Judgement(profile, job, graph).Make();
}

}  // namespace planetrace::report::hang
