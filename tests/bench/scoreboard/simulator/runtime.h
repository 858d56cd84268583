// What PyTorch, CUDA and NCCL or gloo do with one rank's calls: each becomes operations on lanes.
#pragma once

#include <functional>
#include <map>

#include "tests/bench/scoreboard/simulator/dice.h"
#include "tests/bench/scoreboard/simulator/job.h"
#include "tests/bench/scoreboard/simulator/plan.h"

namespace planetrace::simulator {

enum class Axis { kWorld, kNeighbours, kShards, kReplicas, kExperts, kStages, kForward, kBackward };

// Makes each of a job's groups when its first member asks for it.
class Groups {
 public:
  explicit Groups(Job& job) : job_(job) {}
  int Find(Axis axis, int size, const std::function<int(int)>& member_at);

 private:
  Job& job_;
  std::map<std::pair<Axis, int>, int> by_first_member_;
};

// A rank's state in one group.
struct Membership {
  int group = kNone;
  int own_rank = 0;
  int lane = 0;
  int meetings = 0;
  std::map<Work, int> counts;
};

class Runtime {
 public:
  Runtime(const Plan& plan, Job& job, int rank);

  Membership Join(int group);
  // What the host's time counts as while it launches work.
  void Enter(Work host_work) { host_work_ = host_work; }
  void set_step(int step) { step_ = step; }

  // These return the operation's index.
  int Host(Work work, double ns, int after = kNone);
  int Compute(Work kernel, double ns);
  int Collective(Membership& in, Work work, int64_t bytes);
  // `pair` holds the two ends, of which the other is `peer` in `shown`.
  int Transfer(Membership& pair, const Membership& shown, int peer, Work work, int64_t bytes);
  // Later work waits for that collective: on the stream if there is a GPU, and else on the host.
  void Await(int operation);
  void NeverEnd(int operation) { rank_.operations[operation].ns = kNever; }

  // How much an all-reduce in the group moves in that time, over a sound link.
  int64_t BytesFor(int group, double ns) const;
  int next_index() const { return static_cast<int>(rank_.operations.size()); }
  int last_on_host() const { return last_in_lane_[kHostLane]; }

  // Faults set these. Each adds that share to the time of transfers, or of the host's work.
  double link_slowdown = 0;
  double wait_for_core = 0;

 private:
  int Append(Operation operation);
  int Communicate(Membership& in, int lane, Work work, Call call);
  double BytesPerNs(int group) const;

  const Plan& plan_;
  Job& job_;
  Rank& rank_;
  const int number_;
  Dice noise_;
  const double pace_;
  std::vector<int> last_in_lane_ = std::vector<int>(kMostLanes, kNone);
  int stream_tail_ = kNone;  // The last thing that the compute stream runs or waits for.
  int lanes_ = kComputeLane + 1;
  int step_ = 0;
  Work host_work_ = Work::kForward;
};

}  // namespace planetrace::simulator
