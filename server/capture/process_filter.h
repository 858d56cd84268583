#pragma once

#include <sys/types.h>

#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "proto/base/process_choice.h"
#include "proto/profiler.pb.h"
#include "server/agents/agent.h"

namespace re2 {
class RE2;
}  // namespace re2

namespace planetrace {

// Which processes a caller may see, and which of those it asked for.
class ProcessFilter {
 public:
  static absl::StatusOr<ProcessFilter> Create(const v1::ProcessFilter& wanted,
                                              std::optional<uid_t> only_uid);

  bool MaySee(uid_t uid) const { return !only_uid_ || uid == *only_uid_; }
  bool MaySee(const Agent& agent) const { return MaySee(agent.uid()); }
  bool Matches(const Agent& agent) const;
  // `process` has its whole command line. The other two are as its Agent gave them.
  bool Matches(const v1::Process& process, pid_t host_pid, const std::string& slurm_job = "") const;

  // For a process with no agent, of which each fact takes work to learn.
  bool MatchesPid(pid_t pid) const;
  bool MatchesCommand(const std::string& command_line) const;
  bool MatchesRank(int32_t rank) const;
  // It reads the process's environment, if it must, with the rights of the calling thread.
  bool MatchesSlurmJobOf(pid_t pid) const;

  // By all but its rank, which only its agent could tell.
  bool MayMatch(uid_t uid, pid_t pid) const;

  bool names_pids() const { return !wanted_.pids().empty(); }
  bool takes_whole_jobs() const { return TakesWholeJobs(wanted_); }
  // Whether it also reaches processes that have no agent.
  bool names_processes() const { return names_pids() || !wanted_.command_regex().empty(); }

 private:
  bool NamesSlurmJob(const std::string& id) const;

  v1::ProcessFilter wanted_;
  std::optional<uid_t> only_uid_;
  std::shared_ptr<const re2::RE2> command_;
};

}  // namespace planetrace
