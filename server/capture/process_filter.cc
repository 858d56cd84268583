#include "server/capture/process_filter.h"

#include <re2/re2.h>

#include "absl/algorithm/container.h"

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
                 agent.host_pid());
}

bool ProcessFilter::Matches(const v1::Process& process, pid_t host_pid) const {
  return only_uid_.value_or(process.uid()) == process.uid() && MatchesRank(process.rank()) &&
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

}  // namespace planetrace
