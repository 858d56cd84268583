#include "proto/scan/profile_merge.h"

namespace planetrace::report {
namespace {

std::function<uint32_t(uint32_t)> ByTable(std::vector<uint32_t> table) {
  return [table = std::move(table)](uint32_t id) { return table[id]; };
}

// A call is no longer the first of its node if `whole` had time there before the merge.
void CheckFirstCalls(const Profile& later, const Renumbering& to, const Profile& whole,
                     ThreadTimeline& thread) {
  for (TimedCall& call : thread.long_calls) {
    const Node& own = (call.is_scope ? later.scopes : later.code)[call.node];
    const Node& sum =
        call.is_scope ? whole.scopes[to.scope(call.node)] : whole.code[to.code(call.node)];
    call.is_first = call.is_first && sum.self_ps == own.self_ps;
  }
}

}  // namespace

Renumbering MergeProfile(const Profile& later, std::span<ProcessProfile> processes,
                         Profile& whole) {
  const std::vector<NameId> names = whole.names.Merge(later.names);
  const std::vector<NodeId> code = whole.code.Merge(later.code, names);
  whole.ops.Merge(later.ops, names);
  Renumbering to{.name = ByTable(names),
                 .code = ByTable(code),
                 .scope = ByTable(whole.scopes.Merge(later.scopes, names)),
                 .kernel = ByTable(whole.kernels.Merge(later.kernels, names)),
                 .stack = ByTable(whole.samples.MergeStacks(later.samples, names))};
  whole.samples.Add(Renumbered(to, later.samples.times()), whole.code);
  whole.code_ranks.Merge(later.code_ranks, later.code, code, whole.code, whole.samples);
  whole.step_times.Merge(later.step_times, whole.step_budget);
  whole.faults.Merge(later.faults);
  for (ProcessProfile& process : processes) {
    for (ThreadTimeline& thread : process.threads) CheckFirstCalls(later, to, whole, thread);
    Renumber(to, process);
  }
  return to;
}

StackTimes Renumbered(const Renumbering& to, const StackTimes& times) {
  StackTimes renumbered;
  for (const auto& [key, time] : times) {
    // Two keys become one where a table is full.
    SampledTime& sum = renumbered[{to.stack(key.stack), key.activity, to.name(key.detail)}];
    sum = {sum.ns + time.ns, sum.timed_ns + time.timed_ns, sum.compared_ns + time.compared_ns,
           sum.samples + time.samples};
  }
  return renumbered;
}

}  // namespace planetrace::report
