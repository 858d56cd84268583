#include "client/capture/cluster_plan.h"

#include <pwd.h>
#include <unistd.h>

#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "proto/base/contract.h"
#include "proto/base/machine_name.h"
#include "proto/base/process_choice.h"
#include "proto/base/text.h"

namespace planetrace {
namespace {

// Who is capturing, for the daemons' logs.
std::string OwnerName() {
  // $USER comes first, since a container's user often has no entry in the password file.
  std::string user = Environment("USER");
  if (user.empty()) {
    const passwd* entry = getpwuid(geteuid());
    user = entry != nullptr ? entry->pw_name : absl::StrCat("uid ", geteuid());
  }
  return ValidUtf8(absl::StrCat(user, "@", MachineName()));
}

}  // namespace

v1::PrepareRequest PrepareRequestFor(const ClusterPlan& plan) {
  v1::PrepareRequest request;
  request.set_protocol_version(ProtocolVersionFor(plan.filter));
  request.set_session_id(RandomId());
  request.set_owner(OwnerName());
  *request.mutable_options() = plan.options;
  *request.mutable_filter() = plan.filter;
  request.set_duration_ns(absl::ToInt64Nanoseconds(plan.duration.value_or(absl::ZeroDuration())));
  if (plan.last) request.set_history_ns(absl::ToInt64Nanoseconds(*plan.last));
  request.set_steps(plan.steps);
  request.set_timeout_ns(absl::ToInt64Nanoseconds(plan.prepare_timeout));
  request.set_lease_ns(absl::ToInt64Nanoseconds(plan.lease));
  return request;
}

void WarnOfMissingProcesses(const v1::ProcessFilter& filter, v1::Manifest& manifest) {
  constexpr size_t kMaxListed = 16;
  if (!filter.command_regex().empty() || filter.ranks().empty() == filter.pids().empty()) return;
  const bool by_rank = !filter.ranks().empty();
  const auto& asked = by_rank ? filter.ranks() : filter.pids();
  std::set<int32_t> absent(asked.begin(), asked.end());
  for (const v1::Host& host : manifest.hosts()) {
    for (const v1::Process& process : host.processes()) {
      absent.erase(by_rank ? process.rank() : process.pid());
    }
  }
  if (absent.empty()) return;
  const size_t listed = std::min(absent.size(), kMaxListed);
  manifest.add_warnings(absl::StrCat(
      "no host has ", by_rank ? "rank " : "pid ",
      absl::StrJoin(absent.begin(), std::next(absent.begin(), listed), ", "),
      listed < absent.size() ? absl::StrCat(" or ", absent.size() - listed, " more") : "",
      ": it has ended, runs on another host, or ",
      by_rank ? "was not started with `planetrace run`" : "is out of the daemon's reach"));
}

}  // namespace planetrace
