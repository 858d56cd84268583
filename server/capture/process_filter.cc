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
  const v1::Process process = agent.Describe(/*with_arguments=*/!wanted_.command_regex().empty());
  const auto lists = [](const auto& numbers, int32_t number) {
    return numbers.empty() || absl::c_linear_search(numbers, number);
  };
  return MaySee(agent) && lists(wanted_.ranks(), process.rank()) &&
         (lists(wanted_.pids(), process.pid()) || lists(wanted_.pids(), agent.host_pid())) &&
         RE2::PartialMatch(process.command(), *command_);
}

}  // namespace planetrace
