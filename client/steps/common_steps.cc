#include "client/steps/common_steps.h"

#include <algorithm>
#include <optional>

#include "proto/clock/common_clock.h"

namespace planetrace {
namespace {

// Looks up a rank's steps by number and by time on the common clock.
class StepIndex {
 public:
  explicit StepIndex(const RankSteps& rank) : rank_(rank) {
    for (size_t i = 0; i < steps().size(); ++i) by_number_.emplace_back(steps()[i].number, i);
    std::sort(by_number_.begin(), by_number_.end());
  }

  int64_t MiddleNs(size_t index) const {
    const RecordedStep& step = steps()[index];
    return ToCommonNs(*rank_.clock, step.start_ns + (step.end_ns - step.start_ns) / 2);
  }

  std::optional<size_t> Nearest(int64_t number, int64_t time_ns) const {
    const auto next = std::partition_point(by_number_.begin(), by_number_.end(), [&](auto& entry) {
      return entry.first != number ? entry.first < number : MiddleNs(entry.second) < time_ns;
    });
    std::optional<size_t> nearest;
    if (next != by_number_.end() && next->first == number) nearest = next->second;
    if (next == by_number_.begin() || next[-1].first != number) return nearest;
    const size_t earlier = next[-1].second;
    return nearest && MiddleNs(*nearest) - time_ns < time_ns - MiddleNs(earlier) ? nearest
                                                                                 : earlier;
  }

  std::optional<size_t> At(int64_t time_ns) const {
    const int64_t host_ns = ToHostNs(*rank_.clock, time_ns);
    const auto next = std::partition_point(steps().begin(), steps().end(),
                                           [&](auto& step) { return step.start_ns <= host_ns; });
    if (next == steps().begin() || next[-1].end_ns < host_ns) return std::nullopt;
    return next - steps().begin() - 1;
  }

  // Which of its steps is the same as the other rank's step of that index.
  std::optional<size_t> SameAs(const StepIndex& other, size_t index) const {
    const StepList& own = *rank_.list;
    const StepList& theirs = *other.rank_.list;
    if (&own == &theirs) return index;
    if (own.origin != theirs.origin || own.has_local_numbers || theirs.has_local_numbers) {
      return At(other.MiddleNs(index));
    }
    const int64_t number = theirs.steps[index].number;
    const std::optional<size_t> same = Nearest(number, other.MiddleNs(index));
    // Otherwise it is from another epoch, and this rank lacks the one that is wanted.
    return same && other.Nearest(number, MiddleNs(*same)) == index ? same : std::nullopt;
  }

 private:
  const std::vector<RecordedStep>& steps() const { return rank_.list->steps; }

  RankSteps rank_;
  std::vector<std::pair<int64_t, size_t>> by_number_;
};

}  // namespace

std::vector<StepList> FindCommonSteps(std::span<const RankSteps> ranks, size_t count) {
  const std::vector<StepIndex> indexes(ranks.begin(), ranks.end());
  const std::vector<RecordedStep>& reference = ranks[0].list->steps;
  // Each is a stretch of common steps: its length, and where it begins in each rank's list.
  struct Stretch {
    size_t length = 0;
    std::vector<size_t> firsts;
  };
  Stretch best{.firsts = std::vector<size_t>(ranks.size())};
  Stretch current;
  for (size_t i = 0; i < reference.size() && best.length < count; ++i) {
    std::vector<size_t> same;
    bool goes_on = current.length > 0;
    for (size_t rank = 0; rank < ranks.size(); ++rank) {
      const std::optional<size_t> index = indexes[rank].SameAs(indexes[0], i);
      if (!index) break;
      goes_on = goes_on && *index == current.firsts[rank] + current.length;
      same.push_back(*index);
    }
    if (same.size() < ranks.size()) {
      current.length = 0;
    } else if (goes_on) {
      ++current.length;
    } else {
      current = {1, std::move(same)};
    }
    if (current.length > best.length) best = current;
  }

  std::vector<StepList> common;
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    const StepList& all = *ranks[rank].list;
    StepList& list = common.emplace_back(StepList{.origin = all.origin});
    list.has_local_numbers = all.has_local_numbers;
    for (size_t i = 0; i < best.length; ++i) {
      RecordedStep& step = list.steps.emplace_back(all.steps[best.firsts[rank] + i]);
      if (all.has_local_numbers) step.number = reference[best.firsts[0] + i].number;
    }
  }
  return common;
}

}  // namespace planetrace
