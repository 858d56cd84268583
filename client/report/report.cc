#include "client/report/report.h"

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "client/diagnose/diagnosis.h"
#include "client/diagnose/number_text.h"
#include "client/report/baseline.h"
#include "client/report/change_findings.h"
#include "client/report/idle_view.h"
#include "client/report/views.h"
#include "client/scan/jobs.h"
#include "proto/base/units.h"

namespace planetrace::report {
namespace {

constexpr size_t kSummaryRows = 5;
constexpr size_t kSummaryHosts = 16;
constexpr size_t kTerminalRows = 40;
constexpr size_t kPageRows = 2000;

bool IsSummary(const Request& request) {
  return request.view == "summary" || request.format == Format::kHtml;
}

std::vector<Table> TablesOf(const Profile& profile, const std::vector<Stragglers>& stragglers,
                            const Request& request) {
  std::vector<Table> tables;
  const auto wants = [&](absl::string_view view) {
    return request.view == view || request.format == Format::kHtml;
  };
  if (IsSummary(request)) {
    if (request.format != Format::kText) tables.push_back(ProcessesTable(profile));
    tables.push_back(HostsTable(profile));
    tables.push_back(StepTimeTable(profile));
    tables.push_back(GpuTimeTable(profile));
  }
  if (wants("stragglers")) tables.push_back(StragglersTable(profile, stragglers));
  if (wants("steps")) {
    const bool each = request.each_step && request.format != Format::kHtml;
    tables.push_back(each ? EachStepTable(profile) : StepsTable(profile));
  }
  if (wants("kernels") || IsSummary(request)) tables.push_back(KernelsTable(profile));
  if (wants("ops") || IsSummary(request)) tables.push_back(OpsTable(profile));
  if (wants("scopes")) tables.push_back(ScopesTable(profile));
  if (wants("code")) tables.push_back(CodeTable(profile));
  if (wants("collectives")) tables.push_back(CollectivesTable(profile));
  if (IsSummary(request)) {
    tables.push_back(StepPartsTable(profile));
    tables.push_back(HostWhileIdleTable(profile));
    tables.push_back(FaultsTable(profile));
  }
  return tables;
}

// A first step that is start-up is left out, as it is from the findings.
std::map<std::string, double> MeanStepsOf(const Profile& profile) {
  std::map<std::string, double> means;
  for (const Job& job : profile.jobs) {
    double total_ns = 0;
    double count = 0;
    for (const int i : MembersOrAll(job)) {
      const ProcessProfile& process = profile.processes[i];
      total_ns += process.step_times.total_ns();
      count += static_cast<double>(process.step_times.count());
      if (!process.first_step_is_start_up || process.steps.empty()) continue;
      total_ns -= ToNs(process.steps.front().ps());
      --count;
    }
    if (count > 0) means[job.name] = total_ns / count;
  }
  return means;
}

// The weightiest first, since `why` has room for few.
std::vector<std::string> NotesOnFindings(const Profile& profile,
                                         const std::vector<std::string>& of_diagnosis) {
  const auto is_on_limit = [](const std::string& note) {
    return note.starts_with("Only the first ") || note.starts_with("Only the last ");
  };
  const auto is_on_restart = [](const std::string& note) {
    return absl::StrContains(note, " was restarted ");
  };
  std::vector<std::string> notes;
  std::ranges::copy_if(profile.notes, std::back_inserter(notes), is_on_limit);
  notes.insert(notes.end(), of_diagnosis.begin(), of_diagnosis.end());
  std::ranges::copy_if(profile.notes, std::back_inserter(notes), is_on_restart);
  // The last notes of the scan then say what the tracers cost.
  const bool was_traced = std::ranges::any_of(profile.processes, [](const ProcessProfile& process) {
    return process.own_cost.has_calls || process.own_cost.has_operators;
  });
  std::copy_if(profile.notes.rbegin(), profile.notes.rend(), std::back_inserter(notes),
               [&](const std::string& note) {
                 return was_traced && !is_on_limit(note) && !is_on_restart(note);
               });
  return notes;
}

bool HasAmounts(const Table& table) { return table.Find("self") >= 0; }

// The filters are for the tables that the user asked for, not for the overview around them.
Arrangement ArrangementOf(const Table& table, const Request& request) {
  Arrangement how = request.arrangement;
  how.top = request.format == Format::kText   ? kTerminalRows
            : request.format == Format::kHtml ? kPageRows
                                              : 0;
  if (IsSummary(request) && !HasAmounts(table) && table.key != "collectives") {
    if (request.format == Format::kText) return {.top = request.top.value_or(kSummaryHosts)};
    if (request.format != Format::kCsv) return {};
  } else if (request.view == "summary" && request.format != Format::kHtml) {
    how.top = kSummaryRows;
  }
  how.top = request.top.value_or(how.top);
  how.condenses = table.key == "code" && request.format == Format::kText && how.order_by.empty();
  return how;
}

}  // namespace

std::string Report::Headline() const {
  const std::string from = from_ns > 0 ? " from " + TimeText(from_ns) + " on" : "";
  return absl::StrCat(
      Plural(hosts, "host"), ", ", Plural(processes, "process", "processes"), ", ",
      Plural(events, "event"), samples > 0 ? " and " + Plural(samples, "sample") : "", " in ",
      TimeText(duration_ns), from, ", ", dropped == 0 ? "none" : FormatCount(dropped), " dropped");
}

std::string Report::GainOf(const Finding& finding) const {
  if (!finding.speedup) return "";
  const double speedup = *finding.speedup;
  const auto step =
      finding.job.empty() && step_ns.size() == 1 ? step_ns.begin() : step_ns.find(finding.job);
  const std::string factor = absl::StrFormat("%.*f times as fast", speedup < 1.5 ? 2 : 1, speedup);
  if (step == step_ns.end()) return absl::StrCat("Mending it makes the job ", factor, ".");
  return absl::StrCat("Mending it makes steps ", factor, ": ", TimeText(step->second), " to ",
                      TimeText(step->second / speedup), ".");
}

const std::vector<std::string>& ViewNames() {
  static const auto& names = *new std::vector<std::string>{
      "summary", "ops", "kernels", "scopes", "code", "steps", "stragglers", "collectives"};
  return names;
}

absl::Status CheckRequest(const Request& request, bool has_baseline) {
  const std::string& order_by = request.arrangement.order_by;
  if (order_by.empty()) return absl::OkStatus();
  std::vector<std::string> known;
  for (Table& table : TablesOf(Profile(), {}, request)) {
    if (has_baseline) JoinBaseline(Table(table), {1, 1}, table);
    if (table.Find(order_by) >= 0) return absl::OkStatus();
    known.clear();
    for (const Column& column : table.columns) known.push_back(column.name);
  }
  return absl::InvalidArgumentError(absl::StrCat("--order-by: the ", request.view,
                                                 " view has no column '", order_by, "': it has ",
                                                 absl::StrJoin(known, ", ")));
}

Report Draft(const Profile& profile, const Request& request) {
  Report report{.name = profile.name,
                .view = request.view,
                .from_ns = profile.SinceOriginNs(profile.window.start_ps),
                .duration_ns = ToNs(profile.window.ps()),
                .hosts = profile.hosts.size(),
                .processes = profile.processes.size(),
                .idle_threads = profile.idle_threads,
                .steps = CountSteps(profile),
                .missing = profile.missing,
                .notes = profile.notes,
                .jobs = profile.jobs,
                .step_ns = MeanStepsOf(profile),
                .shows_gpu = AnyUsesGpu(profile)};
  for (const ProcessProfile& process : profile.processes) {
    report.events += process.events;
    report.dropped += process.dropped;
    report.samples += process.samples;
  }
  if (request.view == "code" || request.format == Format::kHtml) {
    for (std::string& note : NotesOnCode(profile)) report.notes.push_back(std::move(note));
  }
  const bool compares_ranks = IsSummary(request) || request.view == "stragglers";
  Diagnosis diagnosis;
  if (compares_ranks) {
    diagnosis = Diagnose(profile, IsSummary(request) ? Checks::kAll : Checks::kOfRanks);
  }
  report.tables = TablesOf(profile, diagnosis.stragglers, request);
  if (request.gate_limit) report.gate_run = GateRunOf(profile);
  report.findings = std::move(diagnosis.findings);
  report.verdict = std::move(diagnosis.verdict);
  report.notes.insert(report.notes.end(), diagnosis.notes.begin(), diagnosis.notes.end());
  report.notes_on_findings = NotesOnFindings(profile, diagnosis.notes);
  if (request.format == Format::kHtml) {
    report.heat_map = MakeHeatMap(profile);
    report.pictures = MakePictures(profile, report.findings);
  }
  return report;
}

void Finish(const Request& request, const Report* baseline, Report& report) {
  for (size_t i = 0; i < report.tables.size(); ++i) {
    Table& table = report.tables[i];
    if (baseline != nullptr && table.key != "hosts" && table.key != "faults") {
      JoinBaseline(baseline->tables[i], {report.steps, baseline->steps}, table);
    }
    Arrange(ArrangementOf(table, request), table);
  }
  if (baseline == nullptr) return;
  report.baseline = baseline->name;
  for (const std::string& line : baseline->missing) report.missing.push_back("baseline: " + line);
  if (request.gate_limit) {
    report.gate = JudgeGate(baseline->gate_run, report.gate_run, *request.gate_limit);
  }
  if (!IsSummary(request)) return;

  std::vector<Table> movers;
  const Table* step_time = nullptr;
  for (const Table& table : report.tables) {
    if (table.key == "step_time") step_time = &table;
    if (!HasAmounts(table) || table.is_tree) continue;
    Arrange({.top = 3}, movers.emplace_back(table));
  }
  const std::vector<Finding> changes = FindingsOnChange(*step_time, movers);
  report.findings.insert(std::ranges::find_if_not(report.findings, IsStop), changes.begin(),
                         changes.end());
}

}  // namespace planetrace::report
