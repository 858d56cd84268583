#include "proto/scan/code_scan.h"

#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "proto/scan/profile_merge.h"
#include "proto/scan/timed_habits.h"
#include "re2/re2.h"

namespace planetrace::report {
namespace {

constexpr size_t kMaxCallsSetAside = 1 << 21;
constexpr size_t kMaxThreadNameBytes = 64;
// While a process is read, its timelines are thinned whenever they pass this.
constexpr size_t kMaxRowsHeld = 1 << 19;
constexpr size_t kMinRowsThinned = 16;

// Adds the self times of calls to the tree, or with a `sign` of -1 takes them out again.
void AddSelfTimes(const std::vector<HeldCall>& calls, int sign, Tree& code) {
  for (const auto& [node, ps] : calls) {
    code[node].self_ps += sign * ps;
    if (code[node].parent != kRoot) code[code[node].parent].self_ps -= sign * ps;
  }
}

SelfTimes ToSelfTimes(const std::map<NodeId, double>& ns_by_node) {
  SelfTimes times;
  for (const auto& [node, ns] : ns_by_node) {
    times.emplace_back(node, static_cast<int64_t>(std::min(ns * 1000, 0x1p62)));
  }
  std::stable_sort(times.begin(), times.end(),
                   [](auto& a, auto& b) { return a.second > b.second; });
  return times;
}

bool IsAwake(const StackAndState& key) {
  return key.activity == ThreadActivity::kRunning ||
         key.activity == ThreadActivity::kWaitingForCore;
}

// A sample does not show the built-in, such as Tensor.item, that a Python line has called. So this
// goes by the native frames below it.
LongCall::Wait NativeWaitOf(const Profile& profile, const ThreadSamples::Stay& stay,
                            bool uses_cuda) {
  static const LazyRE2 kWaiting = {
      "(?i)synchronize|c10d::|gloo::|nccl|_local_scalar_dense|cu(da)?Memcpy|BlockUntilReady|MPI_"};
  const SampledStacks& stacks = profile.samples;
  for (StackId at = stay.stack; stacks[at].is_native; at = stacks[at].caller) {
    if (RE2::PartialMatch(profile.names[stacks[at].name], *kWaiting)) return LongCall::Wait::kShown;
  }
  // A thread that waits for its GPU spins, on one line.
  const bool may_spin = uses_cuda && stay.is_on_one_line && !stay.is_ever_blocked;
  return may_spin ? LongCall::Wait::kPossible : LongCall::Wait::kNotShown;
}

}  // namespace

CodeScan::CodeScan(Profile& profile, const Interval& selected, bool keeps_idle_threads,
                   size_t max_kept)
    : profile_(profile),
      selected_(selected),
      keeps_idle_threads_(keeps_idle_threads),
      max_rows_(2 * max_kept) {}

StackId CodeScan::StackOf(const Event& row, uint32_t stack) {
  if (stack == 0) {
    // Without its numbers, the name is the same for all threads of a pool.
    std::string name = row.track->line.name.substr(0, kMaxThreadNameBytes);
    std::erase_if(name, absl::ascii_isdigit);
    const std::string label = absl::StrCat("(no frames", name.empty() ? "" : ": ", name, ")");
    return profile_.samples.Push(kNoStack, {FrameKind::kUnknown, label}, profile_.names);
  }
  const StackTable& table = row.source->chunk.stacks;
  std::vector<uint32_t>& known = row.source->stack_memo;
  known.resize(table.nodes.size() + 1);
  std::vector<uint32_t> missing;
  for (uint32_t at = stack; at != 0 && known[at] == kNoStack; at = table.CallerOf(at)) {
    missing.push_back(at);
  }
  for (auto at = missing.rbegin(); at != missing.rend(); ++at) {
    known[*at] =
        profile_.samples.Push(known[table.CallerOf(*at)], table.InnermostOf(*at), profile_.names);
  }
  return known[stack];
}

double CodeScan::AddSamples(Thread& thread, const Event& row) {
  const Interval time{std::max(row.start_ps, selected_.start_ps),
                      std::min(row.end_ps(), selected_.end_ps)};
  if (time.ps() <= 0) return 0;
  const std::optional<Sample> sample = ReadSample(row.source->chunk, *row.row);
  if (!sample) return 0;
  StackAndState key{StackOf(row, sample->stack), sample->activity};
  if (sample->activity == ThreadActivity::kWaitingForGil) {
    key.detail = sample->gil_holder;
  } else if (sample->activity == ThreadActivity::kBlocked && !sample->system_call.empty()) {
    key.detail = profile_.names.Intern(sample->system_call.substr(0, kMaxThreadNameBytes));
  }
  // No sampler takes more than one a microsecond, whatever a damaged session says.
  const double count =
      std::min(static_cast<double>(sample->count) *
                   (static_cast<double>(time.ps()) / static_cast<double>(row.duration_ps)),
               ToNs(time.ps()) / 1000);
  thread.samples.AddRow(profile_.samples, key, time, count, LongCall::kMinPs);
  KeepRow(thread, {time, key, static_cast<float>(ToNs(time.ps()) / std::max(count, 1e-9))});
  thread.habits.Add(row.source->chunk.stacks, *sample, time.ps() / 1000);
  return count;
}

void CodeScan::KeepRow(Thread& thread, SampleRow row) {
  std::vector<SampleRow>& rows = thread.rows;
  // Rows overlap only in a damaged session.
  if (!rows.empty()) row.start_ps = std::max(row.start_ps, rows.back().end_ps);
  if (row.ps() <= 0) return;
  sampled_threads_ += rows.empty() ? 1 : 0;
  rows.push_back(row);
  if (++rows_held_ <= kMaxRowsHeld) return;
  const size_t fair_share = std::max(kMaxRowsHeld / sampled_threads_, kMinRowsThinned);
  if (rows.size() <= fair_share) return;
  rows_held_ -= rows.size();
  ThinRows(rows, rows.size() / 2);
  rows_held_ += rows.size();
}

void CodeScan::KeepTimelines(const std::vector<Thread*>& threads, ProcessProfile& process) {
  for (Thread* thread : threads) {
    if (thread->rows.empty() && thread->long_calls.size() == 0) continue;
    process.threads.push_back({thread->line->id, thread->line->name.substr(0, kMaxThreadNameBytes),
                               thread->drives_job, std::move(thread->rows),
                               thread->long_calls.Take()});
  }
  FitTimelines(process.threads, max_rows_);
  rows_held_ = sampled_threads_ = 0;
}

void CodeScan::CompareBySamples(const std::vector<Thread*>& threads, ProcessProfile& process) {
  // The CUDA driver names the threads that it starts.
  const bool uses_cuda = !process.gpus.empty() ||
                         std::any_of(threads.begin(), threads.end(), [](const Thread* thread) {
                           return absl::StartsWith(thread->line->name, "cuda");
                         });
  const auto node_of = [&](StackId stack) {
    return profile_.samples.ComparedNodeOf(stack, profile_.code);
  };
  std::map<NodeId, double> own_ns;
  std::map<int64_t, double> waited_ns;  // For the GIL, by the thread that held it.
  double all_ns = 0;
  double all_samples = 0;
  // Only samples cover the history's part of a session, so they then speak for all of it.
  const bool prefers_samples = process.history_until_ps != 0 &&
                               std::any_of(threads.begin(), threads.end(), [](Thread* thread) {
                                 return thread->drives_job && !thread->samples.times().empty();
                               });
  const bool has_timed_calls = !process.code_times.empty() && !prefers_samples;
  if (prefers_samples) process.last_long_call = {};
  for (Thread* thread : threads) {
    if (!thread->drives_job) continue;
    for (const auto& [key, time] : thread->samples.times()) {
      all_ns += time.ns;
      all_samples += time.samples;
      if (key.activity == ThreadActivity::kWaitingForGil) waited_ns[key.detail] += time.compared_ns;
      if (!has_timed_calls) own_ns[node_of(key.stack)] += time.compared_ns;
    }
    const ThreadSamples::Stay& stay = thread->samples.last_long_stay();
    // Of two threads that stand still to the end, the main one says more.
    const int64_t end_ps = stay.end_ps + (thread->line->id == process.pid ? 1 : 0);
    if (!has_timed_calls && stay.ps() > 0 && end_ps > process.last_long_call.end_ps) {
      process.last_long_call = {stay, node_of(stay.stack), NativeWaitOf(profile_, stay, uses_cuda)};
    }
  }
  if (all_samples == 0) return;
  process.sample_period_ns = all_ns / all_samples;
  if (!has_timed_calls) {
    process.code_times = ToSelfTimes(own_ns);
    process.code_is_sampled = true;
  }

  // The wait for each holder is shared out among the functions that it ran. The entry for the root
  // tells a process that never waited from one with no samples.
  std::map<NodeId, double> holders_ns = {{kRoot, 0}};
  for (Thread* holder : threads) {
    const auto waited = waited_ns.find(holder->line->id);
    if (waited == waited_ns.end()) continue;
    double awake_ns = 0;
    for (const auto& [key, time] : holder->samples.times()) {
      awake_ns += IsAwake(key) ? time.compared_ns : 0;
    }
    for (const auto& [key, time] : holder->samples.times()) {
      if (!IsAwake(key) || time.compared_ns == 0) continue;
      holders_ns[node_of(key.stack)] += waited->second * time.compared_ns / awake_ns;
    }
  }
  process.gil_holder_times = ToSelfTimes(holders_ns);
}

void CodeScan::NameGilHolders(const std::vector<Thread*>& threads) {
  absl::flat_hash_map<int64_t, absl::string_view> names;
  for (const Thread* thread : threads) names[thread->line->id] = thread->line->name;
  for (Thread* thread : threads) {
    StackTimes& times = thread->samples.times();
    for (const auto& [raw_key, time] : std::exchange(times, {})) {
      StackAndState key = raw_key;
      if (key.activity == ThreadActivity::kWaitingForGil && key.detail != 0) {
        const absl::string_view name = names[key.detail].substr(0, kMaxThreadNameBytes);
        key.detail = profile_.names.Intern(name.empty() ? absl::StrCat("thread ", key.detail)
                                                        : std::string(name));
      }
      SampledTime& sum = times[key];
      sum = {sum.ns + time.ns, sum.timed_ns + time.timed_ns, 0, sum.samples + time.samples};
    }
  }
}

void CodeScan::Settle(const v1::Process& record, const ProcessProfile& process, Thread& thread) {
  StackTimes& samples = thread.samples.times();
  if (samples.empty() && thread.held_calls.empty()) return;
  // Another tool's profile does not reliably say which thread is the main one.
  if (!keeps_idle_threads_ && !process.is_imported) {
    analysis::ObservedThread& observed =
        observed_.emplace_back(analysis::ObserveThread(record, process_count_, *thread.line));
    observed.drives_job = observed.drives_job || thread.takes_part;
    observed.habits = samples.empty() ? HabitsOfTimedCalls(profile_, thread.held_calls)
                                      : std::move(thread.habits);
    if (thread.holds_calls && observed.MayIdle() &&
        calls_set_aside_ + thread.held_calls.size() <= kMaxCallsSetAside) {
      calls_set_aside_ += thread.held_calls.size();
      AddSelfTimes(thread.held_calls, -1, profile_.code);
      set_aside_.push_back(
          {observed_.size() - 1, process.rank, std::move(samples), std::move(thread.held_calls)});
      return;
    }
  }
  for (const auto& [node, ps] : thread.held_calls) profile_.code.AddCall(node, ps);
  profile_.samples.Add(samples, profile_.code);
}

void CodeScan::EndProcess(const v1::Process& record, ProcessProfile& process,
                          const std::vector<Thread*>& threads) {
  for (Thread* thread : threads) thread->samples.Finish(process.history_until_ps != 0);
  CompareBySamples(threads, process);
  KeepTimelines(threads, process);
  NameGilHolders(threads);
  for (Thread* thread : threads) Settle(record, process, *thread);
  profile_.code.Flush();
  ++process_count_;
}

void CodeScan::EndRank(int rank) {
  profile_.code_ranks.Charge(rank, profile_.code, profile_.samples);
}

void CodeScan::Merge(CodeScan& later, const Renumbering& to) {
  // The calls of a node that a full tree had no room for are part of its parent's time.
  const auto is_lost = [&](const HeldCall& call) {
    return to.code(call.node) == to.code(later.profile_.code[call.node].parent);
  };
  std::vector<SetAside> without_room;
  for (SetAside& entry : later.set_aside_) {
    entry.thread += observed_.size();
    entry.samples = Renumbered(to, entry.samples);
    std::erase_if(entry.calls, is_lost);
    for (HeldCall& call : entry.calls) call.node = to.code(call.node);
    const bool has_room = calls_set_aside_ + entry.calls.size() <= kMaxCallsSetAside;
    if (has_room) calls_set_aside_ += entry.calls.size();
    (has_room ? set_aside_ : without_room).push_back(std::move(entry));
  }
  CountAfterAll(without_room);
  for (analysis::ObservedThread& thread : later.observed_) {
    thread.process += process_count_;
    observed_.push_back(std::move(thread));
  }
  process_count_ += later.process_count_;
}

void CodeScan::Finish() {
  const std::vector<bool> is_idle = analysis::FindIdleThreads(observed_);
  const auto idles = [&](const SetAside& entry) { return is_idle[entry.thread]; };
  // If there is no work at all, the waiting is what there is to see.
  if (profile_.HasStacks() || !std::all_of(set_aside_.begin(), set_aside_.end(), idles)) {
    profile_.idle_threads = std::erase_if(set_aside_, idles);
  }
  CountAfterAll(set_aside_);
}

void CodeScan::CountAfterAll(std::span<const SetAside> threads) {
  for (size_t i = 0; i < threads.size(); ++i) {
    const SetAside& entry = threads[i];
    AddSelfTimes(entry.calls, 1, profile_.code);
    for (const auto& [node, ps] : entry.calls) profile_.code.AddCall(node, ps);
    profile_.samples.Add(entry.samples, profile_.code);
    if (i + 1 == threads.size() || threads[i + 1].rank != entry.rank) EndRank(entry.rank);
  }
  profile_.code.Flush();
}

}  // namespace planetrace::report
