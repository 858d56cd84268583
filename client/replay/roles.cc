#include "client/replay/roles.h"

#include <map>

#include "client/replay/meetings.h"
#include "client/scan/pipelines.h"

namespace planetrace::report {
namespace {

template <typename Key, typename Amount>
Key LargestOf(const std::map<Key, Amount>& amounts, Key if_empty) {
  if (amounts.empty()) return if_empty;
  return std::ranges::max_element(amounts, {}, [](auto& entry) { return entry.second; })->first;
}

// What a lane's calls say about its place in the job.
struct Habits {
  int upstream = kNone;  // The lane one stage earlier.
  bool has_partners = false;
  int transfers_in_step = 0;
  NameId first_transfer = kNoName;
  uint64_t main_communicator = 0;  // The one that carries the most in collectives.
};

// `calls` are the lane's.
Habits HabitsOf(const JobGraph& graph, const std::vector<int64_t>& iteration_ends_ps,
                std::span<const Call> calls, Directions& directions) {
  Habits habits;
  std::map<int, int> upstream_votes;
  std::map<std::pair<int, NameId>, int> shape_votes;
  std::map<uint64_t, double> bytes;
  // A stage may begin to wait for its first receive before the last iteration is over.
  const auto is_before = [&](const Call& call, int64_t time_ps) {
    const bool receives = directions.Of(*call.event) == Direction::kReceive;
    return (receives ? call.end_ps : call.event->start_ps) < time_ps;
  };
  auto call = calls.begin();
  for (const int64_t end_ps : iteration_ends_ps) {
    const bool is_whole = call != calls.begin() || iteration_ends_ps.size() < 3;
    const Call* first_receive = nullptr;
    int64_t first_send_ps = INT64_MAX;
    std::pair<int, NameId> shape;
    for (; call != calls.end() && is_before(*call, end_ps); ++call) {
      const Collective& event = *call->event;
      const Direction direction = directions.Of(event);
      if (direction == Direction::kCollective) {
        bytes[event.communicator] += std::max(1.0, static_cast<double>(event.bytes));
        continue;
      }
      if (shape.first++ == 0) shape.second = event.name;
      if (call->meeting == kNone || direction == Direction::kBoth) continue;
      habits.has_partners = true;
      if (direction == Direction::kSend) {
        first_send_ps = std::min(first_send_ps, event.start_ps);
      } else if (first_receive == nullptr || event.end_ps < first_receive->event->end_ps) {
        first_receive = &*call;
      }
    }
    if (!is_whole || shape.first == 0) continue;
    ++shape_votes[shape];
    if (first_receive == nullptr || first_receive->event->end_ps > first_send_ps) {
      if (first_send_ps != INT64_MAX) ++upstream_votes[kNone];
      continue;
    }
    for (const int other : graph.meetings[first_receive->meeting].calls) {
      if (&graph.calls[other] != first_receive) ++upstream_votes[graph.calls[other].lane];
    }
  }
  habits.upstream = LargestOf(upstream_votes, kNone);
  std::tie(habits.transfers_in_step, habits.first_transfer) = LargestOf(shape_votes, {});
  habits.main_communicator = LargestOf<uint64_t>(bytes, 0);
  return habits;
}

// Each lane's stage. Empty unless the lanes form chains that are all of one length.
std::vector<int> StagesOf(const std::vector<Habits>& lanes) {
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
  Directions directions(profile.names);
  std::vector<Habits> habits;
  habits.reserve(graph.lanes.size());
  for (int i = 0; i < std::ssize(graph.lanes); ++i) {
    const ProcessProfile& process = profile.processes[graph.lanes[i].process];
    habits.push_back(
        HabitsOf(graph, IterationEnds(profile, process), CallsOfLane(graph.calls, i), directions));
  }
  const std::vector<int> stages = StagesOf(habits);
  const bool has_stages = !stages.empty() && std::ranges::max(stages) > 0;
  std::map<std::tuple<int, uint64_t, int, NameId>, std::vector<int>> roles;
  for (int i = 0; i < std::ssize(graph.lanes); ++i) {
    const Habits& own = habits[i];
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
