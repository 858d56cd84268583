#include <memory>

#include "client/commands/cluster_flags.h"
#include "client/commands/job_environment.h"
#include "client/commands/terminal.h"
#include "client/transport/survey.h"
#include "proto/base/outcome.h"
#include "proto/base/status.h"
#include "proto/base/units.h"

namespace planetrace {
namespace {

using Level = v1::Finding::Level;

// Prints findings under their headings, and counts them.
class FindingPrinter {
 public:
  void Add(Level level, absl::string_view subject, absl::string_view text, int depth = 1) {
    const char* word = "ok     ";
    if (level == v1::Finding::WARNING) {
      word = "warning";
      ++warnings_;
    } else if (level != v1::Finding::INFO) {
      word = "PROBLEM";
      ++problems_;
    }
    PrintResult(absl::StrCat(std::string(2 * depth, ' '), word, "  ", subject, ": ", text));
  }

  int Conclude(bool any_answered) const {
    PrintResult(problems_ + warnings_ == 0
                    ? "All is well."
                    : Plural(problems_, "problem") + ", " + Plural(warnings_, "warning") + ".");
    if (!any_answered) return kExitFailed;
    return problems_ == 0 ? kExitComplete : kExitPartial;
  }

 private:
  int problems_ = 0;
  int warnings_ = 0;
};

void CheckThisMachine(FindingPrinter& printer) {
  PrintResult("planetrace " PLANETRACE_VERSION);
  const absl::StatusOr<JobEnvironment> job = PlanJobEnvironment();
  if (!job.ok()) return printer.Add(v1::Finding::PROBLEM, "agent", job.status().message());
  printer.Add(v1::Finding::INFO, "agent", FindAgent().value_or("").string());
  for (const std::string& warning : job->warnings) {
    printer.Add(v1::Finding::WARNING, "environment", warning);
  }
}

void CheckHost(const v1::ListProcessesResponse& answer, bool is_filtered, FindingPrinter& printer) {
  const v1::Host& host = answer.host();
  PrintResult(absl::StrCat(host.name(), " (", host.address(), ")"));
  if (answer.daemon_id().empty()) return printer.Add(v1::Finding::PROBLEM, "daemon", host.reason());
  if (host.version().empty()) {
    printer.Add(v1::Finding::INFO, "server", "XLA's own profiler");
  } else if (host.version() == PLANETRACE_VERSION) {
    printer.Add(v1::Finding::INFO, "daemon", "planetraced " + host.version());
  } else {
    printer.Add(v1::Finding::WARNING, "daemon",
                absl::StrCat("planetraced ", host.version(), " is not this client's version"));
  }
  const auto add_findings = [&](uint32_t process_id) {
    for (const v1::Finding& finding : answer.findings()) {
      if (finding.process_id() != process_id) continue;
      printer.Add(finding.level(), finding.subject(), finding.text(), process_id == 0 ? 1 : 2);
    }
  };
  add_findings(0);
  if (host.processes().empty()) {
    printer.Add(
        is_filtered ? v1::Finding::WARNING : v1::Finding::PROBLEM, "processes",
        is_filtered
            ? "none matches the filter"
            : "none that you may see, so a capture would be empty: start the job "
              "with `planetrace run -- CMD`, as your user and with the daemon's "
              "PLANETRACE_RUNTIME_DIR; or find it with `planetrace ps --all`, and give its --pid");
  }
  for (const v1::Process& process : host.processes()) {
    PrintResult(absl::StrCat("  ", ProcessLabel(process), ": ", process.command()));
    add_findings(process.id());
  }
}

int Doctor(const ClusterFlags& flags) {
  const absl::StatusOr<Cluster> cluster = OpenCluster(flags);
  if (!cluster.ok()) return UsageErrorOrFailure(cluster.status());
  FindingPrinter printer;
  // A machine that only captures other hosts needs no agent, so it is not checked for one.
  if (IsUnixAddress(cluster->hosts[0].target.address)) CheckThisMachine(printer);
  v1::ListProcessesRequest request;
  *request.mutable_filter() = cluster->filter;
  request.set_diagnose(true);
  bool any_answered = false;
  for (const auto& answer : SurveyHosts(cluster->hosts, request, flags.connection.timeout())) {
    CheckHost(answer, cluster->filter.ByteSizeLong() > 0, printer);
    any_answered = any_answered || !answer.daemon_id().empty();
  }
  return printer.Conclude(any_answered);
}

}  // namespace

void AddDoctorCommand(Program& program) {
  auto flags = std::make_shared<ClusterFlags>();
  Command command(program, "doctor", "Say why a capture would come back empty, and the cure",
                  "  planetrace doctor\n  planetrace doctor 'gpu[01-16]'");
  flags->AddTo(command);
  command.Run([flags] { return Doctor(*flags); });
}

}  // namespace planetrace
