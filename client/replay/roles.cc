#include "client/replay/roles.h"

#include <map>

#include "client/replay/meetings.h"
#include "client/replay/transfers.h"

namespace planetrace::report {
namespace {

// Its `upstream` is a lane.
CallHabits HabitsOfLane(const Profile& profile, const JobGraph& graph, int lane,
                        Directions& directions) {
  const std::span<const Call> calls = CallsOfLane(graph.calls, lane);
  std::vector<const Collective*> events;
  events.reserve(calls.size());
  for (const Call& call : calls) events.push_back(call.event);
  const auto partner_of = [&](size_t i) {
    if (calls[i].meeting == kNone) return CallHabits::kNobody;
    const std::vector<int>& both = graph.meetings[calls[i].meeting].calls;
    return graph.calls[&graph.calls[both[0]] == &calls[i] ? both[1] : both[0]].lane;
  };
  const ProcessProfile& process = profile.processes[graph.lanes[lane].process];
  return HabitsOf(events, IterationEnds(profile, process), directions, partner_of);
}

std::vector<CallHabits> HabitsOfLanes(const Profile& profile, const JobGraph& graph) {
  Directions directions(profile.names);
  PeerFinder peers(profile, graph);
  std::vector<CallHabits> habits;
  habits.reserve(graph.lanes.size());
  for (int i = 0; i < std::ssize(graph.lanes); ++i) {
    if (!graph.is_folded) {
      habits.push_back(HabitsOfLane(profile, graph, i, directions));
      continue;
    }
    const Folding& folding = graph.lanes[i].folding;
    CallHabits& own = habits.emplace_back(folding.habits);
    if (own.upstream == CallHabits::kNobody) continue;
    own.upstream = peers.LaneOf(folding.first_receive);
    own.has_partners = own.upstream != kNone;
  }
  return habits;
}

// Each lane's stage. Empty unless the lanes form chains that are all of one length.
std::vector<int> StagesOf(const std::vector<CallHabits>& lanes) {
  constexpr int kMaxStages = 1024;
  std::vector<int> stages(lanes.size());
  for (size_t i = 0; i < lanes.size(); ++i) {
    if (!lanes[i].has_partners) return {};
    for (int at = lanes[i].upstream; at != kNone; at = lanes[at].upstream) {
      if (++stages[i] > kMaxStages) return {};  // They send in a ring.
    }
  }
  std::vector<int> sizes(std::ranges::max(stages) + 1);
  for (const int stage : stages) ++sizes[stage];
  // One rank that hands out work to all the others is no pipeline.
  return std::ranges::min(sizes) * 2 > std::ranges::max(sizes) ? stages : std::vector<int>();
}

}  // namespace

void AssignRoles(const Profile& profile, const Job& job, JobGraph& graph) {
  const std::vector<CallHabits> habits = HabitsOfLanes(profile, graph);
  const std::vector<int> stages = StagesOf(habits);
  const bool has_stages = !stages.empty() && std::ranges::max(stages) > 0;
  std::map<std::tuple<int, uint64_t, int, NameId>, std::vector<int>> roles;
  for (int i = 0; i < std::ssize(graph.lanes); ++i) {
    const CallHabits& own = habits[i];
    if (has_stages) {
      roles[{stages[i], 0, 0, kNoName}].push_back(i);
    } else if (job.is_pipeline && own.main_communicator == 0) {
      roles[{kNone, 0, i, kNoName}].push_back(i);  // Nothing says which others are of its stage.
    } else if (job.is_pipeline) {
      // The replicas of a stage share their gradients, and make the same transfers.
      roles[{kNone, own.main_communicator, own.transfers_in_step, own.first_transfer}].push_back(i);
    } else {
      roles[{kNone, 0, 0, kNoName}].push_back(i);
    }
  }
  for (auto& [key, lanes] : roles) {
    for (const int lane : lanes) graph.lanes[lane].role = static_cast<int>(graph.roles.size());
    // Stages that nobody captured may come before these.
    graph.roles.push_back({graph.has_unseen_ranks ? kNone : std::get<0>(key), std::move(lanes)});
  }
}

}  // namespace planetrace::report
