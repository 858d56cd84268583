#include "proto/summary/summary_reader.h"

#include <fcntl.h>

#include <cmath>

#include "proto/base/status.h"
#include "proto/base/text.h"
#include "proto/stream/host_time_base.h"
#include "proto/summary.pb.h"
#include "proto/xplane/compression.h"

namespace planetrace::report {
namespace {

constexpr int64_t kTimelineUs = kTimelineNs / 1000;
constexpr uint64_t kMostCounted = uint64_t{1} << 40;

// A column that is too short reads as zeros.
template <typename Value>
Value At(const google::protobuf::RepeatedField<Value>& column, size_t i) {
  return i < static_cast<size_t>(column.size()) ? column[static_cast<int>(i)] : Value();
}

// These four take any number from the wire, so they bound it or let it wrap.
int64_t Ps(uint64_t us) {
  return static_cast<int64_t>(std::min<uint64_t>(us, kTimelineUs)) * 1'000'000;
}
int64_t Count(uint64_t count) { return static_cast<int64_t>(std::min(count, kMostCounted)); }

template <typename Enum>
Enum UpTo(Enum last, uint32_t value) {
  return value <= static_cast<uint32_t>(last) ? static_cast<Enum>(value) : Enum();
}

int64_t AddChange(int64_t change, int64_t& value) {
  return value = static_cast<int64_t>(static_cast<uint64_t>(value) + change);
}

// The lists that a scan gives are in order, and their readers count on it.
enum class Order { kAny, kByStart, kApart };

// Puts the moments of one summary on a profile's timeline.
struct SummaryClock {
  const TimeBase& time_base;
  int64_t zero_ps = 0;

  int64_t MomentPs(int64_t us) const {
    const int64_t ps = std::clamp<int64_t>(us, 0, kTimelineUs) * 1'000'000;
    return std::clamp<int64_t>(time_base.WithoutDrift(zero_ps + ps), 0, kTimelineNs * 1000);
  }

  template <typename Item = Interval>
  std::vector<Item> Read(const summary::Spans& spans, Order order = Order::kByStart) const {
    std::vector<Item> items(spans.gaps_size());
    int64_t us = 0;
    int64_t earliest_ps = 0;
    for (size_t i = 0; i < items.size(); ++i) {
      Interval& time = items[i];
      time.start_ps = std::max(earliest_ps, MomentPs(AddChange(At(spans.gaps(), i), us)));
      const auto length = static_cast<int64_t>(At(spans.lengths(), i));
      time.end_ps = std::max(time.start_ps, MomentPs(AddChange(length, us)));
      if (order != Order::kAny) earliest_ps = order == Order::kApart ? time.end_ps : time.start_ps;
    }
    return items;
  }

  void ReadIfAny(const summary::Spans& spans, Interval& time) const {
    if (spans.gaps_size() > 0) time = Read(spans)[0];
  }
};

template <typename Item = Collective>
std::vector<Item> ReadCalls(const summary::HostSummary& host, const SummaryClock& clock,
                            const summary::Calls& in, Order order) {
  std::vector<Item> calls = clock.Read<Item>(in.times(), order);
  absl::flat_hash_map<uint32_t, std::pair<int64_t, int64_t>> latest;  // By kind.
  for (size_t i = 0; i < calls.size(); ++i) {
    const uint32_t index = At(in.kinds(), i);
    if (index >= static_cast<uint32_t>(host.call_kinds_size())) continue;
    const summary::CallKind& kind = host.call_kinds(static_cast<int>(index));
    Collective& call = calls[i];
    call.communicator = kind.communicator();
    call.name = kind.name();
    call.device = std::max(kind.device(), Collective::kOnHost);
    call.type = kind.type();
    call.group = kind.group();
    call.members = kind.members();
    call.peer = std::max(kind.peer(), Collective::kUnknown);
    auto& [sequence, bytes] = latest[index];
    call.sequence = AddChange(At(in.sequences(), i), sequence);
    call.bytes = AddChange(At(in.bytes(), i), bytes);
  }
  return calls;
}

analysis::StepParts ReadParts(const google::protobuf::RepeatedField<uint64_t>& column,
                              size_t step) {
  // Each is bounded by a day, so that the sum of the phases cannot overflow.
  const auto part = [&](size_t i) { return std::min(Ps(At(column, 6 * step + i)), kDayNs * 1000); };
  return {part(0), part(1), part(2), part(3), part(4), part(5)};
}

// Some durations with the count, the sum, the longest and the percentiles that the steps had.
void RebuildStepTimes(const summary::Steps& in, uint64_t count, MemoryBudget& budget,
                      Durations& times) {
  const int64_t longest_ps = Ps(At(in.percentiles(), 99));
  times.Add(longest_ps, budget);
  SumPs left_ps = SumPs(Ps(in.total())) - longest_ps;
  for (uint64_t i = 0; i + 1 < count; ++i) {
    // The steps of the last hundredth share what is left, since they can differ by any factor.
    const uint64_t percentile = i * 100 / count;
    const SumPs share_ps = left_ps / (count - 1 - i);
    const int64_t ps = percentile < 99
                           ? Ps(At(in.percentiles(), percentile))
                           : static_cast<int64_t>(std::clamp<SumPs>(share_ps, 0, longest_ps));
    times.Add(ps, budget);
    left_ps -= ps;
  }
}

void ReadSteps(const SummaryClock& clock, const summary::Steps& in, Profile& profile,
               ProcessProfile& process) {
  constexpr uint64_t kMostSteps = 1 << 22;
  process.steps = clock.Read<Step>(in.times());
  process.has_more_steps = in.has_more();
  int64_t number = 0;
  for (size_t i = 0; i < process.steps.size(); ++i) {
    Step& step = process.steps[i];
    step.number = AddChange(At(in.numbers(), i), number);
    step.thread = At(in.threads(), i);
    step.parts = ReadParts(in.parts(), i);
    step.collective_ps = std::min(step.ps(), Ps(At(in.in_collectives(), i)));
    profile.step_times.Add(step.ps(), profile.step_budget);
    if (in.count() == 0) process.step_times.Add(step.ps(), profile.step_budget);
  }
  if (in.count() != 0) {
    RebuildStepTimes(in, std::clamp<uint64_t>(in.count(), process.steps.size(), kMostSteps),
                     profile.step_budget, process.step_times);
  }
  process.cut_step_ps = Ps(in.cut());
  process.steps_with_parts = std::min<uint64_t>(in.with_parts(), process.steps.size());
  process.ps_in_collectives = Ps(in.all_in_collectives());
  process.phases_in_collectives = ReadParts(in.parts_in_collectives(), 0);
  process.step_origin = UpTo(analysis::StepOrigin::kCollective, in.origin());
  process.steps_were_found = in.were_found();
  process.step_numbers_are_local = in.numbers_are_local();
  process.runs_ahead_of_gpu = in.run_ahead_of_gpu();
  process.first_step_is_start_up = in.first_is_start_up();
  process.exits_after_steps = in.exit_follows();
}

void ReadCollectives(const summary::HostSummary& host, const SummaryClock& clock,
                     const summary::Collectives& in, ProcessProfile& process) {
  process.collectives = ReadCalls(host, clock, in.whole(), Order::kByStart);
  process.has_more_collectives = in.has_more();
  for (const summary::Collectives::Group& group : in.groups()) {
    process.groups.push_back({group.communicator(), group.name(), group.members(), group.size(),
                              group.own_rank(), group.last_entered(), group.last_finished()});
  }
  std::ranges::stable_sort(process.groups, {}, &analysis::Group::communicator);
  process.open = ReadCalls<analysis::OpenCollective>(host, clock, in.open(), Order::kAny);
  for (size_t i = 0; i < process.open.size(); ++i) {
    process.open[i].entered_ps = process.open[i].start_ps - Ps(At(in.open_earlier(), i));
    process.open[i].call_site = At(in.open_call_sites(), i);
  }
  for (const Collective& last : ReadCalls(host, clock, in.series(), Order::kAny)) {
    const size_t i = process.series.size();
    process.series.push_back(
        {last, Ps(At(in.series_longest(), i)), At(in.series_are_only_queued(), i)});
  }
  process.phases = ReadCalls(host, clock, in.phases(), Order::kByStart);
  if (!in.has_folding() || process.steps.empty()) return;
  Folding& folding = process.folding.emplace();
  folding.until_ps = clock.MomentPs(in.folding().until());
  for (size_t i = 0; i < process.steps.size(); ++i) {
    folding.waited_ps.push_back(Ps(At(in.folding().waited(), i)));
  }
  folding.habits = {.has_partners = in.folding().has_partners(),
                    .transfers_in_step = static_cast<int>(in.folding().transfers_in_step()),
                    .first_transfer = in.folding().first_transfer(),
                    .main_communicator = in.folding().main_communicator()};
  for (const Collective& call : ReadCalls(host, clock, in.folding().first_receive(), Order::kAny)) {
    folding.habits.upstream = 0;
    folding.first_receive = call;
  }
  for (const Collective& call : ReadCalls(host, clock, in.folding().heaviest(), Order::kAny)) {
    folding.heaviest.push_back(
        {call, Count(At(in.folding().heaviest_counts(), folding.heaviest.size()))});
  }
}

std::vector<Exposure> ReadExposures(const summary::Collectives& in, const ProcessProfile& process) {
  std::vector<Exposure> exposures;
  for (const Collective& call : process.collectives) {
    if (call.device == Collective::kOnHost) continue;
    const uint64_t idle = At(in.idle(), exposures.size());
    exposures.push_back({call.end_ps, idle == 0 ? call.ps() : Ps(idle - 1),
                         call.end_ps + Ps(At(in.work_beyond(), exposures.size()))});
  }
  std::ranges::stable_sort(exposures, {}, &Exposure::end_ps);
  return exposures;
}

GpuTimes ReadGpuTimes(const google::protobuf::RepeatedField<uint64_t>& column) {
  const int64_t busy_ps = Ps(At(column, 2));
  const int64_t with_communication_ps = std::min(Ps(At(column, 1)), busy_ps);
  return {std::min(Ps(At(column, 0)), with_communication_ps), with_communication_ps, busy_ps};
}

void ReadGpus(const SummaryClock& clock, const summary::Process& in, ProcessProfile& process) {
  // An exposure is looked for on all of a process's GPUs, so the first may have them all.
  std::vector<Exposure> exposures = ReadExposures(in.collectives(), process);
  for (const summary::Gpu& one : in.gpus()) {
    GpuUse& gpu = process.gpus.emplace_back();
    gpu.name = ValidUtf8(one.name());
    const GpuTimes times = ReadGpuTimes(one.times());
    gpu.compute.Add(0, times.compute_ps);
    gpu.compute_or_communication.Add(0, times.compute_or_communication_ps);
    gpu.busy.Add(0, times.busy_ps);
    process.in_training.gpus.push_back(ReadGpuTimes(one.times_in_training()));
    clock.ReadIfAny(one.active(), gpu.active);
    gpu.overlaps = Overlaps(std::exchange(exposures, {}), clock.Read(one.gaps(), Order::kApart));
    gpu.has_timed_work = one.has_timed_work();
  }
}

ThreadTimeline ReadThread(const SummaryClock& clock, const summary::Thread& in) {
  ThreadTimeline thread{in.id(), ValidUtf8(in.name()), in.drives_job(),
                        clock.Read<SampleRow>(in.rows(), Order::kApart),
                        clock.Read<TimedCall>(in.calls())};
  for (size_t i = 0; i < thread.rows.size(); ++i) {
    SampleRow& row = thread.rows[i];
    row.key = {At(in.stacks(), i), UpTo(ThreadActivity::kBlocked, At(in.activities(), i)),
               At(in.details(), i)};
    if (row.key.activity < ThreadActivity::kWaitingForGil) row.key.detail = 0;
    const uint64_t period = At(in.periods(), i);
    row.period_ns = static_cast<float>(ToNs(period == 0 ? row.ps() : Ps(period)));
  }
  std::erase_if(thread.rows, [](const SampleRow& row) { return row.ps() == 0; });
  for (size_t i = 0; i < thread.long_calls.size(); ++i) {
    TimedCall& call = thread.long_calls[i];
    call.node = At(in.call_nodes(), i);
    call.is_scope = (At(in.call_flags(), i) & 1) != 0;
    call.is_first = (At(in.call_flags(), i) & 2) != 0;
  }
  return thread;
}

SelfTimes ReadSelfTimes(const summary::SelfTimes& in) {
  SelfTimes times;
  times.reserve(in.nodes_size());
  for (const NodeId node : in.nodes()) times.emplace_back(node, Ps(At(in.times(), times.size())));
  return times;
}

MemorySeries ReadMemory(const SummaryClock& clock, const summary::Memory& in) {
  MemorySeries series{.gpu = ValidUtf8(in.gpu()), .gpu_uuid = ValidUtf8(in.gpu_uuid())};
  if (std::isfinite(in.limit_mebibytes()))
    series.limit_mebibytes = std::max(in.limit_mebibytes(), 0.0);
  int64_t ms = 0;
  int64_t kibibytes = 0;
  for (int i = 0; i < in.times_ms_size(); ++i) {
    ms += std::clamp<int64_t>(in.times_ms(i), 0, kTimelineUs / 1000 - ms);
    const int64_t amount = Count(AddChange(At(in.kibibytes(), i), kibibytes));
    series.points.push_back({clock.MomentPs(ms * 1000), static_cast<double>(amount) / 1024});
  }
  return series;
}

ProcessSigns ReadSigns(const SummaryClock& clock, const summary::Signs& in) {
  ProcessSigns signs{.compilations = clock.Read<Compilation>(in.compilation_times()),
                     .idle_code_is_sampled = in.idle_code_is_sampled()};
  for (int i = 0; i < std::min<int64_t>(in.compilations_size(), std::ssize(signs.compilations));
       ++i) {
    Compilation& compilation = signs.compilations[i];
    compilation.busy_ps = std::min(Ps(in.compilations(i).busy()), compilation.ps());
    compilation.compiler = UpTo(Compilation::Compiler::kJax, in.compilations(i).compiler());
    compilation.function = in.compilations(i).function();
    compilation.reason = in.compilations(i).reason();
  }
  if (in.has_compilations_until()) {
    signs.compilations_until_ps = clock.MomentPs(in.compilations_until());
  }
  for (const summary::Memory& series : in.memory())
    signs.memory.push_back(ReadMemory(clock, series));
  for (const summary::Signs::IdleTime& time : in.idle_times()) {
    signs.idle_times.push_back(
        {UpTo(HostWork::kAhead, time.work()), time.is_frame(), time.node(), Ps(time.time())});
  }
  return signs;
}

// What is not in the table becomes 0.
std::function<uint32_t(uint32_t)> LookUpIn(std::vector<uint32_t> table) {
  return [table = std::move(table)](uint32_t i) { return i < table.size() ? table[i] : 0; };
}

// `add(parent, i)` puts the ith entry into the profile.
template <typename Add>
std::function<uint32_t(uint32_t)> TakeOver(const summary::Paths& paths, Add add) {
  std::vector<uint32_t> table = {0};
  for (const uint32_t back : paths.parents()) {
    const uint32_t parent = back > 0 && back <= table.size() ? table[table.size() - back] : 0;
    table.push_back(add(parent, table.size() - 1));
  }
  return LookUpIn(std::move(table));
}

}  // namespace

absl::StatusOr<SummaryReader> SummaryReader::Open(HostStreams& streams, int host,
                                                  Profile& profile) {
  const HostStreams::HostStream& stream = streams.stream(host);
  ASSIGN_OR_RETURN(const File file, File::Open(stream.path, O_RDONLY));
  ASSIGN_OR_RETURN(const std::string packed,
                   file.ReadAt(stream.summary->chunk_offset, stream.summary->chunk_size));
  ASSIGN_OR_RETURN(const std::string plain, Decompress(packed));
  // What it becomes in memory is many times its size, so it may be no larger than was asked for.
  const v1::Host& record = streams.host(host);
  const uint64_t most_of_process =
      (64 << 10) + uint64_t{200} * record.stream().summary().max_kept();
  if (plain.size() > (1 << 20) + most_of_process * record.processes_size()) {
    return absl::DataLossError("it is larger than was asked for");
  }
  auto summary = std::make_unique<summary::HostSummary>();
  if (!summary->ParseFromString(plain)) return absl::DataLossError("it is no summary");
  for (const std::string& warning : summary->warnings()) {
    streams.Warn(streams.host(host).name() + ": " + warning);
  }
  const TimeBase time_base =
      TimeBaseOf(streams.host(host).clock(), streams.origin_ns() + profile.skipped_ns);
  const int64_t zero_ps = time_base.Place({{.timestamp_ns = summary->zero_ns()}}).line_ps;
  return SummaryReader(std::move(summary), time_base, zero_ps, profile);
}

SummaryReader::SummaryReader(std::unique_ptr<summary::HostSummary> summary,
                             const TimeBase& time_base, int64_t zero_ps, Profile& profile)
    : summary_(std::move(summary)), time_base_(time_base), zero_ps_(zero_ps), profile_(profile) {
  for (int i = 0; i < summary_->processes_size(); ++i)
    index_of_id_[summary_->processes(i).id()] = i;
  std::vector<NameId> names = {kNoName};
  for (const std::string& name : summary_->names())
    names.push_back(profile.names.Intern(ValidUtf8(name)));
  renumbering_.name = LookUpIn(std::move(names));
  const auto of_tree = [&](const summary::Paths& paths, Tree& tree) {
    return TakeOver(paths, [&](NodeId parent, size_t i) {
      return tree.Child(parent, renumbering_.name(At(paths.names(), i)),
                        UpTo(Kind::kNative, At(paths.kinds(), i)));
    });
  };
  renumbering_.code = of_tree(summary_->code(), profile.code);
  renumbering_.scope = of_tree(summary_->scopes(), profile.scopes);
  renumbering_.kernel = of_tree(summary_->kernels(), profile.kernels);
  const summary::Paths& stacks = summary_->stacks();
  renumbering_.stack = TakeOver(stacks, [&](StackId caller, size_t i) {
    return profile.samples.Push(caller, renumbering_.name(At(stacks.names(), i)),
                                At(stacks.lines(), i), At(stacks.kinds(), i) != 0);
  });
}

SummaryReader::SummaryReader(SummaryReader&&) noexcept = default;
SummaryReader::~SummaryReader() = default;

void SummaryReader::ReadProcess(uint32_t id, ProcessProfile& process) {
  const auto index = index_of_id_.find(id);
  if (index == index_of_id_.end()) return;
  // Each is read once, and those of all hosts together are large.
  const summary::Process in = std::move(*summary_->mutable_processes(index->second));
  const SummaryClock clock{time_base_, zero_ps_};
  process.events = Count(in.events());
  process.samples = Count(in.samples());
  if (std::isfinite(in.sample_period_ns()))
    process.sample_period_ns = std::max(in.sample_period_ns(), 0.0F);
  process.shows_gpu = in.shows_gpu();
  clock.ReadIfAny(in.seen(), process.seen);
  clock.ReadIfAny(in.training(), process.training);
  clock.ReadIfAny(in.last_long_call(), process.last_long_call);
  process.last_long_call.node = in.last_long_call_node();
  process.last_long_call.wait = UpTo(LongCall::Wait::kShown, in.last_long_call_wait());
  process.last_stack = in.last_stack();
  if (in.last_sample() != 0) process.last_sample_ps = clock.MomentPs(in.last_sample());
  TimeUse& use = process.in_training;
  use.wall_ps = Ps(in.wall());
  use.history_ps = use.wall_ps - std::min(use.wall_ps, Ps(in.from_gpu_recording()));
  use.loader_ps = std::min(use.wall_ps, Ps(in.in_loader()));
  use.loader_calls = Count(in.loader_calls());
  process.loader = in.loader();
  ReadSteps(clock, in.steps(), profile_, process);
  ReadCollectives(*summary_, clock, in.collectives(), process);
  ReadGpus(clock, in, process);
  process.kernels = Count(in.kernels());
  process.brief_launches = Count(in.brief_launches());
  process.signs = ReadSigns(clock, in.signs());
  process.threads.reserve(in.threads_size());
  for (const summary::Thread& thread : in.threads())
    process.threads.push_back(ReadThread(clock, thread));
  process.code_times = ReadSelfTimes(in.code_times());
  process.scope_times = ReadSelfTimes(in.scope_times());
  process.kernel_times = ReadSelfTimes(in.kernel_times());
  process.gil_holder_times = ReadSelfTimes(in.gil_holder_times());
  process.code_is_sampled = in.code_is_sampled();
  Renumber(renumbering_, process);

  for (const summary::Signs::Fault& fault : in.signs().faults()) {
    profile_.faults.AddOfProcess(
        {process.host, ValidUtf8(fault.name()), ValidUtf8(fault.source()),
         ValidUtf8(fault.reason()), fault.has_xid() ? std::optional(fault.xid()) : std::nullopt},
        {.amount = {fault.count(), Ps(fault.lasted())},
         .first_ps = clock.MomentPs(fault.first()),
         .concerns_job = fault.concerns_job(),
         .first_process = process.label});
  }
}

std::vector<MemorySeries> SummaryReader::ReadCards() const {
  std::vector<MemorySeries> cards;
  cards.reserve(summary_->cards_size());
  for (const summary::Memory& card : summary_->cards()) {
    cards.push_back(ReadMemory({time_base_, zero_ps_}, card));
  }
  return cards;
}

}  // namespace planetrace::report
