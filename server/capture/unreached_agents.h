// The processes whose agents run but are not connected to this daemon, and why.
//
//   refusing   It connects five times a second, finds that the daemon is not of a user whom it
//   obeys
//              (tracer/agent/daemon_trust.h), and hangs up without a word. Agents of all releases
//              do.
//   cut off    It is in a container where it does not find the daemon's socket. Only a search of
//              /proc shows it, by the name of the agent's threads.
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "server/capture/process_filter.h"
#include "server/recording/machine_clock.h"

namespace planetrace {

// Any thread may call any method. Each text that it returns names some of the processes that the
// filter may match, their reason and its cure.
class UnreachedAgents {
 public:
  UnreachedAgents(std::filesystem::path runtime_dir, const MachineClock& clock)
      : runtime_dir_(std::move(runtime_dir)), clock_(clock) {}

  // For a connection that has closed with no message, and for a first hello.
  void NoteHangUp(const Agent& agent);
  void NoteHello(const Agent& agent);

  std::vector<std::string> Refusing(const ProcessFilter& filter) const;
  // It reads a few files of each process, so it is for when a user needs an explanation.
  std::vector<std::string> CutOff(const ProcessFilter& filter,
                                  const std::vector<std::shared_ptr<Agent>>& connected) const;

 private:
  using Peer = std::pair<uid_t, pid_t>;  // The pid is 0 if it has none in the daemon's namespace.

  // Both are empty if there is no such reason.
  std::string WhyRefusing(Peer peer) const;
  std::string WhyCutOff(Peer peer) const;

  const std::filesystem::path runtime_dir_;
  const MachineClock& clock_;
  mutable absl::Mutex mutex_;
  std::map<Peer, int64_t> last_hang_up_ns_ ABSL_GUARDED_BY(mutex_);
  int64_t next_sweep_ns_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace planetrace
