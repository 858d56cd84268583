#include "proto/scan/renumber.h"

namespace planetrace::report {
namespace {

void RenumberCall(const Renumbering& to, Collective& call) {
  for (NameId* name : {&call.name, &call.type, &call.group, &call.members}) *name = to.name(*name);
}

void RenumberCalls(const Renumbering& to, ProcessProfile& process) {
  for (Collective& call : process.collectives) RenumberCall(to, call);
  for (Collective& call : process.phases) RenumberCall(to, call);
  for (analysis::CollectiveSeries& series : process.series) RenumberCall(to, series.last);
  for (analysis::OpenCollective& call : process.open) {
    RenumberCall(to, call);
    call.call_site = to.name(call.call_site);
  }
  for (analysis::Group& group : process.groups) {
    group.name = to.name(group.name);
    group.members = to.name(group.members);
  }
  if (!process.folding) return;
  RenumberCall(to, process.folding->first_receive);
  for (Folding::Repeated& kind : process.folding->heaviest) RenumberCall(to, kind.shortest);
  process.folding->habits.first_transfer = to.name(process.folding->habits.first_transfer);
}

void RenumberThread(const Renumbering& to, ThreadTimeline& thread) {
  for (SampleRow& row : thread.rows) {
    row.key.stack = to.stack(row.key.stack);
    // That of a wait for the GIL is a thread's id.
    if (row.key.activity == ThreadActivity::kBlocked) row.key.detail = to.name(row.key.detail);
  }
  for (TimedCall& call : thread.long_calls) {
    call.node = (call.is_scope ? to.scope : to.code)(call.node);
  }
}

}  // namespace

void Renumber(const Renumbering& to, ProcessProfile& process) {
  RenumberCalls(to, process);
  for (ThreadTimeline& thread : process.threads) RenumberThread(to, thread);
  process.last_stack = to.stack(process.last_stack);
  process.loader = to.name(process.loader);
  process.last_long_call.node = to.code(process.last_long_call.node);
  for (SelfTimes* times : {&process.code_times, &process.worker_times, &process.gil_holder_times}) {
    for (auto& [node, ps] : *times) node = to.code(node);
  }
  for (auto& [node, ps] : process.scope_times) node = to.scope(node);
  for (auto& [node, ps] : process.kernel_times) node = to.kernel(node);
  for (Compilation& compilation : process.signs.compilations) {
    compilation.function = to.name(compilation.function);
    compilation.reason = to.name(compilation.reason);
  }
  for (IdleTime& time : process.signs.idle_times) {
    time.node = (time.is_frame ? to.code : to.scope)(time.node);
  }
}

}  // namespace planetrace::report
