#include "proto/summary/summary_writer.h"

#include <cmath>

#include "proto/scan/time_in_collectives.h"

namespace planetrace::report {
namespace {

int64_t Us(int64_t ps) { return ps / 1'000'000; }

// A call with no length is one whose end is not known, so a brief one must keep some.
Interval InUs(const Interval& time) {
  const int64_t start = Us(time.start_ps);
  return {start, std::max(Us(time.end_ps), start + (time.ps() > 0 ? 1 : 0))};
}

template <typename Range, typename Projection = std::identity>
void WriteSpans(const Range& range, summary::Spans& spans, Projection time_of = {}) {
  int64_t last_end = 0;
  for (const auto& item : range) {
    const auto [start, end] = InUs(std::invoke(time_of, item));
    spans.add_gaps(start - std::exchange(last_end, end));
    spans.add_lengths(end - start);
  }
}

void WriteSpanIfAny(const Interval& time, summary::Spans& spans) {
  if (time.end_ps != 0 && time.ps() >= 0) WriteSpans(std::span(&time, 1), spans);
}

// It wraps around, as the reader's sum does.
int64_t ChangeTo(int64_t value, int64_t& last) {
  return static_cast<int64_t>(static_cast<uint64_t>(value) - std::exchange(last, value));
}

template <typename Field>
void WriteParts(const analysis::StepParts& parts, Field& field) {
  for (const int64_t ps : {parts.loading_ps, parts.forward_ps, parts.backward_ps,
                           parts.optimizer_ps, parts.gc_ps, parts.compilation_ps}) {
    field.Add(Us(ps));
  }
}

void WriteSteps(const ProcessProfile& process, summary::Steps& out) {
  WriteSpans(process.steps, *out.mutable_times());
  int64_t last_number = 0;
  for (const Step& step : process.steps) {
    out.add_numbers(ChangeTo(step.number, last_number));
    out.add_threads(step.thread);
    WriteParts(step.parts, *out.mutable_parts());
    if (process.folding) out.add_in_collectives(Us(step.collective_ps));
  }
  out.set_has_more(process.has_more_steps);
  if (process.step_times.count() > std::ssize(process.steps)) {
    out.set_count(process.step_times.count());
    out.set_total(std::llround(process.step_times.total_ns() / 1000));
    for (int percent = 1; percent <= 100; ++percent) {
      out.add_percentiles(std::llround(process.step_times.PercentileNs(percent) / 1000));
    }
  }
  out.set_cut(Us(process.cut_step_ps));
  out.set_with_parts(process.steps_with_parts);
  out.set_all_in_collectives(Us(process.ps_in_collectives));
  WriteParts(process.phases_in_collectives, *out.mutable_parts_in_collectives());
  out.set_origin(static_cast<uint32_t>(process.step_origin));
  out.set_were_found(process.steps_were_found);
  out.set_numbers_are_local(process.step_numbers_are_local);
  out.set_run_ahead_of_gpu(process.runs_ahead_of_gpu);
  out.set_first_is_start_up(process.first_step_is_start_up);
  out.set_exit_follows(process.exits_after_steps);
}

void WriteGpu(const GpuUse& gpu, const GpuTimes& in_training, summary::Gpu& out) {
  out.set_name(gpu.name);
  for (const IntervalUnion* time : {&gpu.compute, &gpu.compute_or_communication, &gpu.busy}) {
    out.add_times(Us(time->ps()));
  }
  for (const int64_t ps :
       {in_training.compute_ps, in_training.compute_or_communication_ps, in_training.busy_ps}) {
    out.add_times_in_training(Us(ps));
  }
  WriteSpanIfAny(gpu.active, *out.mutable_active());
  WriteSpans(gpu.overlaps.gaps(), *out.mutable_gaps());
  out.set_has_timed_work(gpu.has_timed_work);
}

void WriteThread(const ThreadTimeline& thread, summary::Thread& out) {
  out.set_id(thread.id);
  out.set_name(thread.name);
  out.set_drives_job(thread.drives_job);
  WriteSpans(thread.rows, *out.mutable_rows());
  for (const SampleRow& row : thread.rows) {
    out.add_stacks(row.key.stack);
    out.add_activities(static_cast<uint32_t>(row.key.activity));
    out.add_details(row.key.detail);
    const int64_t period = std::llround(row.period_ns / 1000);
    out.add_periods(std::abs(period - Us(row.ps())) <= 1 ? 0 : period);
  }
  if (!thread.long_calls.empty()) WriteSpans(thread.long_calls, *out.mutable_calls());
  for (const TimedCall& call : thread.long_calls) {
    out.add_call_nodes(call.node);
    out.add_call_flags((call.is_scope ? 1 : 0) + (call.is_first ? 2 : 0));
  }
}

void WriteSelfTimes(const SelfTimes& times, summary::SelfTimes& out) {
  for (const auto& [node, ps] : times) {
    out.add_nodes(node);
    out.add_times(Us(ps));
  }
}

void WriteMemory(const MemorySeries& series, summary::Memory& out) {
  out.set_gpu(series.gpu);
  out.set_gpu_uuid(series.gpu_uuid);
  out.set_limit_mebibytes(series.limit_mebibytes);
  int64_t last_ms = 0;
  int64_t last_kibibytes = 0;
  for (const MemorySeries::Point& point : series.points) {
    out.add_times_ms(ChangeTo(Us(point.time_ps) / 1000, last_ms));
    out.add_kibibytes(ChangeTo(std::llround(point.mebibytes * 1024), last_kibibytes));
  }
}

void WriteSigns(const ProcessSigns& signs, const FaultTally& faults, summary::Signs& out) {
  WriteSpans(signs.compilations, *out.mutable_compilation_times());
  for (const Compilation& compilation : signs.compilations) {
    summary::Signs::Compilation& one = *out.add_compilations();
    one.set_busy(Us(compilation.busy_ps));
    one.set_compiler(static_cast<uint32_t>(compilation.compiler));
    one.set_function(compilation.function);
    one.set_reason(compilation.reason);
  }
  if (signs.compilations_until_ps != INT64_MAX) {
    out.set_compilations_until(Us(signs.compilations_until_ps));
  }
  for (const MemorySeries& series : signs.memory) WriteMemory(series, *out.add_memory());
  for (const IdleTime& time : signs.idle_times) {
    summary::Signs::IdleTime& one = *out.add_idle_times();
    one.set_work(static_cast<uint32_t>(time.work));
    one.set_is_frame(time.is_frame);
    one.set_node(time.node);
    one.set_time(Us(time.ps));
  }
  out.set_idle_code_is_sampled(signs.idle_code_is_sampled);
  for (const auto& [kind, sum] : faults.sums()) {
    summary::Signs::Fault& one = *out.add_faults();
    one.set_name(kind.name);
    one.set_source(kind.source);
    one.set_reason(kind.reason);
    if (kind.xid) one.set_xid(*kind.xid);
    one.set_count(sum.amount.count);
    one.set_lasted(Us(sum.amount.lasted_ps));
    one.set_first(Us(sum.first_ps));
    one.set_concerns_job(sum.concerns_job);
  }
}

// Gives `node` and its ancestors their numbers, the outermost first. `add` fills in a new entry.
template <typename ParentOf, typename Add>
uint32_t NumberPath(uint32_t node, absl::flat_hash_map<uint32_t, uint32_t>& numbers,
                    summary::Paths& paths, ParentOf parent_of, Add add) {
  std::vector<uint32_t> missing;
  for (; node != 0 && !numbers.contains(node); node = parent_of(node)) missing.push_back(node);
  uint32_t number = node == 0 ? 0 : numbers[node];
  for (auto at = missing.rbegin(); at != missing.rend(); ++at) {
    paths.add_parents(paths.parents_size() + 1 - number);
    add(*at);
    number = numbers[*at] = paths.parents_size();
  }
  return number;
}

}  // namespace

SummaryWriter::SummaryWriter(const Profile& profile, int64_t zero_ns) : profile_(profile) {
  summary_.set_zero_ns(zero_ns);
}

NameId SummaryWriter::NumberOfName(NameId name) {
  if (name == kNoName) return 0;
  const auto [entry, is_new] = names_.try_emplace(name, summary_.names_size() + 1);
  if (is_new) summary_.add_names(profile_.names[name]);
  return entry->second;
}

NodeId SummaryWriter::NumberOfNode(const Tree& tree, NodeId node, Numbers& numbers,
                                   summary::Paths& paths) {
  return NumberPath(
      node, numbers, paths, [&](NodeId id) { return tree[id].parent; },
      [&](NodeId id) {
        paths.add_names(NumberOfName(tree[id].name));
        paths.add_kinds(static_cast<uint32_t>(tree[id].kind));
      });
}

StackId SummaryWriter::NumberOfStack(StackId stack) {
  const SampledStacks& stacks = profile_.samples;
  summary::Paths& paths = *summary_.mutable_stacks();
  return NumberPath(
      stack, stacks_, paths, [&](StackId id) { return stacks[id].caller; },
      [&](StackId id) {
        paths.add_names(NumberOfName(stacks[id].name));
        paths.add_kinds(stacks[id].is_native ? 1 : 0);
        paths.add_lines(stacks[id].line);
      });
}

template <typename Range, typename Projection>
void SummaryWriter::WriteCalls(const Range& range, summary::Calls& calls, Projection call_of) {
  WriteSpans(range, *calls.mutable_times(), call_of);
  absl::flat_hash_map<uint32_t, std::pair<int64_t, int64_t>> latest;  // By kind.
  for (const auto& item : range) {
    const Collective& call = std::invoke(call_of, item);
    const auto [kind, is_new] = call_kinds_.try_emplace(
        {call.communicator, call.name, call.device, call.type, call.group, call.members, call.peer},
        summary_.call_kinds_size());
    if (is_new) {
      summary::CallKind& out = *summary_.add_call_kinds();
      out.set_communicator(call.communicator);
      out.set_name(call.name);
      out.set_device(call.device);
      out.set_type(call.type);
      out.set_group(call.group);
      out.set_members(call.members);
      out.set_peer(call.peer);
    }
    calls.add_kinds(kind->second);
    auto& [sequence, bytes] = latest[kind->second];
    calls.add_sequences(ChangeTo(call.sequence, sequence));
    calls.add_bytes(ChangeTo(call.bytes, bytes));
  }
}

void SummaryWriter::WriteCollectives(const ProcessProfile& process, summary::Collectives& out) {
  WriteCalls(process.collectives, *out.mutable_whole());
  out.set_has_more(process.has_more_collectives);
  for (const Collective& call : process.collectives) {
    if (call.device == Collective::kOnHost) continue;
    const Exposure exposure = ExposureOf(process, call);
    // The idle time is mostly all of the call, or none of it.
    out.add_idle(exposure.idle_ps == call.ps() ? 0 : Us(exposure.idle_ps) + 1);
    // Nothing depends on how long before the end the last kernel was over.
    const int64_t beyond_ps = std::max(exposure.work_until_ps, call.end_ps) - call.end_ps;
    out.add_work_beyond(InUs({0, beyond_ps}).ps());
  }
  for (const analysis::Group& group : process.groups) {
    summary::Collectives::Group& one = *out.add_groups();
    one.set_communicator(group.communicator);
    one.set_name(group.name);
    one.set_members(group.members);
    one.set_size(group.size);
    one.set_own_rank(group.own_rank);
    one.set_last_entered(group.last_entered);
    one.set_last_finished(group.last_finished);
  }
  WriteCalls(process.open, *out.mutable_open());
  for (const analysis::OpenCollective& call : process.open) {
    out.add_open_earlier(Us(std::max<int64_t>(call.start_ps - call.entered_ps, 0)));
    out.add_open_call_sites(call.call_site);
  }
  WriteCalls(process.series, *out.mutable_series(), &analysis::CollectiveSeries::last);
  for (const analysis::CollectiveSeries& series : process.series) {
    out.add_series_longest(Us(series.longest_ps));
    out.add_series_are_only_queued(series.is_only_queued);
  }
  WriteCalls(process.phases, *out.mutable_phases());
  if (!process.folding) return;
  summary::Collectives::Folding& folding = *out.mutable_folding();
  const CallHabits& habits = process.folding->habits;
  folding.set_until(Us(process.folding->until_ps));
  for (const int64_t ps : process.folding->waited_ps) folding.add_waited(Us(ps));
  if (habits.upstream != CallHabits::kNobody) {
    WriteCalls(std::span(&process.folding->first_receive, 1), *folding.mutable_first_receive());
  }
  folding.set_has_partners(habits.has_partners);
  folding.set_transfers_in_step(habits.transfers_in_step);
  folding.set_first_transfer(habits.first_transfer);
  folding.set_main_communicator(habits.main_communicator);
  WriteCalls(process.folding->heaviest, *folding.mutable_heaviest(), &Folding::Repeated::shortest);
  for (const Folding::Repeated& kind : process.folding->heaviest)
    folding.add_heaviest_counts(kind.count);
}

void SummaryWriter::AddProcess(uint32_t id, ProcessProfile process, const FaultTally& faults) {
  const auto of_tree = [this](const Tree& tree, Numbers& numbers, summary::Paths* paths) {
    return [this, &tree, &numbers, paths](NodeId node) {
      return NumberOfNode(tree, node, numbers, *paths);
    };
  };
  Renumber({.name = [this](NameId name) { return NumberOfName(name); },
            .code = of_tree(profile_.code, code_, summary_.mutable_code()),
            .scope = of_tree(profile_.scopes, scopes_, summary_.mutable_scopes()),
            .kernel = of_tree(profile_.kernels, kernels_, summary_.mutable_kernels()),
            .stack = [this](StackId stack) { return NumberOfStack(stack); }},
           process);
  summary::Process& out = *summary_.add_processes();
  out.set_id(id);
  out.set_events(process.events);
  out.set_samples(process.samples);
  out.set_sample_period_ns(static_cast<float>(process.sample_period_ns));
  out.set_shows_gpu(process.shows_gpu);
  WriteSpanIfAny(process.seen, *out.mutable_seen());
  WriteSpanIfAny(process.training, *out.mutable_training());
  WriteSpanIfAny(process.last_long_call, *out.mutable_last_long_call());
  out.set_last_long_call_node(process.last_long_call.node);
  out.set_last_long_call_wait(static_cast<uint32_t>(process.last_long_call.wait));
  out.set_last_stack(process.last_stack);
  if (process.last_sample_ps != 0) out.set_last_sample(Us(process.last_sample_ps));
  out.set_wall(
      InUs({process.training.start_ps, process.training.start_ps + process.in_training.wall_ps})
          .ps());
  out.set_from_gpu_recording(Us(process.in_training.gpu_wall_ps()));
  out.set_in_loader(Us(process.in_training.loader_ps));
  out.set_loader_calls(process.in_training.loader_calls);
  out.set_loader(process.loader);
  WriteSteps(process, *out.mutable_steps());
  WriteCollectives(process, *out.mutable_collectives());
  for (size_t i = 0; i < process.gpus.size(); ++i) {
    WriteGpu(process.gpus[i], process.in_training.OfGpu(i), *out.add_gpus());
  }
  out.set_kernels(process.kernels);
  out.set_brief_launches(process.brief_launches);
  WriteSigns(process.signs, faults, *out.mutable_signs());
  for (const ThreadTimeline& thread : process.threads) WriteThread(thread, *out.add_threads());
  WriteSelfTimes(process.code_times, *out.mutable_code_times());
  WriteSelfTimes(process.scope_times, *out.mutable_scope_times());
  WriteSelfTimes(process.kernel_times, *out.mutable_kernel_times());
  WriteSelfTimes(process.gil_holder_times, *out.mutable_gil_holder_times());
  out.set_code_is_sampled(process.code_is_sampled);
}

void SummaryWriter::AddCards(std::span<const MemorySeries> cards) {
  for (const MemorySeries& card : cards) WriteMemory(card, *summary_.add_cards());
}

}  // namespace planetrace::report
