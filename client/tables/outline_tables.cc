#include "client/tables/outline_tables.h"

#include "proto/base/exit_text.h"
#include "proto/base/outcome.h"
#include "proto/clock/common_clock.h"

namespace planetrace::tables {
namespace {

void WarnOfShortList(HostSession& host, const ProcessOutline& process, absl::string_view what) {
  const bool is_summary = host.HasOnlySummaryOf(process.record().id());
  host.Warn(absl::StrCat(host.record().name(), " had more ", what, " than ",
                         is_summary ? "its summary lists" : "can be told apart",
                         ", so some are left out"));
}

}  // namespace

void StepsTable::AddRows() {
  const analysis::ProcessSummary& summary = process().summary();
  if (summary.has_more_steps) WarnOfShortList(host(), process(), "steps");
  for (size_t i = 0; i < summary.steps.size(); ++i) {
    const analysis::Step& step = summary.steps[i];
    const auto part_ns = [&](int64_t ps) {
      return i < summary.steps_with_parts ? std::optional(ps / 1000) : std::nullopt;
    };
    step_.Add(step.number);
    time_.Add(host(), step);
    loading_.Add(part_ns(step.parts.loading_ps));
    forward_.Add(part_ns(step.parts.forward_ps));
    backward_.Add(part_ns(step.parts.backward_ps));
    optimizer_.Add(part_ns(step.parts.optimizer_ps));
    gc_.Add(part_ns(step.parts.gc_ps));
    compilation_.Add(part_ns(step.parts.compilation_ps));
    origin_.Add(analysis::CodeOf(summary.step_origin));
    has_local_number_.Add(Flag{summary.step_numbers_are_local});
    is_start_up_.Add(Flag{i == 0 && summary.first_step_is_start_up});
    EndRow();
  }
}

void CollectivesTable::AddRows() {
  const analysis::ProcessSummary& summary = process().summary();
  if (summary.has_more_collectives) WarnOfShortList(host(), process(), "collectives");
  for (const analysis::Collective& whole : summary.collectives) AddRow(whole, End::kTimed);
  for (const analysis::Collective& untimed : process().untimed()) AddRow(untimed, End::kUntimed);
  for (const analysis::Collective& open : summary.open) AddRow(open, End::kOpen);
}

void CollectivesTable::AddRow(const analysis::Collective& collective, End end) {
  const analysis::Names& names = process().names();
  const std::vector<analysis::Group>& groups = process().summary().groups;
  const auto found = std::partition_point(groups.begin(), groups.end(), [&](auto& group) {
    return group.communicator < collective.communicator;
  });
  const bool is_known = found != groups.end() && found->communicator == collective.communicator;
  const analysis::Group group = is_known ? *found : analysis::Group();
  const bool is_on_gpu = collective.device != analysis::Collective::kOnHost;
  const StepIndex& steps = is_on_gpu ? process().device_steps() : process().host_steps();
  if (collective.name == analysis::kOtherNames) {
    host().Warn(absl::StrCat(host().record().name(), " has too many distinct names to keep, so ",
                             "some collectives count as ", names[collective.name]));
  }
  name_.Add(names[collective.name]);
  time_.Add(host(), collective, end == End::kUntimed ? Known::kStart : Known::kBoth);
  step_.Add(steps.OfProcess().At(collective.start_ps));
  communicator_.Add(collective.communicator == 0 ? "" : absl::StrCat(collective.communicator));
  sequence_.Add(IfKnown(collective.sequence));
  group_name_.Add(names[group.name != analysis::kNoName ? group.name : collective.group]);
  group_ranks_.Add(names[group.members != analysis::kNoName ? group.members : collective.members]);
  group_size_.Add(IfKnown(group.size));
  peer_.Add(IfKnown(collective.peer));
  bytes_.Add(IfKnown(collective.bytes));
  dtype_.Add(names[collective.type]);
  is_on_gpu_.Add(Flag{is_on_gpu});
  is_open_.Add(Flag{end == End::kOpen});
  EndRow();
}

void ProcessesTable::AddRows() {
  const v1::Host& machine = host().record();
  const v1::Process& record = process().record();
  // A host that has no process gets a row all the same, which says why.
  if (record.id() == kWholeHost && !machine.processes().empty()) return;
  const bool has_exit_time = record.exit().time_ns() != 0;
  local_rank_.Add(record.rank() == kNoRank ? std::nullopt : IfKnown(record.local_rank()));
  world_size_.Add(record.world_size() > 0 ? std::optional(record.world_size()) : std::nullopt);
  command_.Add(record.command());
  status_.Add(record.status());
  reason_.Add(record.reason());
  has_events_.Add(Flag{!host().HasOnlySummaryOf(record.id()) && host().RowsOf(record.id()) > 0});
  events_.Add(static_cast<int64_t>(process().events()));
  dropped_.Add(static_cast<int64_t>(record.dropped()));
  samples_.Add(static_cast<int64_t>(process().samples()));
  exit_.Add(record.has_exit() ? ExitText(record) : "");
  exit_time_.Add(has_exit_time ? std::optional(ToCommonNs(machine.clock(), record.exit().time_ns()))
                               : std::nullopt);
  host_status_.Add(machine.status());
  host_reason_.Add(machine.reason());
  clock_bound_.Add(IfKnown(machine.clock().error_bound_ns()));
  EndRow();
}

}  // namespace planetrace::tables
