#include "client/transport/survey.h"

#include <set>

#include "client/session/jobs.h"
#include "client/session/session.h"
#include "client/transport/parallel.h"
#include "proto/base/outcome.h"

namespace planetrace {

std::vector<v1::ListProcessesResponse> SurveyHosts(const std::vector<LinkedHost>& hosts,
                                                   v1::ListProcessesRequest request,
                                                   absl::Duration timeout) {
  request.set_protocol_version(kProtocolVersion);
  std::vector<v1::ListProcessesResponse> answers(hosts.size());
  ForEachInParallel(hosts.size(), [&](size_t i) {
    const auto answer = hosts[i].link->ListProcesses(request, timeout);
    if (answer.ok()) answers[i] = *answer;
    v1::Host& host = *answers[i].mutable_host();
    if (!request.arguments()) LeaveOutUnaskedArguments(host);
    host.set_address(hosts[i].target.address);
    if (host.name().empty() || !hosts[i].target.name.empty()) {
      host.set_name(FallbackName(hosts[i].target));
    }
    if (host.status().empty()) host.set_status(kComplete);
    if (!answer.ok()) Degrade(host, kFailed, answer.status().message());
  });

  std::set<std::string> daemons;
  std::erase_if(answers, [&](const v1::ListProcessesResponse& answer) {
    return !answer.daemon_id().empty() && !daemons.insert(answer.daemon_id()).second;
  });
  v1::Manifest names;
  for (const auto& answer : answers) names.add_hosts()->set_name(answer.host().name());
  MakeHostNamesUnique(names);
  for (int i = 0; i < names.hosts_size(); ++i) {
    answers[i].mutable_host()->set_name(names.hosts(i).name());
  }
  return answers;
}

}  // namespace planetrace
