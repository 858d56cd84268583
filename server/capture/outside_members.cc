#include "server/capture/outside_members.h"

#include <thread>

#include "proto/base/outcome.h"
#include "proto/base/process_stat.h"

namespace planetrace {
namespace {

constexpr uint32_t kMaxAgentless = 4096;
constexpr absl::Duration kReadingPatience = absl::Seconds(5);

absl::string_view TextOfFault(OutsideMembers::AgentFault fault) {
  switch (fault) {
    case OutsideMembers::AgentFault::kStopped:
      return "it is stopped by a signal or a debugger";
    case OutsideMembers::AgentFault::kTooOld:
      return "its agent is too old to take stack samples (restart the job with this release)";
    case OutsideMembers::AgentFault::kSilent:
      return "its agent does not answer";
  }
  return "";
}

}  // namespace

OutsideMembers::OutsideMembers(Context context)
    : context_(std::move(context)),
      finder_(context_.caller, context_.filter,
              {.with_arguments = context_.options.arguments(),
               .is_only_look = context_.options.only_samples()}) {}

void OutsideMembers::Begin(Member& member, v1::Process process, const Credentials& credentials) {
  if (context_.read_at_once++ >= kMaxReadAtOnce) {
    --context_.read_at_once;
    Degrade(process, kFailed,
            absl::StrCat("the daemon reads ", kMaxReadAtOnce,
                         " processes already, which is its limit: ask for fewer at once"));
    member.outcome = std::move(process);
    return;
  }
  member.recording = std::make_unique<OutsideRecording>(
      context_.recording,
      OutsideRecording::Request{.key = member.key,
                                .credentials = credentials,
                                .process = std::move(process),
                                .is_brief = context_.options.only_samples(),
                                .only_while_stopped = member.fault == AgentFault::kStopped &&
                                                      !context_.options.only_samples(),
                                .subscriber = &context_.capture,
                                .on_finish = context_.on_finish});
  member.recording->Wake();
}

void OutsideMembers::AddAgentless(const std::vector<std::shared_ptr<Agent>>& agents) {
  const absl::MutexLock finder_lock(&finder_mutex_);
  {
    const absl::MutexLock lock(&mutex_);
    for (const pid_t pid : std::exchange(seen_to_exec_, {})) finder_.Forget(pid);
  }
  for (AgentlessProcess& found : finder_.FindNew(agents)) {
    const absl::MutexLock lock(&mutex_);
    if (is_closed_ || ++agentless_count_ > kMaxAgentless) continue;
    found.process.set_id(kFirstAgentlessId + agentless_count_);
    Member& member = members_[found.process.id()] = {.key = found.key};
    if (context_.options.no_samples()) {
      Degrade(member.outcome = found.process, kFailed, "--no-samples leaves nothing to take");
    } else {
      Begin(member, std::move(found.process), found.credentials);
    }
  }
}

void OutsideMembers::StandInFor(const Agent& agent, AgentFault fault) {
  const absl::MutexLock lock(&mutex_);
  if (is_closed_ || members_.contains(agent.id())) return;
  Member& member = members_[agent.id()] = {.fault = fault};
  member.outcome.set_id(agent.id());
  if (const std::optional<abi::ProcessStat> stat = ReadProcessStat(agent.host_pid())) {
    member.key = {agent.host_pid(), stat->start_ticks};
    Begin(member, member.outcome,
          CredentialsForJob(context_.caller, agent.uid(), agent.host_pid()));
  } else if (agent.host_pid() == 0) {
    Degrade(member.outcome, kFailed,
            "it is outside the daemon's pid namespace (see shareProcessNamespace for a pod)");
  }
}

void OutsideMembers::HandOverTo(const Agent& agent) {
  const absl::MutexLock lock(&mutex_);
  for (auto& [id, member] : members_) {
    if (member.fault || member.key.pid != agent.host_pid()) continue;
    member.is_handed_over = true;
    if (member.recording != nullptr) member.recording->EndEarly();
  }
}

void OutsideMembers::Wake() {
  const absl::MutexLock lock(&mutex_);
  for (const auto& [id, member] : members_) {
    if (member.recording != nullptr) member.recording->Wake();
  }
}

// It counts as being read until its thread comes back, which bounds the threads that are stuck.
void OutsideMembers::Abandon(Member& member) {
  member.outcome = member.recording->Report();
  Degrade(member.outcome, member.outcome.samples() == 0 ? kFailed : kPartial,
          "reading its memory hangs, as when a file system or driver that it uses does not answer");
  std::thread([stuck = std::move(member.recording), &count = context_.read_at_once]() mutable {
    stuck.reset();
    --count;
  }).detach();
}

bool OutsideMembers::RemoveFinished(bool then_close) {
  const absl::MutexLock lock(&mutex_);
  bool is_any_left = false;
  for (auto& [id, member] : members_) {
    if (member.recording != nullptr && member.recording->is_finished()) {
      member.outcome = member.recording->Report();
      if (member.recording->has_seen_exec()) seen_to_exec_.push_back(member.key.pid);
      member.recording.reset();
      --context_.read_at_once;
    } else if (member.recording != nullptr && then_close &&
               member.recording->AbandonIfStuck(kReadingPatience)) {
      Abandon(member);
    }
    is_any_left = is_any_left || member.recording != nullptr;
  }
  is_closed_ = is_closed_ || then_close;
  return !is_any_left;
}

void OutsideMembers::DescribeMissingAgent(v1::Process& process) const {
  const v1::CaptureOptions& options = context_.options;
  if (process.status() == kFailed) {
    process.set_reason("it has no agent, and cannot be read from outside: " + process.reason());
  }
  if (process.status() == kFailed || process.status() == kSkipped || options.only_samples()) return;
  AddNote(process,
          "it has no agent, so it was read from outside: it has stack samples, but no steps, "
          "collectives, scopes or GPU events. For those, start it with `planetrace run`, and keep "
          "the LD_PRELOAD which that sets");
  if (options.python() || options.torch()) {
    Degrade(process, kPartial, "it has no agent, which --python and --torch need");
  }
}

void OutsideMembers::MergeIntoAgents(const v1::Process& read, AgentFault fault,
                                     v1::Process& process) const {
  const bool is_brief = context_.options.only_samples();
  if (read.status() == kFailed) {
    const std::string text =
        absl::StrCat(TextOfFault(fault), ", and it cannot be read from outside: ", read.reason());
    return is_brief && process.samples() == 0 ? Degrade(process, kFailed, text)
                                              : AddNote(process, text);
  }
  if (read.status() == kSkipped && is_brief) Degrade(process, kSkipped, read.reason());
  if (read.samples() == 0) return;
  process.set_samples(process.samples() + read.samples());
  if (is_brief) {
    process.set_status(kComplete);
    process.clear_reason();
  } else if (process.status() == kFailed) {
    process.set_status(kPartial);
  }
  if (read.status() == kPartial) Degrade(process, kPartial, read.reason());
  AddNote(process, absl::StrCat(TextOfFault(fault), ", so its stacks were read from outside"));
  for (const std::string& note : read.notes()) AddNote(process, note);
  for (const auto& [key, count] : read.counts()) (*process.mutable_counts())[key] += count;
}

void OutsideMembers::AddReports(v1::Host& host) const {
  const absl::MutexLock lock(&mutex_);
  const auto report_of = [](const Member& member) {
    return member.recording != nullptr ? member.recording->Report() : member.outcome;
  };
  for (v1::Process& process : *host.mutable_processes()) {
    const auto found = members_.find(process.id());
    if (found == members_.end() || !found->second.fault) continue;
    MergeIntoAgents(report_of(found->second), *found->second.fault, process);
  }
  for (const auto& [id, member] : members_) {
    if (member.fault) continue;
    v1::Process process = report_of(member);
    if (member.is_handed_over && process.samples() == 0 && member.recording == nullptr) continue;
    if (member.is_handed_over) {
      AddNote(process, "it was read from outside until its agent connected");
    } else {
      DescribeMissingAgent(process);
    }
    *host.add_processes() = std::move(process);
  }
  if (agentless_count_ > kMaxAgentless) {
    Degrade(host, kPartial,
            absl::StrCat("processes with no agent after the first ", kMaxAgentless,
                         " are left out: filter them"));
  }
}

std::map<uint32_t, pid_t> OutsideMembers::Pids() const {
  const absl::MutexLock lock(&mutex_);
  std::map<uint32_t, pid_t> pids;
  for (const auto& [id, member] : members_) {
    if (!member.fault && member.recording != nullptr) pids[id] = member.key.pid;
  }
  return pids;
}

}  // namespace planetrace
