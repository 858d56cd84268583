#include "tests/bench/scoreboard/simulator/job.h"

#include <algorithm>
#include <deque>

#include "tests/bench/scoreboard/simulator/dice.h"

namespace planetrace::simulator {
namespace {

class Runner {
 public:
  explicit Runner(Job& job)
      : job_(job), meetings_(job.groups.size()), is_queued_(job.ranks.size(), false) {
    cursors_.reserve(job.ranks.size());
    for (const Rank& rank : job.ranks) {
      std::vector<Cursor>& lanes = cursors_.emplace_back();
      for (const int32_t first : rank.first_in_lane) {
        if (first != kNone) lanes.push_back({first});
      }
      Wake(static_cast<int>(cursors_.size()) - 1);
    }
  }

  void Finish() {
    for (; !queue_.empty(); queue_.pop_front()) {
      const int rank = queue_.front();
      is_queued_[rank] = false;
      bool has_moved = true;
      while (has_moved) {
        has_moved = false;
        for (Cursor& lane : cursors_[rank]) {
          while (lane.next != kNone && Advance(rank, lane)) has_moved = true;
        }
      }
    }
  }

 private:
  struct Cursor {
    int32_t next = kNone;
    int64_t free_ns = 0;
  };
  struct Meeting {
    size_t arrived = 0;
    int64_t last_arrival_ns = 0;
    int64_t transfer_ns = 0;  // The slowest member's link sets it.
  };

  void Wake(int rank) {
    if (!is_queued_[rank]) queue_.push_back(rank);
    is_queued_[rank] = true;
  }

  // Whether the lane's next operation has ended.
  bool Advance(int rank, Cursor& lane) {
    std::vector<Operation>& operations = job_.ranks[rank].operations;
    Operation& operation = operations[lane.next];
    if (operation.lane == kHostLane) operation.start_ns = lane.free_ns;
    int64_t ready_ns = lane.free_ns;
    for (const int32_t earlier : operation.after) {
      if (earlier != kNone) ready_ns = std::max(ready_ns, operations[earlier].end_ns);
    }
    if (ready_ns == kNever) return false;
    const int64_t end_ns =
        operation.call == kNone ? ready_ns + operation.ns : Meet(rank, operation, ready_ns);
    if (operation.lane != kHostLane) operation.start_ns = ready_ns;
    if (end_ns >= kNever) return false;
    operation.end_ns = end_ns;
    lane = {operation.next_in_lane, end_ns};
    return true;
  }

  int64_t Meet(int rank, const Operation& operation, int64_t ready_ns) {
    const Call& call = job_.ranks[rank].calls[operation.call];
    std::vector<Meeting>& meetings = meetings_[call.meets_in];
    meetings.resize(std::max<size_t>(meetings.size(), call.meeting + 1));
    Meeting& meeting = meetings[call.meeting];
    const std::vector<int>& members = job_.groups[call.meets_in].members;
    if (operation.start_ns == kNever) {
      meeting.last_arrival_ns = std::max(meeting.last_arrival_ns, ready_ns);
      meeting.transfer_ns = std::max(meeting.transfer_ns, operation.ns);
      if (++meeting.arrived == members.size()) {
        for (const int member : members) Wake(member);
      }
    }
    if (meeting.arrived < members.size() || meeting.transfer_ns == kNever) return kNever;
    // Members do not leave at the very same moment.
    const double lag = Dice({rank, call.meets_in, call.meeting}).Between(0, 1);
    return meeting.last_arrival_ns + meeting.transfer_ns +
           static_cast<int64_t>(lag * (10e3 + 0.01 * static_cast<double>(meeting.transfer_ns)));
  }

  Job& job_;
  std::vector<std::vector<Meeting>> meetings_;  // Of each group.
  std::vector<std::vector<Cursor>> cursors_;    // Of each rank.
  std::deque<int> queue_;
  std::vector<bool> is_queued_;
};

}  // namespace

void Run(Job& job) { Runner(job).Finish(); }

int64_t EndOfStep(const Job& job, int step) {
  int64_t end_ns = 0;
  for (const Rank& rank : job.ranks) {
    end_ns = std::max(end_ns, rank.operations[rank.updates[step]].end_ns);
  }
  return end_ns;
}

}  // namespace planetrace::simulator
