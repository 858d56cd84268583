#include "proto/scan/call_pattern.h"

#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"

namespace planetrace::report {
namespace {

template <typename Key, typename Amount>
Key LargestOf(const std::map<Key, Amount>& amounts, Key if_empty) {
  if (amounts.empty()) return if_empty;
  return std::ranges::max_element(amounts, {}, [](auto& entry) { return entry.second; })->first;
}

}  // namespace

Direction Directions::Of(const Collective& event) {
  const auto [entry, is_new] = known_.try_emplace(event.name, Direction::kCollective);
  if (is_new && analysis::IsPointToPoint(names_[event.name])) {
    const std::string name = absl::AsciiStrToLower(names_[event.name]);
    const bool sends = absl::StrContains(name, "send");
    entry->second = sends == absl::StrContains(name, "recv") ? Direction::kBoth
                    : sends                                  ? Direction::kSend
                                                             : Direction::kReceive;
  }
  return entry->second;
}

std::vector<int64_t> EndsOfRarestCollective(const Profile& profile, const ProcessProfile& process) {
  constexpr size_t kMinRepeats = 3;
  std::map<std::tuple<uint64_t, NameId, int>, std::vector<int64_t>> ends;
  for (const Collective& item : process.collectives) {
    ends[{item.communicator, item.name, item.device}].push_back(item.end_ps);
  }
  if (ends.empty()) return {};
  const int64_t middle_ps = process.collectives[process.collectives.size() / 2].start_ps;
  std::vector<int64_t>* rarest = nullptr;
  for (auto& [key, times] : ends) {
    // Some collectives repeat only while the job starts up.
    if (times.size() < kMinRepeats || times.back() < middle_ps) continue;
    if (analysis::IsPointToPoint(profile.names[std::get<1>(key)])) continue;
    // The window cuts off one call of some kinds and not of others.
    const bool is_as_rare = rarest != nullptr && times.size() <= rarest->size() + 1 &&
                            rarest->size() <= times.size() + 1;
    if (rarest == nullptr ||
        (is_as_rare ? times.front() > rarest->front() : times.size() < rarest->size())) {
      rarest = &times;
    }
  }
  if (rarest == nullptr) return {};
  std::ranges::sort(*rarest);
  return std::move(*rarest);
}

std::vector<int64_t> IterationEnds(const Profile& profile, const ProcessProfile& process) {
  constexpr size_t kCutAtEnds = 2;
  std::vector<int64_t> ends_ps = EndsOfRarestCollective(profile, process);
  if (process.steps.empty()) return ends_ps;
  if (ends_ps.size() > process.steps.size() + kCutAtEnds) {
    // Gradient buckets come in a burst, and the last of each ends the iteration.
    const double usual_ns = process.step_times.PercentileNs(50);
    std::vector<int64_t> lasts_ps;
    for (size_t i = 1; i < ends_ps.size(); ++i) {
      if (2 * ToNs(ends_ps[i] - ends_ps[i - 1]) > usual_ns) lasts_ps.push_back(ends_ps[i - 1]);
    }
    ends_ps =
        2 * lasts_ps.size() > process.steps.size() ? std::move(lasts_ps) : std::vector<int64_t>();
  }
  if (!ends_ps.empty()) return ends_ps;
  ends_ps = {process.steps[0].start_ps};
  for (const Step& step : process.steps) ends_ps.push_back(std::max(ends_ps.back(), step.end_ps));
  return ends_ps;
}

CallHabits HabitsOf(std::span<const Collective* const> calls,
                    const std::vector<int64_t>& iteration_ends_ps, Directions& directions,
                    absl::FunctionRef<int(size_t)> partner_of) {
  CallHabits habits;
  std::map<int, int> upstream_votes;
  std::map<std::pair<int, NameId>, int> shape_votes;
  std::map<uint64_t, double> bytes;
  // A stage may begin to wait for its first receive before the last iteration is over.
  const auto is_before = [&](const Collective& call, int64_t time_ps) {
    return (directions.Of(call) == Direction::kReceive ? call.end_ps : call.start_ps) < time_ps;
  };
  size_t i = 0;
  for (const int64_t end_ps : iteration_ends_ps) {
    const bool is_whole = i != 0 || iteration_ends_ps.size() < 3;
    int first_sender = CallHabits::kNobody;
    int64_t first_receive_ps = INT64_MAX;
    int64_t first_send_ps = INT64_MAX;
    std::pair<int, NameId> shape;
    for (; i < calls.size() && is_before(*calls[i], end_ps); ++i) {
      const Collective& call = *calls[i];
      const Direction direction = directions.Of(call);
      if (direction == Direction::kCollective) {
        bytes[call.communicator] += std::max(1.0, static_cast<double>(call.bytes));
        continue;
      }
      if (shape.first++ == 0) shape.second = call.name;
      const int partner = direction == Direction::kBoth ? CallHabits::kNobody : partner_of(i);
      if (partner == CallHabits::kNobody) continue;
      habits.has_partners = true;
      if (direction == Direction::kSend) {
        first_send_ps = std::min(first_send_ps, call.start_ps);
      } else if (call.end_ps < first_receive_ps) {
        first_receive_ps = call.end_ps;
        first_sender = partner;
      }
    }
    if (!is_whole || shape.first == 0) continue;
    ++shape_votes[shape];
    if (first_sender != CallHabits::kNobody && first_receive_ps <= first_send_ps) {
      ++upstream_votes[first_sender];
    } else if (first_send_ps != INT64_MAX) {
      ++upstream_votes[CallHabits::kNobody];
    }
  }
  habits.upstream = LargestOf(upstream_votes, CallHabits::kNobody);
  std::tie(habits.transfers_in_step, habits.first_transfer) = LargestOf(shape_votes, {});
  habits.main_communicator = LargestOf<uint64_t>(bytes, 0);
  return habits;
}

}  // namespace planetrace::report
