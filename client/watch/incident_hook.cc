#include "client/watch/incident_hook.h"

#include <unistd.h>

#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "proto/base/status.h"

namespace planetrace {
namespace {

constexpr size_t kMaxRunningHooks = 16;
constexpr absl::Duration kLongestHook = absl::Minutes(10);

}  // namespace

absl::Status IncidentHook::Start(const Incident& incident, int64_t now_ns) {
  if (running_.size() == kMaxRunningHooks) {
    return absl::ResourceExhaustedError(absl::StrCat("--exec was not run, since ", kMaxRunningHooks,
                                                     " earlier runs have not ended"));
  }
  // Its output goes to standard error, so that standard output holds only incidents.
  ASSIGN_OR_RETURN(ChildProcess process,
                   ChildProcess::Spawn({"/bin/sh", "-c", command_},
                                       {.output = STDERR_FILENO,
                                        .group = ProcessGroup::kOwnAndDiesWithParent,
                                        .variables = IncidentAsVariables(incident)}));
  running_.push_back({std::move(process), now_ns + absl::ToInt64Nanoseconds(kLongestHook)});
  return absl::OkStatus();
}

std::vector<std::string> IncidentHook::Poll(int64_t now_ns) {
  std::vector<std::string> failures;
  running_.remove_if([&](Running& one) {
    const std::optional<int> exit_code = one.process.Poll();
    if (!exit_code && now_ns < one.deadline_ns) return false;
    if (!exit_code)
      failures.push_back("--exec was ended after " + absl::FormatDuration(kLongestHook));
    if (exit_code.value_or(0) != 0)
      failures.push_back(absl::StrCat("--exec exited with ", *exit_code));
    one.process.Kill();
    return true;
  });
  return failures;
}

}  // namespace planetrace
