#include <map>
#include <memory>
#include <set>

#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "client/commands/cluster_flags.h"
#include "client/commands/job_environment.h"
#include "client/commands/terminal.h"
#include "client/session/fold_hosts.h"
#include "client/session/fold_lines.h"
#include "client/transport/survey.h"
#include "proto/base/outcome.h"
#include "proto/base/status.h"
#include "proto/base/units.h"

namespace planetrace {
namespace {

using Level = v1::Finding::Level;

constexpr char kCureForNoProcesses[] =
    "start the job with `planetrace run -- CMD`, as your user and with the daemon's "
    "PLANETRACE_RUNTIME_DIR; or find it with `planetrace ps --all`, and give its --pid";
constexpr char kCureForEmptyPod[] =
    "the job has yet to start Python or CUDA, or has not loaded the agent: keep that in any "
    "LD_PRELOAD that the job sets, and use an image with glibc 2.28 or later (see the log of the "
    "container planetrace-preload-0)";

struct DoctorFlags {
  ClusterFlags cluster;
  bool all = false;
};

// Prints findings under their headings, and counts them. If it folds, it holds them back, and in
// the end prints one line for all that is fine and one for each kind of trouble.
class FindingPrinter {
 public:
  explicit FindingPrinter(bool is_folded) : is_folded_(is_folded) {}

  // `label` stands for the heading in a folded line.
  void Heading(absl::string_view line, std::string label) {
    if (!is_folded_) PrintResult(line);
    label_ = std::move(label);
  }

  void Add(Level level, absl::string_view subject, absl::string_view text, int depth = 1) {
    if (level != v1::Finding::INFO && level != v1::Finding::WARNING) level = v1::Finding::PROBLEM;
    warnings_ += level == v1::Finding::WARNING ? 1 : 0;
    problems_ += level == v1::Finding::PROBLEM ? 1 : 0;
    if (!is_folded_) {
      Print(level, absl::StrCat(subject, ": ", text), depth);
    } else if (level == v1::Finding::INFO) {
      fine_subjects_.insert(absl::AsciiStrToLower(subject));
    } else {
      troubles_[level].push_back(
          absl::StrCat(label_, label_.empty() ? "" : ": ", subject, ": ", text));
    }
  }

  // `scope` says what was checked.
  void PrintHeldBack(absl::string_view scope) const {
    if (!is_folded_) return;
    PrintResult(scope);
    if (!fine_subjects_.empty()) {
      Print(v1::Finding::INFO, absl::StrCat(absl::StrJoin(fine_subjects_, ", "),
                                            troubles_.empty() ? "" : ", unless named below"));
    }
    for (const auto& [level, lines] : troubles_) {
      for (const std::string& line : FoldLines(lines)) Print(level, line);
    }
  }

  int Conclude(bool any_answered) const {
    PrintResult(problems_ + warnings_ == 0
                    ? "All is well."
                    : Plural(problems_, "problem") + ", " + Plural(warnings_, "warning") + ".");
    if (!any_answered) return kExitFailed;
    return problems_ == 0 ? kExitComplete : kExitPartial;
  }

 private:
  static void Print(Level level, absl::string_view text, int depth = 1) {
    constexpr const char* kWords[] = {"ok     ", "warning", "PROBLEM"};
    PrintResult(absl::StrCat(std::string(2 * depth, ' '), kWords[level], "  ", text));
  }

  const bool is_folded_;
  std::string label_;
  std::set<std::string> fine_subjects_;
  std::map<Level, std::vector<std::string>> troubles_;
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
  printer.Heading(absl::StrCat(host.name(), " (", host.address(), ")"), host.name());
  if (answer.daemon_id().empty()) return printer.Add(v1::Finding::PROBLEM, "daemon", host.reason());
  if (host.version().empty()) {
    printer.Add(v1::Finding::INFO, "server", "XLA's own profiler");
  } else if (host.version() == PLANETRACE_VERSION) {
    printer.Add(v1::Finding::INFO, "daemon", "planetraced " + host.version());
  } else {
    printer.Add(v1::Finding::WARNING, "daemon",
                absl::StrCat("planetraced ", host.version(), " is not this client's version"));
  }
  const auto is_of_history = [](const v1::Finding& one) { return one.subject() == "history"; };
  if (!host.version().empty() && absl::c_none_of(answer.findings(), is_of_history)) {
    printer.Add(v1::Finding::WARNING, "daemon",
                "it is too old to check its history, and may keep none: upgrade planetraced");
  }
  const auto add_findings = [&](uint32_t process_id) {
    for (const v1::Finding& finding : answer.findings()) {
      if (finding.process_id() != process_id) continue;
      printer.Add(finding.level(), finding.subject(), finding.text(), process_id == 0 ? 1 : 2);
    }
  };
  add_findings(0);
  if (host.processes().empty() && is_filtered) {
    printer.Add(v1::Finding::WARNING, "processes", "none matches the filter");
  } else if (host.processes().empty()) {
    printer.Add(v1::Finding::PROBLEM, "processes",
                absl::StrCat("none that you may see, so a capture would be empty: ",
                             host.pod().empty() ? kCureForNoProcesses : kCureForEmptyPod));
  }
  for (const v1::Process& process : host.processes()) {
    printer.Heading(absl::StrCat("  ", ProcessLabel(process), ": ", process.command()),
                    absl::StrCat(host.name(), " ", ProcessLabel(process)));
    add_findings(process.id());
  }
}

int Doctor(const DoctorFlags& flags) {
  const absl::StatusOr<Cluster> cluster = OpenCluster(flags.cluster);
  if (!cluster.ok()) return UsageErrorOrFailure(cluster.status());
  FindingPrinter printer(/*is_folded=*/!flags.all);
  // A machine that only captures other hosts needs no agent, so it is not checked for one.
  if (IsUnixAddress(cluster->hosts[0].target.address)) CheckThisMachine(printer);
  if (!cluster->warning.empty()) printer.Add(v1::Finding::WARNING, "pods", cluster->warning);
  v1::ListProcessesRequest request;
  *request.mutable_filter() = cluster->filter;
  request.set_diagnose(true);
  const auto answers = SurveyHosts(cluster->hosts, request, flags.cluster.connection.timeout());
  std::vector<std::string> names;
  size_t processes = 0;
  bool any_answered = false;
  for (const v1::ListProcessesResponse& answer : answers) {
    names.push_back(answer.host().name());
    processes += answer.host().processes_size();
    any_answered = any_answered || !answer.daemon_id().empty();
  }
  for (const v1::ListProcessesResponse& answer : answers) {
    CheckHost(answer, cluster->filter.ByteSizeLong() > 0, printer);
  }
  printer.PrintHeldBack(
      absl::StrCat(BriefHosts(std::move(names)), ": ", Plural(processes, "process", "processes")));
  return printer.Conclude(any_answered);
}

}  // namespace

void AddDoctorCommand(Program& program) {
  auto flags = std::make_shared<DoctorFlags>();
  Command command(program, "doctor", "Say what a capture would lack, why, and the cure",
                  "  planetrace doctor\n  planetrace doctor 'gpu[01-16]'");
  command.Flag("--all", flags->all, "Show every check, under its host and process");
  flags->cluster.AddTo(command);
  command.Run([flags] { return Doctor(*flags); });
}

}  // namespace planetrace
