#include "client/transport/survey.h"

#include <algorithm>
#include <deque>
#include <set>

#include "client/session/jobs.h"
#include "client/session/session.h"
#include "client/transport/liveness.h"
#include "proto/base/outcome.h"
#include "proto/base/process_choice.h"
#include "proto/base/status.h"
#include "proto/stream/progress.h"

namespace planetrace {
namespace {

// After the last answer, a poll waits for the rest for as long again as it has taken, or this long.
constexpr int64_t kLeastPollGraceNs = 1'000'000'000;
constexpr absl::Duration kSurveyTick = absl::Milliseconds(10);

v1::ListProcessesResponse AsListed(const Target& target, const v1::ListProcessesRequest& request,
                                   absl::StatusOr<v1::ListProcessesResponse> answer) {
  v1::ListProcessesResponse listed;
  if (answer.ok()) listed.Swap(&*answer);
  v1::Host& host = *listed.mutable_host();
  if (!request.arguments()) LeaveOutUnaskedArguments(host);
  host.set_address(target.address);
  if (host.name().empty() || !target.name.empty()) host.set_name(FallbackName(target));
  if (host.status().empty()) host.set_status(kComplete);
  if (!answer.ok()) Degrade(host, kFailed, answer.status().message());
  return listed;
}

Task<> AskHost(const LinkedHost& host, const v1::ListProcessesRequest& request,
               absl::Duration timeout, v1::ListProcessesResponse& listed) {
  auto answer = co_await host.link->ListProcesses(request, timeout);
  listed = AsListed(host.target, request, std::move(answer));
}

void ListEachDaemonOnce(std::vector<v1::ListProcessesResponse>& answers) {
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
}

struct SurveyedHost {
  Liveness liveness;
  v1::ListProcessesResponse answer;
  bool is_pending = true;
};

struct SurveyTally {
  size_t ended = 0;
  bool has_process = false;
};

Task<> SurveyHost(const LinkedHost& host, const v1::ListProcessesRequest& request,
                  absl::Duration timeout, SurveyedHost& surveyed, SurveyTally& tally) {
  co_await AskHost(host, request, timeout, surveyed.answer);
  surveyed.is_pending = false;
  ++tally.ended;
  if (!surveyed.answer.host().processes().empty()) tally.has_process = true;
}

}  // namespace

std::vector<v1::ListProcessesResponse> SurveyHosts(const std::vector<LinkedHost>& hosts,
                                                   v1::ListProcessesRequest request,
                                                   absl::Duration timeout,
                                                   std::map<std::string, std::string>* silent_hosts,
                                                   EventLoop& loop) {
  request.set_protocol_version(ProtocolVersionFor(request.filter()));
  std::deque<SurveyedHost> surveyed;
  SurveyTally tally;
  TaskGroup calls(loop);
  for (const LinkedHost& host : hosts) {
    surveyed.push_back({.liveness = Liveness(*host.link)});
    calls.Start(SurveyHost(host, request, timeout, surveyed.back(), tally));
  }
  const auto awaited = [&](size_t i) {
    return surveyed[i].is_pending ? &surveyed[i].liveness : nullptr;
  };
  StragglerWait wait(hosts.size(), awaited, timeout, loop, calls);
  Progress progress("Asking for their processes", hosts.size(), "host");
  while (!wait.IsOver(/*can_go_on=*/silent_hosts != nullptr && tally.has_process)) {
    loop.RunUntil([&] { return tally.ended == hosts.size(); }, loop.NsAfter(kSurveyTick));
    progress.AdvanceTo(tally.ended);
  }

  std::vector<v1::ListProcessesResponse> answers;
  answers.reserve(hosts.size());
  for (size_t i = 0; i < hosts.size(); ++i) {
    if (!surveyed[i].is_pending) {
      answers.push_back(std::move(surveyed[i].answer));
    } else if (silent_hosts != nullptr) {
      (*silent_hosts)[hosts[i].target.address] = MessageOf(surveyed[i].liveness.silence());
    }
  }
  while (calls.running() != 0) {
    for (SurveyedHost& host : surveyed) {
      if (host.is_pending || host.liveness.is_pinging()) host.liveness.CancelCalls();
    }
    loop.RunUntil([&] { return calls.running() == 0; }, loop.NsAfter(kSurveyTick));
  }
  ListEachDaemonOnce(answers);
  return answers;
}

RepeatedSurvey::RepeatedSurvey(v1::ListProcessesRequest request, absl::Duration timeout,
                               EventLoop& loop)
    : request_(std::move(request)), timeout_(timeout), loop_(loop) {
  request_.set_protocol_version(ProtocolVersionFor(request_.filter()));
}

RepeatedSurvey::~RepeatedSurvey() {
  for (; calls_.running() != 0; loop_.RunFor(kSurveyTick)) {
    for (const auto& [address, asked] : asked_) asked.host.link->CancelCalls();
  }
}

Task<> RepeatedSurvey::Ask(Asked& asked) {
  co_await AskHost(asked.host, request_, timeout_, asked.answer);
  asked.is_pending = false;
  if (std::exchange(asked.is_awaited, false)) --awaited_;
  if (!asked.answer.daemon_id().empty()) answered_ns_ = loop_.NowNs();
}

std::vector<v1::ListProcessesResponse> RepeatedSurvey::Poll(const std::vector<LinkedHost>& hosts) {
  const int64_t began_ns = loop_.NowNs();
  answered_ns_ = 0;
  std::set<std::string> addresses;
  for (const LinkedHost& host : hosts) {
    addresses.insert(host.target.address);
    const auto [entry, is_new] = asked_.try_emplace(host.target.address);
    Asked& asked = entry->second;
    if (asked.is_pending) continue;
    if (is_new) {
      asked.answer = AsListed(host.target, request_, v1::ListProcessesResponse());
      asked.answer.mutable_host()->set_status(kSkipped);
    }
    asked.host = host;
    asked.is_pending = true;
    asked.is_awaited = is_new || !asked.answer.daemon_id().empty();
    awaited_ += asked.is_awaited ? 1 : 0;
    calls_.Start(Ask(asked));
  }
  // With no answer from anyone there is nothing to go on with, so every call is then waited for.
  const auto is_over = [&] {
    if (answered_ns_ == 0) return calls_.running() == 0;
    return awaited_ == 0 ||
           loop_.NowNs() - answered_ns_ >= std::max(kLeastPollGraceNs, answered_ns_ - began_ns);
  };
  while (!is_over()) loop_.RunUntil(is_over, loop_.NsAfter(kSurveyTick));

  std::vector<v1::ListProcessesResponse> answers;
  answers.reserve(hosts.size());
  for (const LinkedHost& host : hosts) {
    Asked& asked = asked_.at(host.target.address);
    answers.push_back(asked.answer);
    if (asked.answer.has_history()) asked.answer.mutable_history()->clear_progress();
    if (std::exchange(asked.is_awaited, false)) --awaited_;
  }
  std::erase_if(asked_, [&](const auto& entry) {
    return !entry.second.is_pending && !addresses.contains(entry.first);
  });
  ListEachDaemonOnce(answers);
  return answers;
}

}  // namespace planetrace
