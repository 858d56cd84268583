#include "client/diagnose/hangs/crossed_queues.h"

#include <numeric>
#include <tuple>

#include "absl/container/flat_hash_map.h"
#include "proto/scan/call_pattern.h"

namespace planetrace::report::hang {
namespace {

// A host can end the step in which its GPU got stuck, and the next, before it has to wait.
constexpr int64_t kMostStepsAhead = 2;
// The first of these may have begun before the recording, so one whole step has gone well.
constexpr int64_t kLeastStepsInOrder = 2;

// Plays the members' queues as if every call blocked, for as far as they get.
class QueuePlayer {
 public:
  QueuePlayer(const Profile& profile, const Standing& standing) : queues_(standing.members.size()) {
    Directions directions(profile.names);
    absl::flat_hash_map<std::tuple<uint64_t, NameId, int64_t>, size_t> indexes;
    for (int i = 0; i < std::ssize(queues_); ++i) {
      for (const Collective& call : profile.processes[standing.members[i].process].collectives) {
        const bool is_only_queued = call.ps() == 0 && call.communicator != 0 && call.sequence >= 0;
        if (!is_only_queued || directions.Of(call) != Direction::kCollective) continue;
        const auto [index, is_new] =
            indexes.try_emplace({call.communicator, call.name, call.sequence}, collectives_.size());
        if (is_new) collectives_.emplace_back();
        std::vector<int>& members = collectives_[index->second].members;
        if (!members.empty() && members.back() == i) continue;  // Coalesced calls share a number.
        members.push_back(i);
        queues_[i].entries.push_back({&call, index->second});
      }
    }
  }

  // Returns the meetings that never end.
  std::vector<Meeting> Play() {
    std::vector<int> moving(queues_.size());
    std::iota(moving.begin(), moving.end(), 0);
    while (!moving.empty()) {
      const int member = moving.back();
      moving.pop_back();
      if (queues_[member].done == queues_[member].entries.size()) continue;
      Attendance& collective =
          collectives_[queues_[member].entries[queues_[member].done].collective];
      collective.arrived.push_back(member);
      if (collective.arrived.size() < collective.members.size()) continue;
      for (const int i : std::exchange(collective.arrived, {})) {
        ++queues_[i].done;
        moving.push_back(i);
      }
    }
    std::vector<Meeting> meetings;
    for (Attendance& collective : collectives_) {
      if (collective.arrived.empty()) continue;
      std::ranges::sort(collective.arrived);
      Meeting& meeting = meetings.emplace_back(Meeting{.call = StuckCallOf(collective.arrived[0]),
                                                       .basis = Meeting::Basis::kQueued,
                                                       .waiting = collective.arrived});
      std::ranges::set_difference(collective.members, collective.arrived,
                                  std::back_inserter(meeting.awaited));
    }
    return meetings;
  }

  // Both are for a member that waits in one of those meetings.
  const Collective& FirstCallOf(int member) const { return *queues_[member].entries[0].call; }
  const Collective& StuckCallOf(int member) const {
    return *queues_[member].entries[queues_[member].done].call;
  }

 private:
  struct Entry {
    const Collective* call = nullptr;
    size_t collective = 0;  // In `collectives_`.
  };
  struct Queue {
    std::vector<Entry> entries;
    size_t done = 0;
  };
  struct Attendance {
    std::vector<int> members;  // Those that were seen to queue it, in order.
    std::vector<int> arrived;
  };

  std::vector<Queue> queues_;  // By member.
  std::vector<Attendance> collectives_;
};

int64_t StepsEndedAfter(const ProcessProfile& process, const Collective& call) {
  return process.steps.end() -
         std::ranges::upper_bound(process.steps, call.start_ps, {}, &Step::end_ps);
}

}  // namespace

std::vector<Meeting> FindCrossedQueues(const Profile& profile, const Standing& standing) {
  for (const Member& member : standing.members) {
    const ProcessProfile& process = profile.processes[member.process];
    const bool lacks_latest = process.has_more_steps || process.has_more_collectives;
    if (!member.is_still || member.silent_ps > 0 || !member.place.MayWait() || lacks_latest)
      return {};
  }
  QueuePlayer player(profile, standing);
  std::vector<Meeting> meetings = player.Play();
  for (const Meeting& meeting : meetings) {
    for (const int i : meeting.waiting) {
      const ProcessProfile& process = profile.processes[standing.members[i].process];
      const int64_t ahead = StepsEndedAfter(process, player.StuckCallOf(i));
      const int64_t in_order = StepsEndedAfter(process, player.FirstCallOf(i)) - ahead;
      if (ahead > kMostStepsAhead || in_order < kLeastStepsInOrder) return {};
    }
  }
  return meetings;
}

}  // namespace planetrace::report::hang
