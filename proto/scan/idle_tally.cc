#include "proto/scan/idle_tally.h"

#include <cmath>
#include <map>
#include <span>

#include "absl/strings/match.h"
#include "re2/re2.h"

namespace planetrace::report {
namespace {

// Samples are 10 ms apart or more, so finer spans than these would tell nothing.
constexpr size_t kMaxCodeSpans = 1 << 16;

// A key of IdleTally::Times is a HostWork that has no place, or else a node.
constexpr uint32_t kWorkKeys = kHostWorkCount;
constexpr uint32_t kUnknownKey = UINT32_MAX;
uint32_t KeyOfNode(NodeId node, bool is_frame) { return kWorkKeys + 2 * node + (is_frame ? 1 : 0); }

std::optional<HostWork> WorkOfName(const std::string& name) {
  static const LazyRE2 kSynchronizing = {
      R"(^(?:(?:cu|cuda|hip)\w*Synchronize|(?:cuda|hip)Memcpy(?:WithStream)?$|cuMemcpyDtoH(?:_v2)?$)"
      R"(|aten::(?:item|_local_scalar_dense|nonzero)$)|BlockUntilReady|BlockHostUntilDone)"};
  static const LazyRE2 kAllocating = {
      "^(?:(?:cuda|hip)(?:Malloc|Free|HostAlloc|HostMalloc|HostRegister)|"
      "cuMem(?:Alloc|Free|HostAlloc|Create|Map|Unmap|Release))"};
  static const LazyRE2 kLaunching = {
      R"(^(?:(?:cu|cuda|hip)[A-Z]\w+$|[\w:]+::|PjitFunction\(|PJRT_))"};
  if (RE2::PartialMatch(name, *kSynchronizing)) return HostWork::kSynchronizing;
  if (RE2::PartialMatch(name, *kAllocating)) return HostWork::kAllocating;
  if (RE2::PartialMatch(name, *kLaunching)) return HostWork::kLaunching;
  return std::nullopt;
}

// JAX's waits have no scope, and show only as these Python functions.
bool WaitsForGpu(const Profile& profile, NodeId frame) {
  constexpr int kFramesSearched = 3;
  for (int i = 0; i < kFramesSearched; ++i, frame = profile.code[frame].parent) {
    const std::string& name = profile.names[profile.code[frame].name];
    if (name.ends_with("block_until_ready") || name.ends_with(" device_get")) return true;
  }
  return false;
}

}  // namespace

void IdleTally::Times::MoveTo(Times& other) {
  for (const uint32_t key : keys_) other.Add(key, ps_[key]);
  Clear();
}

void IdleTally::Times::Clear() {
  for (const uint32_t key : keys_) ps_[key] = 0;
  keys_.clear();
}

IdleTally::IdleTally(Profile& profile, ProcessProfile& process, const Interval& selected,
                     size_t max_kept)
    : profile_(profile),
      process_(process),
      counted_{std::max(selected.start_ps, process.history_until_ps), selected.end_ps},
      max_kept_(max_kept) {
  // A capture announces its GPUs before any event, but another tool's profile does not.
  if (process.is_imported) Start();
}

// The first part of `idle` in which the host does one thing.
[[gnu::always_inline]] inline IdleTally::Slice IdleTally::FirstSliceOf(const Interval& idle) {
  Slice slice{idle, kUnknownKey};
  const auto lasts = [&](int64_t end_ps) {
    if (end_ps <= slice.start_ps) return false;
    slice.end_ps = std::min(slice.end_ps, end_ps);
    return true;
  };
  slice.is_in_step = lasts(steps_end_ps_);
  if (spans_end_ps_ > idle.start_ps) {
    // A collection can interrupt the other two, and a loader can compile.
    for (const HostWork work :
         {HostWork::kCollectingGarbage, HostWork::kCompiling, HostWork::kLoading}) {
      if (!lasts(span_ends_ps_[static_cast<size_t>(work)])) continue;
      slice.key = static_cast<uint32_t>(work);
      return slice;
    }
  }
  Thread* thread = launcher_;
  const CallStack::Entry* scope = thread == nullptr ? nullptr : &thread->scopes.At(idle.start_ps);
  if (scope == nullptr || scope->node == kRoot) {
    thread = driver_;
    if (thread == nullptr) return slice;
    scope = &thread->scopes.At(idle.start_ps);
  }
  lasts(scope->end_ps);
  if (scope->node != kRoot) slice.key = KeyOfNode(scope->node, false);
  if (WorkOfScope(scope->node) != HostWork::kOwnCode) return slice;
  const CallStack::Entry& frame = thread->code.At(idle.start_ps);
  lasts(frame.end_ps);
  if (frame.node != kRoot) slice.key = KeyOfNode(frame.node, true);
  slice.needs_samples = frame.node == kRoot && !process_.is_imported;
  return slice;
}

[[gnu::always_inline]] inline void IdleTally::AddCodeSpan(int64_t start_ps, int64_t end_ps,
                                                          int64_t idle_ps) {
  if (!code_spans_.empty() && end_ps - code_spans_.back().start_ps <= span_ps_) {
    code_spans_.back().end_ps = end_ps;
    code_spans_.back().idle_ps += idle_ps;
    return;
  }
  code_spans_.push_back({{start_ps, end_ps}, idle_ps});
  if (code_spans_.size() > kMaxCodeSpans) WidenCodeSpans();
}

void IdleTally::WidenCodeSpans() {
  span_ps_ *= 2;
  for (const CodeSpan& old : std::exchange(code_spans_, {})) {
    AddCodeSpan(old.start_ps, old.end_ps, old.idle_ps);
  }
}

void IdleTally::ChargeUntil(int64_t now_ps) {
  const int64_t from_ps = std::exchange(idle_from_ps_, now_ps);
  if (from_ps == INT64_MIN) return;  // The stacks no longer show what came before the start.
  if (!std::exchange(is_in_gap_, true)) {
    launched_before_gap_ = latest_call_end_ps_ <= from_ps ? latest_call_ : earlier_call_;
  }
  const int64_t to_ps = std::min(now_ps, counted_.end_ps);
  for (int64_t at_ps = std::max(from_ps, counted_.start_ps); at_ps < to_ps;) {
    const Slice slice = FirstSliceOf({at_ps, to_ps});
    at_ps = slice.end_ps;
    // Field by field: copying a struct whose fields were just written stalls the processor.
    Slice& waiting = gap_[gap_size_];
    waiting.start_ps = slice.start_ps;
    waiting.end_ps = slice.end_ps;
    waiting.key = slice.key;
    waiting.is_in_step = slice.is_in_step;
    waiting.needs_samples = slice.needs_samples;
    if (++gap_size_ == gap_.size()) EndGap(/*host_was_ahead=*/false);
  }
}

void IdleTally::EndGap(bool host_was_ahead) {
  for (const Slice& slice : std::span(gap_).first(gap_size_)) {
    const uint32_t key = host_was_ahead ? static_cast<uint32_t>(HostWork::kAhead) : slice.key;
    if (key != kUnknownKey) (slice.is_in_step ? times_ : unsure_).Add(key, slice.ps());
    if (slice.needs_samples && !host_was_ahead)
      AddCodeSpan(slice.start_ps, slice.end_ps, slice.ps());
  }
  gap_size_ = 0;
}

HostWork IdleTally::FindWork(NodeId node) {
  scope_work_.resize(profile_.scopes.size());
  scope_work_[kRoot] = HostWork::kOwnCode;
  std::vector<NodeId> unknown;
  for (NodeId at = node; !scope_work_[at]; at = profile_.scopes[at].parent) unknown.push_back(at);
  for (auto at = unknown.rbegin(); at != unknown.rend(); ++at) {
    const Node& scope = profile_.scopes[*at];
    // All that an operator calls is part of it, and so is the copy by which a value is read.
    const HostWork around = *scope_work_[scope.parent];
    const auto [own, is_new] = work_of_name_.try_emplace(scope.name);
    if (is_new) own->second = WorkOfName(profile_.names[scope.name]);
    scope_work_[*at] = around == HostWork::kSynchronizing ? around : own->second.value_or(around);
  }
  return *scope_work_[node];
}

// Other threads call the GPU's runtime too, as NCCL's watchdog does, but no GPU waits for them.
void IdleTally::ConsiderLauncher(Thread& thread, const DecodedEvent& scope) {
  if (scope.Has(kCorrelationField) && absl::StrContains(profile_.names[scope.name], "Launch")) {
    launchers_.insert(&thread);
  }
  if (launchers_.contains(&thread)) launcher_ = &thread;
}

void IdleTally::AddStep(Thread& thread, const Interval& step) {
  EndGap(/*host_was_ahead=*/false);
  driver_ = &thread;
  if (!std::exchange(has_steps_, true)) {
    times_.Clear();
    unsure_.Clear();
  }
  unsure_.MoveTo(times_);
  steps_end_ps_ = std::max(steps_end_ps_, step.end_ps);
  if (step.start_ps < first_step_end_ps_) {
    first_step_end_ps_ = std::min(first_step_end_ps_, step.end_ps);  // Inner steps win over outer.
  } else if (std::exchange(first_step_end_ps_, 0) != 0) {
    times_.MoveTo(of_first_step_);
  }
}

// Without steps, a capture counts from the first GPU work to the last: see SplitWorkingGpuTime.
void IdleTally::Settle() {
  if (!std::exchange(has_gpu_work_, true) && !process_.is_imported) unsure_.Clear();
  unsure_.MoveTo(times_);
}

// Shares out the idle time in the job's own code among the stacks that samples found then.
std::vector<IdleTime> IdleTally::TimesFromSamples() {
  const int64_t id = driver_ == nullptr ? process_.pid : driver_->line->id;
  const auto thread = std::ranges::find(process_.threads, id, &ThreadTimeline::id);
  if (!process_.code_is_sampled || thread == process_.threads.end()) return {};
  Interval counted = process_.training;
  if (counted.ps() == 0) {
    counted = {INT64_MAX, 0};
    for (const GpuUse& gpu : process_.gpus) {
      counted = {std::min(counted.start_ps, gpu.active.start_ps),
                 std::max(counted.end_ps, gpu.active.end_ps)};
    }
  }
  std::map<NodeId, double> ps_by_node;
  auto first = code_spans_.begin();
  for (const SampleRow& row : thread->rows) {
    while (first != code_spans_.end() && first->end_ps <= row.start_ps) ++first;
    double ps = 0;
    for (auto span = first; span != code_spans_.end() && span->start_ps < row.end_ps; ++span) {
      const int64_t shared_ps = span->OverlapPs(std::max(row.start_ps, counted.start_ps),
                                                std::min(row.end_ps, counted.end_ps));
      ps += static_cast<double>(shared_ps) * ToNs(span->idle_ps) / ToNs(span->ps());
    }
    if (ps > 0) ps_by_node[profile_.samples.ComparedNodeOf(row.key.stack, profile_.code)] += ps;
  }
  std::vector<IdleTime> times;
  times.reserve(ps_by_node.size());
  for (const auto& [node, ps] : ps_by_node) {
    times.push_back({HostWork::kOwnCode, true, node, std::llround(ps)});
  }
  return times;
}

void JoinShortestIdleTimes(size_t max_places, std::vector<IdleTime>& times) {
  std::ranges::stable_sort(times, std::greater(), &IdleTime::ps);
  std::array<int64_t, kHostWorkCount> rest_ps{};
  for (; times.size() > max_places; times.pop_back()) {
    rest_ps[static_cast<size_t>(times.back().work)] += times.back().ps;
  }
  for (size_t i = 0; i < kHostWorkCount; ++i) {
    if (rest_ps[i] > 0) times.push_back({.work = static_cast<HostWork>(i), .ps = rest_ps[i]});
  }
}

void IdleTally::Finish() {
  if (process_.gpus.empty()) return;
  EndGap(/*host_was_ahead=*/false);
  if (!process_.first_step_is_start_up) of_first_step_.MoveTo(times_);
  if (!has_steps_ && process_.is_imported) unsure_.MoveTo(times_);
  std::vector<IdleTime> times = TimesFromSamples();
  const bool is_sampled = process_.signs.idle_code_is_sampled = !times.empty();
  for (const uint32_t key : times_.keys()) {
    IdleTime time{.ps = times_[key]};
    if (key < kWorkKeys) {
      time.work = static_cast<HostWork>(key);
    } else {
      time.node = (key - kWorkKeys) / 2;
      time.is_frame = (key - kWorkKeys) % 2 == 1;
      if (!time.is_frame) time.work = WorkOfScope(time.node);
    }
    if (!is_sampled || time.is_frame || time.work != HostWork::kOwnCode) times.push_back(time);
  }
  for (IdleTime& time : times) {
    if (time.is_frame && WaitsForGpu(profile_, time.node)) time.work = HostWork::kSynchronizing;
  }
  JoinShortestIdleTimes(max_kept_ / 2, times);
  times.shrink_to_fit();
  process_.signs.idle_times = std::move(times);
}

}  // namespace planetrace::report
