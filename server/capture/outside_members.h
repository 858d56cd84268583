// The part of a capture that the daemon reads from outside: the processes that have no agent, and
// those whose agent cannot take samples, because it is stopped or too old.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "server/capture/agentless_finder.h"
#include "server/outside/outside_recording.h"

namespace planetrace {

// Any thread may call any method. None of them calls the capture, so it may hold its own lock.
class OutsideMembers {
 public:
  // For all of a daemon's captures together. Each takes a thread, and a little CPU at every tick.
  static constexpr int kMaxReadAtOnce = 256;

  // Why an agent takes no samples.
  enum class AgentFault { kStopped, kTooOld, kSilent };

  // All of it must outlive the members.
  struct Context {
    const RecordingContext& recording;
    std::atomic<int>& read_at_once;
    const Caller& caller;
    const ProcessFilter& filter;
    const v1::CaptureOptions& options;
    Subscriber& capture;
    std::function<void()> on_finish;  // Of a recording. RemoveFinished is due then.
  };
  explicit OutsideMembers(Context context);

  // Takes in the processes with no agent that are new. It reads much of /proc, so hold no lock.
  void AddAgentless(const std::vector<std::shared_ptr<Agent>>& agents);
  // Samples the process in its agent's place. Does nothing the second time.
  void StandInFor(const Agent& agent, AgentFault fault);
  // A process that was taken to have no agent has one after all.
  void HandOverTo(const Agent& agent);

  // Due whenever the capture's window moves.
  void Wake();
  // True if no recording is left. With `then_close`, none is added from then on, and those
  // that are stuck are given up.
  bool RemoveFinished(bool then_close);

  // Adds its processes to `host`, and its samples to those that are there under their agents' ids.
  void AddReports(v1::Host& host) const;
  // Those that are being read, by id.
  std::map<uint32_t, pid_t> Pids() const;

 private:
  struct Member {
    ProcessKey key;
    std::optional<AgentFault> fault;              // Empty if it has no agent.
    std::unique_ptr<OutsideRecording> recording;  // Null once it is over, or if it never began.
    v1::Process outcome;                          // Set while there is no recording.
    bool is_handed_over = false;
  };

  void Begin(Member& member, v1::Process process, const Credentials& credentials)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Abandon(Member& member) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void DescribeMissingAgent(v1::Process& process) const;
  void MergeIntoAgents(const v1::Process& read, AgentFault fault, v1::Process& process) const;

  const Context context_;

  absl::Mutex finder_mutex_ ABSL_ACQUIRED_BEFORE(mutex_);
  AgentlessFinder finder_ ABSL_GUARDED_BY(finder_mutex_);

  mutable absl::Mutex mutex_;
  std::map<uint32_t, Member> members_ ABSL_GUARDED_BY(mutex_);  // By the process's id.
  std::vector<pid_t> seen_to_exec_ ABSL_GUARDED_BY(mutex_);     // Until the finder is told.
  uint32_t agentless_count_ ABSL_GUARDED_BY(mutex_) = 0;
  bool is_closed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace planetrace
