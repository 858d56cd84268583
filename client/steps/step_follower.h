// Decides when a capture of steps has recorded enough, and which steps it keeps.
//
// Nobody can know beforehand when a rank will begin a step, and a step of a millisecond is over
// before a message could announce it. So the capture is an ordinary one with no fixed end. This
// reads the streams as they are downloaded, until each job has the steps on all of its ranks. The
// capture then stops, and is cut down to them (trim.h).
#pragma once

#include <map>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "client/steps/common_steps.h"
#include "client/steps/trim.h"
#include "proto/xplane/frame.h"

namespace planetrace {

// What a host says of its processes beside its stream, by their ids.
struct HostStepStatus {
  std::set<uint32_t> stepping;  // They have been seen inside a step.
  std::set<uint32_t> finished;
  std::map<uint32_t, int64_t> usual_step_ns;  // From its history, if it keeps one.
  bool is_done = false;                       // Nothing more will come from the host.
  // For a host that sends a summary, and so no events in which to find the steps.
  std::map<uint32_t, uint32_t> ended_steps;
};

class StepFollower {
 public:
  // With `has_time_limit`, the caller ends the wait, and no job is given up for being slow.
  StepFollower(std::filesystem::path folder, size_t count, bool has_time_limit);

  // Reads some of what has arrived. True once there is nothing more to wait for. `statuses` go with
  // the manifest's hosts, and `now_ns` is on the common clock.
  bool Follow(const v1::Manifest& manifest, std::span<const HostStepStatus> statuses,
              int64_t now_ns);
  // In place of Follow, for a capture that only needs some steps to judge by, and keeps all that
  // it records. True while no job that lacks steps shows that more are coming.
  bool HasSeenEnough(const v1::Manifest& manifest, std::span<const HostStepStatus> statuses,
                     int64_t now_ns);
  // How many of the steps the job that is furthest behind has.
  size_t steps_so_far() const { return steps_so_far_; }

  // For when the download is over. It adds a warning for each job that lacks steps.
  StepChoice Finish(std::span<const HostStepStatus> statuses, v1::Manifest& manifest);

 private:
  struct Followed {
    ProcessSteps steps;
    int64_t seen_ns = 0;  // When it was first listed.
    // When it last came nearer to having its steps, and last showed that it is at work.
    int64_t progress_ns = 0;
    int64_t activity_ns = 0;
    size_t progress = 0;
    uint64_t activity = 0;
    int64_t finished_ns = 0;  // 0 while it runs.
    bool is_stepping = false;
    int64_t usual_step_ns = 0;
    std::string failure;  // Why its job was given up, if it is its first member.
    // What its daemon has counted, if that sends a summary. The longest step is an estimate.
    size_t ended_steps = 0;
    int64_t longest_step_ns = 0;
  };
  struct Member {
    ProcessKey key;
    const v1::Host* host;
    const v1::Process* process;
    Followed* followed;
  };
  // Processes that get the same steps: the ranks of a job, or one process that has no rank.
  using Group = std::vector<Member>;

  void Read(const v1::Manifest& manifest, std::span<const HostStepStatus> statuses, int64_t now_ns,
            size_t max_frames);
  void ReadStream(int index, const v1::Host& host, size_t max_frames);
  static void FollowCounts(const v1::Process& process, const HostStepStatus& status, int64_t now_ns,
                           Followed& followed);
  void FollowEvents(const ProcessKey& key, int64_t now_ns, Followed& followed) const;
  std::vector<Group> GroupsOf(const v1::Manifest& manifest);
  const StepList& StepsOf(const Member& member, int64_t now_ns) const;
  size_t Choose(const Group& group, int64_t now_ns);
  bool AwaitsGpu(const Group& group, int64_t now_ns) const;
  bool IsWorthWaitingFor(const Group& group, int64_t now_ns) const;
  std::string WhyToGiveUp(const Group& group, int64_t now_ns) const;
  std::string DescribeShortfall(const Group& group, size_t common) const;

  const std::filesystem::path folder_;
  const size_t count_;
  const bool has_time_limit_;
  analysis::Names names_;
  analysis::MemoryBudget budget_;
  std::map<int, uint64_t> read_until_;  // An offset in each host's stream.
  std::map<ProcessKey, Followed> followed_;
  StepChoice choice_;
  size_t steps_so_far_ = 0;
  bool has_given_up_on_all_ = false;
};

}  // namespace planetrace
