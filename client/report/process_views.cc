#include <span>

#include "absl/strings/str_cat.h"
#include "client/report/views.h"
#include "client/scan/gpu_time.h"
#include "proto/base/exit_text.h"
#include "proto/base/units.h"

namespace planetrace::report {
namespace {

constexpr char kNoSteps[] =
    "No whole step was recorded. Capture for longer, or mark steps with the planetrace API.";

// A table whose rows begin by naming a process.
Table TableOfProcesses(const char* key, const char* title, const std::vector<Column>& columns) {
  Table table{.key = key, .title = title};
  table.columns = {{"process"},
                   {"host"},
                   {"rank", Unit::kNumber, Column::kDetail},
                   {"pid", Unit::kNumber, Column::kDetail}};
  table.columns.insert(table.columns.end(), columns.begin(), columns.end());
  return table;
}

TableRow& AddProcessRow(const Profile& profile, const ProcessProfile& process, Table& table,
                        std::initializer_list<Table::Value> values) {
  const std::string& host = profile.hosts[process.host].name;
  TableRow& row = table.AddRow(process.label, values);
  row.cells.insert(row.cells.begin(), {table.AddText(process.label), table.AddText(host),
                                       process.rank == kNoRank ? kBlank : process.rank,
                                       static_cast<double>(process.pid)});
  if (process.rank == kNoRank) row.alias = "no rank";
  return row;
}

double MeanCollectiveNs(const ProcessProfile& process) {
  if (process.steps.empty()) return kBlank;
  SumPs sum_ps = 0;
  for (const Step& step : process.steps) sum_ps += step.collective_ps;
  return ToNs(sum_ps) / static_cast<double>(process.steps.size());
}

double MeanWorkNs(const ProcessProfile& process) {
  SumPs sum_ps = 0;
  for (const Step& step : process.steps) sum_ps += step.work_ps();
  return ToNs(sum_ps) / static_cast<double>(process.steps.size());
}

constexpr std::pair<const char*, int64_t analysis::StepParts::*> kStepParts[] = {
    {"loading", &analysis::StepParts::loading_ps},
    {"forward", &analysis::StepParts::forward_ps},
    {"backward", &analysis::StepParts::backward_ps},
    {"optimizer", &analysis::StepParts::optimizer_ps},
    {"other", nullptr},
    {"gc", &analysis::StepParts::gc_ps},
    {"compilation", &analysis::StepParts::compilation_ps}};

void AddPartColumns(absl::string_view prefix, Table& table) {
  for (const auto& [name, part] : kStepParts) {
    table.columns.push_back(
        {absl::StrCat(prefix, name), Unit::kTime, Column::kCompared, /*is_optional=*/true});
  }
}

// The means over `count` of the process's steps, from `first` on. They are blank where no parts
// were recorded.
void AddPartCells(const ProcessProfile& process, size_t first, size_t count, TableRow& row) {
  const std::span<const Step> known = std::span(process.steps).first(process.steps_with_parts);
  const std::span<const Step> rest = known.subspan(std::min(first, known.size()));
  const std::span<const Step> steps = rest.first(std::min(count, rest.size()));
  for (const auto& [name, part] : kStepParts) {
    SumPs sum_ps = 0;
    for (const Step& step : steps) sum_ps += part == nullptr ? step.other_ps() : step.parts.*part;
    row.cells.push_back(steps.empty() ? kBlank : ToNs(sum_ps) / static_cast<double>(steps.size()));
  }
}

}  // namespace

double CountSteps(const Profile& profile) {
  double steps = 0;
  for (const ProcessProfile& process : profile.processes) {
    if (process.step_times.count() == 0) continue;
    steps += static_cast<double>(process.step_times.count()) +
             ToNs(process.cut_step_ps) / process.step_times.mean_ns();
  }
  return steps;
}

Table HostsTable(const Profile& profile) {
  Table table{.key = "hosts", .title = "Hosts"};
  table.columns = {{"host"},
                   {"status"},
                   {"processes", Unit::kCount},
                   {"events", Unit::kCount},
                   {"dropped", Unit::kCount},
                   {"clock_bound", Unit::kTime},
                   {"reason", Unit::kText, Column::kDetail}};
  struct Sums {
    uint64_t processes = 0;
    uint64_t events = 0;
    uint64_t dropped = 0;
  };
  std::vector<Sums> sums(profile.hosts.size());
  for (const ProcessProfile& process : profile.processes) {
    ++sums[process.host].processes;
    sums[process.host].events += process.events;
    sums[process.host].dropped += process.dropped;
  }
  for (size_t i = 0; i < sums.size(); ++i) {
    const HostProfile& host = profile.hosts[i];
    const double bound_ns =
        host.clock_bound_ns < 0 ? kBlank : static_cast<double>(host.clock_bound_ns);
    TableRow& row =
        table.AddRow(host.name, {host.name, host.status, sums[i].processes, sums[i].events,
                                 sums[i].dropped, bound_ns, host.reason});
    row.weight = host.status != kComplete || sums[i].dropped > 0 ? 1 : 0;
  }
  return table;
}

Table ProcessesTable(const Profile& profile) {
  Table table = TableOfProcesses("processes", "Processes",
                                 {{"status"},
                                  {"events", Unit::kCount},
                                  {"dropped", Unit::kCount},
                                  {"steps", Unit::kCount},
                                  {"step_mean", Unit::kTime, Column::kCompared},
                                  {"gpus", Unit::kCount},
                                  {"gpu_compute", Unit::kTime, Column::kCompared},
                                  {"gpu_communication", Unit::kTime, Column::kCompared},
                                  {"gpu_copy", Unit::kTime, Column::kCompared},
                                  {"gpu_idle", Unit::kTime, Column::kCompared},
                                  {"job"},
                                  {"role"},
                                  {"exit", Unit::kText, Column::kPlain, /*is_optional=*/true}});
  for (const ProcessProfile& process : profile.processes) {
    const GpuSplit gpu = SplitGpuTime(profile, {&process, 1});
    AddProcessRow(profile, process, table,
                  {process.status, process.events, process.dropped, process.step_times.count(),
                   process.step_times.mean_ns(), gpu.gpus, gpu.compute_ns, gpu.communication_ns,
                   gpu.copy_ns, gpu.idle_ns, profile.jobs[process.job].name, process.role,
                   process.ending ? ExitText(process.ending->record) : std::string()})
        .time_ns = process.step_times.total_ns();
  }
  return table;
}

Table StepTimeTable(const Profile& profile) {
  Table table{.key = "step_time", .title = "Step time", .why_empty = kNoSteps};
  table.columns = {{"count", Unit::kCount, Column::kCompared},
                   {"mean", Unit::kTime, Column::kCompared},
                   {"p50", Unit::kTime, Column::kCompared},
                   {"p99", Unit::kTime, Column::kCompared},
                   {"max", Unit::kTime}};
  const Durations& times = profile.step_times;
  if (times.count() == 0) return table;
  table.AddRow("", {times.count(), times.mean_ns(), times.PercentileNs(50), times.PercentileNs(99),
                    times.max_ns()});
  return table;
}

Table GpuTimeTable(const Profile& profile) {
  Table table{.key = "gpu_time",
              .title = "GPU time",
              .why_empty = profile.is_all_history ? "The history holds no GPU work."
                                                  : "No GPU work was recorded."};
  table.columns = {{"part"},
                   {"time", Unit::kTime, Column::kCompared},
                   {"share", Unit::kShare, Column::kCompared},
                   {"meaning"}};
  const GpuSplit split = SplitGpuTime(profile, profile.processes);
  if (split.gpus == 0) return table;
  if (split.gpus > 1) absl::StrAppend(&table.title, ", mean of ", split.gpus, " GPUs");
  const auto add = [&](const char* part, double ns, const char* meaning) {
    table.AddRow(part, {part, ns, ns / split.total_ns(), meaning});
  };
  add("compute", split.compute_ns, "a kernel runs");
  add("communication", split.communication_ns, "not hidden by compute");
  add("copy", split.copy_ns, "not hidden by either");
  add("idle", split.idle_ns, "nothing runs");
  return table;
}

Table StepsTable(const Profile& profile) {
  Table table = TableOfProcesses("steps", "Steps by process",
                                 {{"count", Unit::kCount, Column::kCompared},
                                  {"total", Unit::kTime},
                                  {"mean", Unit::kTime, Column::kCompared},
                                  {"p50", Unit::kTime, Column::kCompared},
                                  {"p99", Unit::kTime},
                                  {"max", Unit::kTime},
                                  {"mean_work", Unit::kTime, Column::kCompared},
                                  {"mean_in_collectives", Unit::kTime}});
  AddPartColumns("mean_", table);
  table.columns.push_back({"steps_from", Unit::kText, Column::kDetail});
  table.why_empty = kNoSteps;
  for (const ProcessProfile& process : profile.processes) {
    const Durations& times = process.step_times;
    if (times.count() == 0) continue;
    TableRow& row = AddProcessRow(
        profile, process, table,
        {times.count(), times.total_ns(), times.mean_ns(), times.PercentileNs(50),
         times.PercentileNs(99), times.max_ns(), MeanWorkNs(process), MeanCollectiveNs(process)});
    AddPartCells(process, 0, process.steps.size(), row);
    row.cells.push_back(table.AddText(analysis::CodeOf(process.step_origin)));
    row.time_ns = times.total_ns();
  }
  return table;
}

Table EachStepTable(const Profile& profile) {
  Table table = TableOfProcesses("steps", "Each step",
                                 {{"step", Unit::kNumber},
                                  {"start", Unit::kTime},
                                  {"total", Unit::kTime, Column::kCompared},
                                  {"work", Unit::kTime, Column::kCompared},
                                  {"in_collectives", Unit::kTime}});
  AddPartColumns("", table);
  table.why_empty = kNoSteps;
  // A process's texts are stored once, since it can have very many steps.
  for (const ProcessProfile& process : profile.processes) {
    const TableRow start = AddProcessRow(profile, process, table, {});
    table.rows.pop_back();
    for (const Step& step : process.steps) {
      TableRow& row =
          table.AddRow(absl::StrCat(process.label, " ", step.number),
                       {step.number, profile.SinceOriginNs(step.start_ps), ToNs(step.ps()),
                        ToNs(step.work_ps()), ToNs(step.collective_ps)});
      row.cells.insert(row.cells.begin(), start.cells.begin(), start.cells.end());
      AddPartCells(process, &step - process.steps.data(), 1, row);
      row.time_ns = ToNs(step.ps());
    }
  }
  return table;
}

Table StragglersTable(const Profile& profile, const std::vector<Stragglers>& stragglers) {
  const auto any_uses = [&](Stragglers::Method method) {
    return std::any_of(stragglers.begin(), stragglers.end(),
                       [&](const Stragglers& job) { return job.method == method; });
  };
  const char* title = !any_uses(Stragglers::Method::kSteps) ? "Who arrives last at collectives"
                      : any_uses(Stragglers::Method::kCollectives)
                          ? "Who holds up the others"
                          : "Who works longest within steps";
  Table table = TableOfProcesses("stragglers", title,
                                 {{"compared", Unit::kCount},
                                  {"last", Unit::kCount, Column::kCompared},
                                  {"mean", Unit::kTime},
                                  {"p50", Unit::kTime},
                                  {"p99", Unit::kTime},
                                  {"late", Unit::kTime, Column::kCompared},
                                  {"waiting", Unit::kTime, Column::kCompared},
                                  {"verdict"},
                                  {"job", Unit::kText, Column::kDetail}});
  table.why_empty =
      "Nothing can be compared: that takes two processes of one job with collectives or steps in "
      "common.";
  for (const Stragglers& job : stragglers) {
    const bool has_straggler = std::any_of(job.processes.begin(), job.processes.end(),
                                           [](const Lateness& p) { return p.is_straggler; });
    for (const Lateness& entry : job.processes) {
      const ProcessProfile& process = profile.processes[entry.process];
      const Durations& gaps = entry.gaps_when_last;
      const bool is_victim = has_straggler && entry.waiting.ps() > entry.late.ps();
      TableRow& row =
          AddProcessRow(profile, process, table,
                        {entry.compared, gaps.count(), gaps.mean_ns(), gaps.PercentileNs(50),
                         gaps.PercentileNs(99), ToNs(entry.late.ps()), ToNs(entry.waiting.ps()),
                         entry.is_straggler ? "straggler"
                         : is_victim        ? "held up"
                                            : "",
                         profile.jobs[process.job].name});
      row.weight = row.time_ns = ToNs(entry.late.ps());
    }
  }
  return table;
}

}  // namespace planetrace::report
