#include <memory>

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "client/commands/command.h"
#include "client/commands/reporting.h"
#include "client/commands/terminal.h"
#include "client/export/timeline.h"
#include "client/import/inputs.h"
#include "client/scan/scan.h"
#include "proto/base/status.h"

namespace planetrace {
namespace {

constexpr int kExitSlower = 4;

struct ReportFlags {
  std::vector<std::string> inputs;
  std::vector<std::string> baseline;
  std::vector<std::string> gate_limits;  // A list, to tell an empty text from none.
  std::string view = "summary";
  std::string format;
  std::string output = "-";
  bool each_step = false;
  bool idle = false;
  std::vector<std::string> hosts;
  std::vector<std::string> ranks;
  std::optional<absl::Duration> from;
  std::optional<absl::Duration> to;
  int top = -1;
  std::string order_by;
  int max_depth = 0;
  std::optional<absl::Duration> min_time;
  std::vector<std::string> start;
  std::vector<std::string> trim;
  std::vector<std::string> show;
  std::vector<std::string> hide;
};

report::Format ReportFormatOf(const ReportFlags& flags) {
  std::filesystem::path path = absl::AsciiStrToLower(flags.output);
  if (path.extension() == ".gz") path.replace_extension();
  const std::string extension = path.extension().string();
  return FormatNamed(flags.format.empty() ? absl::StripPrefix(extension, ".") : flags.format);
}

absl::StatusOr<report::Selection> SelectionOf(const ReportFlags& flags) {
  report::Selection selection{.hosts = ItemsOfLists(flags.hosts),
                              .from = flags.from,
                              .to = flags.to,
                              .idle_threads = flags.idle};
  ASSIGN_OR_RETURN(selection.ranks, ParseRanges(flags.ranks, "--rank"));
  if (flags.to && *flags.to <= flags.from.value_or(absl::ZeroDuration())) {
    return absl::InvalidArgumentError("--to must be later than --from");
  }
  return selection;
}

absl::StatusOr<report::Request> ReportRequestOf(const ReportFlags& flags) {
  report::Request request{flags.view, ReportFormatOf(flags), flags.each_step};
  if (flags.each_step && flags.view == "summary") request.view = "steps";
  if (flags.each_step && request.view != "steps") {
    return absl::InvalidArgumentError("--each-step goes with --view steps");
  }
  if (flags.top >= 0) request.top = flags.top;
  report::Arrangement& how = request.arrangement;
  ASSIGN_OR_RETURN(how.start, report::Patterns::Compile(flags.start));
  ASSIGN_OR_RETURN(how.trim, report::Patterns::Compile(flags.trim));
  ASSIGN_OR_RETURN(how.show, report::Patterns::Compile(flags.show));
  ASSIGN_OR_RETURN(how.hide, report::Patterns::Compile(flags.hide));
  how.max_depth = flags.max_depth;
  how.min_time_ns = absl::ToDoubleNanoseconds(flags.min_time.value_or(absl::ZeroDuration()));
  how.order_by = absl::AsciiStrToLower(flags.order_by);
  for (const std::string& limit : flags.gate_limits) {
    ASSIGN_OR_RETURN(request.gate_limit, report::ParseGateLimit(limit));
    if (flags.baseline.empty()) {
      return absl::InvalidArgumentError("--fail-if-slower needs a --baseline to compare with");
    }
  }
  RETURN_IF_ERROR(report::CheckRequest(request, !flags.baseline.empty()));
  return request;
}

absl::StatusOr<report::Report> DraftReport(Session& session, const report::Selection& selection,
                                           const report::Request& request) {
  ASSIGN_OR_RETURN(const auto profile, report::Scan(session, selection));
  return report::Draft(*profile, request);
}

// A log must show the verdict, wherever the report went.
void PrintGate(const report::Gate& gate, bool is_in_log) {
  std::vector<std::string> lines = gate.Lines();
  if (is_in_log) lines.resize(gate.verdict == report::GateVerdict::kPassed ? 0 : 1);
  for (const std::string& line : lines) {
    PrintDiagnostic((&line == lines.data() ? "planetrace: gate: " : "  ") + line);
  }
}

// Returns the exit code.
absl::StatusOr<int> WriteReport(const ReportFlags& flags, const report::Selection& selection,
                                const report::Request& request) {
  ASSIGN_OR_RETURN(Session session, OpenInputs(flags.inputs));
  RETURN_IF_ERROR(HostsWithData(session).status());
  std::optional<Session> old_session;
  if (!flags.baseline.empty()) {
    ASSIGN_OR_RETURN(old_session, OpenInputs(flags.baseline));
  }
  const absl::StatusOr<std::unique_ptr<OutputFile>> created = OutputFile::Create(flags.output);
  if (absl::IsInvalidArgument(created.status())) return UsageError(created.status().message());
  RETURN_IF_ERROR(created.status());
  OutputFile* output = created->get();
  ASSIGN_OR_RETURN(report::Report result, DraftReport(session, selection, request));
  std::optional<report::Report> baseline;
  if (old_session) {
    ASSIGN_OR_RETURN(baseline, DraftReport(*old_session, selection, request));
  }
  report::Finish(request, baseline ? &*baseline : nullptr, result);

  const std::vector<std::string> missing = result.missing;
  const std::optional<report::Gate> gate = result.gate;
  WriteAs(request.format, std::move(result), *output);
  RETURN_IF_ERROR(output->Commit());
  if (!IsStandardOutput(flags.output)) PrintDiagnostic("Wrote " + flags.output);
  PrintFolded(missing, "planetrace: warning: ");
  if (gate) {
    PrintGate(*gate, request.format == report::Format::kText && IsStandardOutput(flags.output));
    if (gate->verdict == report::GateVerdict::kSlower) return kExitSlower;
    if (gate->verdict == report::GateVerdict::kNotCompared) return kExitFailed;
  }
  return missing.empty() ? kExitComplete : kExitPartial;
}

int RunReport(const ReportFlags& flags) {
  const absl::StatusOr<report::Selection> selection = SelectionOf(flags);
  if (!selection.ok()) return UsageError(selection.status().message());
  const absl::StatusOr<report::Request> request = ReportRequestOf(flags);
  if (!request.ok()) return UsageError(request.status().message());
  const absl::StatusOr<int> exit_code = WriteReport(flags, *selection, *request);
  return exit_code.ok() ? *exit_code : Failure(exit_code.status());
}

}  // namespace

void AddReportCommand(Program& program) {
  auto flags = std::make_shared<ReportFlags>();
  Command(program, "report", "Say where the time went, and which rank holds up the rest",
          "  planetrace report run1\n"
          "  planetrace report run1 --view stragglers\n"
          "  planetrace report run1 --view code --rank 2 --start train_step --max-depth 4\n"
          "  planetrace report run2 --view kernels --baseline run1\n"
          "  planetrace report run2 --baseline run1 --fail-if-slower 5%\n"
          "  planetrace report run1 -o report.html")
      .Operands("INPUT...", flags->inputs)
      .Option("--view", flags->view, "What to show; summary by default")
      .OneOf(report::ViewNames())
      .Option("-f,--format", flags->format,
              "By default as the name given to -o suggests, else text; html holds every view")
      .OneOf({"text", "json", "csv", "html"})
      .Option("-o,--output", flags->output, "Write to this file, not to standard output")
      .Placeholder("PATH")
      .Option("--baseline", flags->baseline, "Show what changed since this other capture")
      .Placeholder("INPUT")
      .Option("--fail-if-slower", flags->gate_limits,
              "Exit with 4 if steps are this much slower than the baseline's, beyond their noise, "
              "and with 1 if they cannot be compared")
      .Placeholder("PERCENT")
      .Flag("--each-step", flags->each_step, "In the steps view, a row for every step")
      .Group("What is counted")
      .Option("--host", flags->hosts, "Only these hosts")
      .Placeholder("NAME,...")
      .Option("--rank", flags->ranks, "Only these ranks, like 0,8-15")
      .Placeholder("RANKS")
      .Option("--from", flags->from, "Only from this long after the capture began")
      .Option("--to", flags->to, "Only until this long after the capture began")
      .Flag("--idle", flags->idle, "In the code view, also the threads that only idle")
      .Group("Which rows are shown")
      .Option("--top", flags->top, "The N rows that matter most; 0 for all; 40 in text")
      .Between(0, INT32_MAX)
      .Option("--order-by", flags->order_by, "A column, such as total, self, count, p99 or name")
      .Placeholder("COLUMN")
      .Option("--max-depth", flags->max_depth, "Only this many levels of a tree")
      .Between(1, INT32_MAX)
      .Option("--min-time", flags->min_time, "Only rows with this much host or device time")
      .Option("--start", flags->start, "Begin at the rows that match")
      .Placeholder("REGEX")
      .Option("--trim", flags->trim, "Show nothing below the rows that match")
      .Placeholder("REGEX")
      .Option("--show", flags->show, "Show only the rows that match")
      .Placeholder("REGEX")
      .Option("--hide", flags->hide, "Hide the rows that match, but not their children")
      .Placeholder("REGEX")
      .Run([flags] { return RunReport(*flags); });
}

}  // namespace planetrace
