#include "server/capture/diagnosis.h"

#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "proto/base/contract.h"
#include "proto/base/history_reason.h"
#include "proto/base/outcome.h"
#include "proto/base/text.h"
#include "proto/base/units.h"
#include "server/capture/agentless_finder.h"
#include "server/counters/gpu_counters.h"
#include "server/recording/daemon_clock.h"

namespace planetrace {
namespace {

constexpr absl::Duration kInspectionPatience = absl::Seconds(3);
constexpr uint64_t kAmpleSpoolBytes = 256 << 20;

void AddFinding(v1::ListProcessesResponse& response, uint32_t process_id, v1::Finding::Level level,
                absl::string_view subject, absl::string_view text) {
  v1::Finding& finding = *response.add_findings();
  finding.set_process_id(process_id);
  finding.set_level(level);
  finding.set_subject(ValidUtf8(subject));
  finding.set_text(ValidUtf8(text));
}

// What the daemon knows without asking the agent.
void AddConnectionFindings(const CoordinatorOptions& options, const Agent& agent,
                           v1::ListProcessesResponse& response) {
  if (const std::string lack = agent.WhyCountersAreMissing(); !lack.empty()) {
    const bool is_by_design = options.is_sidecar && agent.host_pid() == 0;
    AddFinding(response, agent.id(), is_by_design ? v1::Finding::INFO : v1::Finding::WARNING,
               "counters", lack);
  }
  if (!agent.has_sampler()) {
    AddFinding(response, agent.id(), v1::Finding::WARNING, "Samples",
               "its agent is too old to take them, so it has to be read from outside, which the "
               "kernel may refuse: restart the job with a newer planetrace");
  }
}

void AddAgentFindings(const Agent& agent, const abi::Message& answer,
                      v1::ListProcessesResponse& response) {
  AddFinding(response, agent.id(), v1::Finding::INFO, "agent",
             absl::StrCat("release ", agent.release(), ", answering"));
  answer.ForEach([&](std::string_view key, std::string_view value) {
    if (key != abi::field::kInfo && key != abi::field::kWarning && key != abi::field::kProblem) {
      return;
    }
    const v1::Finding::Level level = key == abi::field::kInfo      ? v1::Finding::INFO
                                     : key == abi::field::kWarning ? v1::Finding::WARNING
                                                                   : v1::Finding::PROBLEM;
    const std::pair<std::string, std::string> parts =
        absl::StrSplit(std::string(value), absl::MaxSplits(": ", 1));
    AddFinding(response, agent.id(), level, parts.first, parts.second);
  });
}

void AddNvmlFinding(v1::ListProcessesResponse& response) {
  const absl::StatusOr<std::string> nvml = DescribeNvml(kInspectionPatience);
  const bool is_broken = !nvml.ok() && !absl::IsNotFound(nvml.status());
  AddFinding(response, 0, is_broken ? v1::Finding::WARNING : v1::Finding::INFO, "counters",
             nvml.ok() ? *nvml
                       : absl::StrCat(nvml.status().message(), ", so there are no GPU counters",
                                      is_broken ? ": see whether nvidia-smi works there" : ""));
}

}  // namespace

void DiagnoseHost(const CoordinatorOptions& options, v1::ListProcessesResponse& response) {
  AddFinding(response, 0, v1::Finding::INFO, "agents",
             "they connect in " + options.runtime_dir.string());
  if (BestClockKind() == abi::ClockKind::kMonotonic) {
    AddFinding(response, 0, v1::Finding::INFO, "clock",
               "the kernel does not trust the CPU's counter, so events cost the job a little more");
  }
  AddNvmlFinding(response);
  std::error_code error;
  const uint64_t free_bytes = std::filesystem::space(options.spool_dir, error).available;
  const std::string folder = options.spool_dir.string();
  if (error) {
    AddFinding(response, 0, v1::Finding::PROBLEM, "spool",
               absl::StrCat(folder, ": ", error.message(), ": restart the daemon"));
  } else {
    const bool is_ample = free_bytes >= kAmpleSpoolBytes;
    AddFinding(response, 0, is_ample ? v1::Finding::INFO : v1::Finding::WARNING, "spool",
               absl::StrCat(FormatBytes(free_bytes), " free in ", folder,
                            is_ample ? "" : ": make room, or use another --spool-dir"));
  }
}

void DiagnoseHistory(const History* history, const std::vector<std::shared_ptr<Agent>>& agents,
                     v1::ListProcessesResponse& response) {
  if (history == nullptr) {
    return AddFinding(response, 0, v1::Finding::WARNING, "history",
                      absl::StrCat("`watch` and `capture --last` will fail, and `why` will not see "
                                   "the past, since ",
                                   kNoHistoryReason));
  }
  const std::string length = absl::FormatDuration(history->options().length);
  AddFinding(response, 0, v1::Finding::INFO, "history",
             absl::StrCat("the last ", length, ", in ", FormatBytes(history->bytes()), " of ",
                          FormatBytes(history->options().max_bytes)));
  for (const auto& agent : agents) {
    Excerpt excerpt = history->ReadWhole(agent->id());
    if (excerpt.dropped != 0) {
      excerpt.losses.push_back(
          absl::StrCat(Plural(excerpt.dropped, "event"), " dropped: give the daemon more CPU"));
    }
    for (const std::string& loss : excerpt.losses) {
      AddFinding(response, agent->id(), v1::Finding::WARNING, "history",
                 absl::StrCat("`capture --last ", length, "` would be partial: ", loss));
    }
  }
}

void DiagnoseEmptyListing(const Caller& caller, const ProcessFilter& filter,
                          v1::ListProcessesResponse& response) {
  const std::string hint = HintAtAgentlessProcesses(caller, filter);
  if (!hint.empty()) AddFinding(response, 0, v1::Finding::WARNING, "processes", hint);
}

void DiagnoseAgentless(const std::vector<v1::Process>& processes,
                       v1::ListProcessesResponse& response) {
  for (const v1::Process& process : processes) {
    const bool is_readable = process.status() != kFailed;
    AddFinding(
        response, process.id(), is_readable ? v1::Finding::WARNING : v1::Finding::PROBLEM, "agent",
        is_readable ? "it has none, so a capture gets only its stack samples, from outside, and "
                      "the history nothing: "
                      "start it with `planetrace run`, and keep the LD_PRELOAD which that sets"
                    : "it has none, and cannot be read from outside: " + process.reason());
    for (const std::string& lack : process.notes()) {
      AddFinding(response, process.id(), v1::Finding::WARNING, "Samples", lack);
    }
  }
}

void ReportUnreached(const std::vector<std::string>& refusing,
                     const std::vector<std::string>& cut_off, bool as_findings,
                     v1::ListProcessesResponse& response) {
  const auto add = [&](v1::Finding::Level level, const std::string& text) {
    if (as_findings) return AddFinding(response, 0, level, "agents", text);
    AddNote(*response.mutable_host(), text);
  };
  for (const std::string& text : refusing) add(v1::Finding::PROBLEM, text);
  for (const std::string& text : cut_off) add(v1::Finding::WARNING, text);
}

void DiagnoseAgents(const CoordinatorOptions& options,
                    const std::vector<std::shared_ptr<Agent>>& agents,
                    v1::ListProcessesResponse& response) {
  // It tells this inspection's answers from late ones to an earlier inspection.
  static std::atomic<uint64_t> last_serial = 0;
  const uint64_t serial = ++last_serial;
  for (const auto& agent : agents) agent->Send(abi::Message(abi::MessageType::kInspect, serial));
  const absl::Time deadline = absl::Now() + kInspectionPatience;
  for (const auto& agent : agents) {
    const auto problem = [&](absl::string_view text) {
      AddFinding(response, agent->id(), v1::Finding::PROBLEM, "agent", text);
    };
    AddConnectionFindings(options, *agent, response);
    if (const v1::Process process = agent->Describe(); process.status() == kFailed) {
      problem(process.reason());
    } else if (agent->IsStoppedBySignal()) {
      problem("the process is stopped by a signal or a debugger: let it go on (kill -CONT)");
    } else if (const auto answer = agent->AwaitFindings(serial, deadline)) {
      AddAgentFindings(*agent, *answer, response);
    } else if (agent->departure() == Agent::Departure::kNone) {
      problem("it does not answer: the process is stopped, starved of CPU or attaching a tracer");
    }
  }
}

}  // namespace planetrace
