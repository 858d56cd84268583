#include "server/capture/process_filter.h"

#include <re2/re2.h>

#include "absl/algorithm/container.h"
#include "absl/strings/str_join.h"
#include "server/agents/slurm_job.h"
#include "server/outside/process_table.h"

namespace planetrace {

absl::StatusOr<ProcessFilter> ProcessFilter::Create(const v1::ProcessFilter& wanted,
                                                    std::optional<uid_t> only_uid) {
  ProcessFilter filter;
  filter.wanted_ = wanted;
  filter.only_uid_ = only_uid;
  filter.command_ = std::make_shared<RE2>(wanted.command_regex(), RE2::Quiet);
  if (filter.command_->ok()) return filter;
  return absl::InvalidArgumentError("the command filter is no regular expression: " +
                                    filter.command_->error());
}

bool ProcessFilter::Matches(const Agent& agent) const {
  return Matches(agent.Describe(/*with_arguments=*/!wanted_.command_regex().empty()),
                 agent.host_pid(), agent.slurm_job());
}

bool ProcessFilter::Matches(const v1::Process& process, pid_t host_pid,
                            const std::string& slurm_job) const {
  if (!wanted_.slurm_jobs().empty() &&
      !NamesSlurmJob(slurm_job.empty() ? SlurmJobInName(process.job()) : slurm_job)) {
    return false;
  }
  return MaySee(process.uid()) && MatchesRank(process.rank()) &&
         (MatchesPid(process.pid()) || MatchesPid(host_pid)) && MatchesCommand(process.command());
}

bool ProcessFilter::MatchesPid(pid_t pid) const {
  return !names_pids() || absl::c_linear_search(wanted_.pids(), pid);
}

bool ProcessFilter::MatchesCommand(const std::string& command_line) const {
  return RE2::PartialMatch(command_line, *command_);
}

bool ProcessFilter::MatchesRank(int32_t rank) const {
  return wanted_.ranks().empty() || absl::c_linear_search(wanted_.ranks(), rank);
}

bool ProcessFilter::MatchesSlurmJobOf(pid_t pid) const {
  if (wanted_.slurm_jobs().empty()) return true;
  const std::string job = SlurmJobAround("/proc", pid);
  return NamesSlurmJob(job.empty() ? SlurmJobInEnvironment("/proc", pid) : job);
}

bool ProcessFilter::MayMatch(uid_t uid, pid_t pid) const {
  return MaySee(uid) && MatchesPid(pid) && MatchesSlurmJobOf(pid) &&
         (wanted_.command_regex().empty() ||
          MatchesCommand(absl::StrJoin(ReadArguments(pid), " ")));
}

bool ProcessFilter::NamesSlurmJob(const std::string& id) const {
  return !id.empty() && absl::c_linear_search(wanted_.slurm_jobs(), id);
}

}  // namespace planetrace
