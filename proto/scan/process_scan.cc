#include "proto/scan/process_scan.h"

#include "absl/strings/match.h"
#include "proto/analysis/scope_role.h"
#include "proto/scan/call_folding.h"
#include "proto/xplane/vocabulary.h"

namespace planetrace::report {
namespace {

using analysis::LineRole;
using analysis::ScopeRole;

// A rank is compared with its peers by the self times of the threads that drive the job. Keeping
// those is called following a thread. Which threads drive the job shows only later, so the first
// few are followed in case they do.
constexpr size_t kThreadsFollowedInCase = 6;
constexpr size_t kMaxFollowedThreads = 16;

// A stream opens chunks by their first event, so one that holds a long scope is read long before
// its other events are due. This leaves room for the steps of several such chunks.
constexpr size_t kMaxPendingSteps = 1 << 19;

// Whether the event lies directly inside a step.
bool IsPhase(const Thread& thread, CallStack& stack, const Interval& event) {
  if (event.end_ps > thread.step_end_ps) return false;
  const CallStack::Entry& parent = stack.ParentOf(event);
  return parent.is_step || parent.start_ps < thread.step_start_ps;
}

// The CUDA driver names the threads that it starts, and a history has the counters of the cards
// that a process holds.
bool ShowsGpu(const Chunk& chunk) {
  const auto is_of_card = [](const EventType& type) { return absl::StartsWith(type.name, "GPU "); };
  return std::ranges::any_of(chunk.runs, [&](const Run& run) {
    return run.line.kind == LineKind::kNccl || absl::StartsWith(run.line.name, "cuda") ||
           (run.line.kind == LineKind::kCounters && std::ranges::any_of(chunk.types, is_of_card));
  });
}

}  // namespace

ProcessScan::ProcessScan(Profile& profile, ProcessProfile& process, EventDecoder& decoder,
                         Attribution& attribution, CodeScan& code, size_t max_kept,
                         bool keeps_latest)
    : profile_(profile),
      process_(process),
      decoder_(decoder),
      attribution_(attribution),
      code_(code),
      max_kept_(max_kept),
      keeps_latest_(keeps_latest) {}

void ProcessScan::Run(const v1::Process& record, EventStream& stream) {
  analysis::ProcessAnalysis analysis({.time_base = stream.time_base(),
                                      .main_thread = process_.pid,
                                      .selected = decoder_.selected(),
                                      .max_kept = keeps_latest_ ? kMaxKeptPerProcess : max_kept_,
                                      .max_collectives = kMaxKeptPerProcess,
                                      .keeps_latest_collectives = keeps_latest_,
                                      .max_pending_steps = kMaxPendingSteps},
                                     profile_.names, profile_.step_budget);
  stream.OnChunk([&](const LoadedChunk& loaded) {
    analysis.AddChunk(loaded.chunk);
    process_.shows_gpu = process_.shows_gpu || ShowsGpu(loaded.chunk);
    if (!analysis::IsDevicePlaneName(loaded.chunk.plane_name)) return;
    idle_.Start();
    memory_.AddCard(loaded.chunk);
  });
  ReadEvents(stream);
  stream.OnChunk(nullptr);
  attribution_.FinishProcess();

  static_cast<analysis::ProcessSummary&>(process_) = analysis.Finish();
  for (const Step& step : process_.steps) profile_.step_times.Add(step.ps(), profile_.step_budget);
  if (process_.collectives.empty()) process_.phases = std::move(phases_);
  training_.Finish();
  own_cost_.Finish(record, process_);
  for (GpuUse& gpu : process_.gpus) gpu.overlaps.Finish();
  FinishThreads();
  std::vector<Thread*> threads;
  threads.reserve(threads_.size());
  for (auto& [key, thread] : threads_) {
    threads.push_back(&thread);
    if (const auto& stay = thread.samples.last_stay();
        key.second == process_.pid && stay.ps() > 0) {
      process_.last_stack = stay.stack;
      process_.last_sample_ps = stay.end_ps;
    }
  }
  code_.EndProcess(record, process_, threads);
  process_.kernel_times = Largest(devices_.TakeKernelTimes());
  compilations_.Finish();
  process_.signs.memory = memory_.Finish();
  idle_.Finish();
  if (keeps_latest_) KeepLatest(max_kept_, process_);
  FoldCollectives(profile_, max_kept_, process_);
}

void ProcessScan::ReadEvents(EventStream& stream) {
  uint64_t events = 0;
  double samples = 0;
  Interval seen = process_.seen;
  while (const Event* next = stream.Next()) {
    if (next->start_ps >= decoder_.selected().end_ps) break;
    const auto index = static_cast<size_t>(next->track->index);
    if (index >= tracks_.size()) tracks_.resize(index + 1);
    TrackState& track = tracks_[index];
    if (!track.is_known) track = Classify(*next->track, next->start_ps);
    if (track.kind == LineKind::kSamples) [[unlikely]] {
      samples += code_.AddSamples(*track.thread, *next);
      seen = {std::min(seen.start_ps, next->start_ps), std::max(seen.end_ps, next->end_ps())};
      continue;
    }
    if (track.kind == LineKind::kFaults) [[unlikely]] {
      profile_.faults.Add(*next);
      continue;
    }
    Interval time{next->start_ps, next->end_ps()};
    // Tracers start a little before the history's part ends, and the calls that are open then seem
    // to begin with the window. Neither may pass for a record of that part.
    if (time.start_ps < process_.history_until_ps && process_.history_until_ps != 0 &&
        (track.role == LineRole::kFrames || track.role == LineRole::kDevice)) [[unlikely]] {
      time.start_ps = process_.history_until_ps;
      if (time.start_ps >= std::min(time.end_ps, decoder_.selected().end_ps)) continue;
    }
    const DecodedEvent event =
        decoder_.Decode(next->source->chunk, *next->source, *next->row, time);
    events += event.is_selected ? 1 : 0;
    if (event.Has(kAggregateField) || track.role == LineRole::kOverhead) continue;
    // A queued collective that stays open is no sign that the process is still doing anything.
    const int64_t end_ps = track.role == LineRole::kCollectives ? event.start_ps : event.end_ps;
    seen = {std::min(seen.start_ps, event.start_ps), std::max(seen.end_ps, end_ps)};
    if (track.thread != nullptr)
      own_cost_.Add(track.kind, track.thread->drives_job, event.start_ps);
    idle_.Advance(event.start_ps);
    switch (track.role) {
      case LineRole::kFrames:
        AddFrame(*track.thread, event, event.name);
        break;
      case LineRole::kScopes:
      case LineRole::kImportedHost:
        AddScope(track, event);
        break;
      case LineRole::kDevice:
        if (event.ps() > 0) process_.gpus[track.gpu].has_timed_work = true;
        if (event.is_selected) {
          devices_.Add(event, process_.gpus[track.gpu], track.kind == LineKind::kImported);
        }
        break;
      case LineRole::kSteps:
        if (event.Has(kStepField)) AddStep(track, event);
        break;
      case LineRole::kPhases:
        if (profile_.names[event.name] == kLoadingPhase) AddLoadingPhase(*track.thread, event);
        // Where no collectives show, the ranks may be seen to wait for each other in this phase.
        if (profile_.names[event.name] == kBackwardPhase) AddPhase(event);
        break;
      case LineRole::kPauses:
        AddPause(event);
        break;
      case LineRole::kRanges:
        attribution_.AddRange(event);
        break;
      default:
        if (track.kind == LineKind::kCounters) memory_.AddCounter(*next);
        break;
    }
  }
  idle_.Advance(seen.end_ps);
  process_.events = events;
  process_.samples = std::llround(samples);
  process_.seen = seen;
}

ProcessScan::TrackState ProcessScan::Classify(const Track& track, int64_t now_ps) {
  const LineRole role = analysis::RoleOfLine(track.plane->name, track.line);
  TrackState state{.is_known = true, .role = role, .kind = track.line.kind};
  if (state.kind == LineKind::kCollectives || state.kind == LineKind::kNccl) {
    ThreadOf(track, now_ps).takes_part = true;
  } else if (role == LineRole::kDevice) {
    state.gpu = gpu_of_plane_.try_emplace(track.plane->index, gpu_of_plane_.size()).first->second;
    process_.gpus.resize(gpu_of_plane_.size());
    process_.gpus[state.gpu].name = track.plane->name;
  } else if (role == LineRole::kFrames || role == LineRole::kScopes ||
             role == LineRole::kImportedHost || role == LineRole::kSteps ||
             role == LineRole::kPhases || state.kind == LineKind::kSamples) {
    state.thread = &ThreadOf(track, now_ps);
  }
  return state;
}

Thread& ProcessScan::ThreadOf(const Track& track, int64_t now_ps) {
  const auto [entry, is_new] = threads_.try_emplace(
      {track.plane->index, track.line.id},
      Thread{{profile_.scopes, decoder_.selected()}, {profile_.code, decoder_.selected()}});
  Thread& thread = entry->second;
  if (is_new || thread.line->name.empty()) thread.line = &track.line;
  // Every thread has samples, so they are no sign that it may drive the job.
  if (track.line.kind != LineKind::kSamples && followed_.size() < kThreadsFollowedInCase) {
    Follow(thread, now_ps);
  }
  idle_.AddThread(thread, /*is_main=*/track.line.id == process_.pid);
  if (track.line.id == process_.pid) {
    thread.drives_job = true;
    Follow(thread, now_ps);
  }
  return thread;
}

void ProcessScan::Follow(Thread& thread, int64_t now_ps) {
  if (thread.is_followed || followed_.size() == kMaxFollowedThreads) return;
  thread.is_followed = true;
  thread.scopes.KeepOwnTimes(now_ps);
  thread.code.KeepOwnTimes(now_ps);
  followed_.push_back(&thread);
}

void ProcessScan::MarkDriver(Thread& thread, int64_t now_ps) {
  thread.drives_job = thread.takes_part = true;
  Follow(thread, now_ps);
}

void ProcessScan::AddFrame(Thread& thread, const DecodedEvent& frame, NameId label) {
  if (IsPhase(thread, thread.code, frame)) AddPhase(frame);
  attribution_.AddFrame(thread, frame, label);
}

inline void ProcessScan::AddScope(const TrackState& track, const DecodedEvent& scope) {
  const NameTraits& traits = profile_.names.TraitsOf(scope.name);
  const bool is_imported = track.role == LineRole::kImportedHost;
  if (is_imported && traits.is_imported_frame) {
    const absl::string_view name = profile_.names[scope.name];
    return AddFrame(*track.thread, scope, profile_.names.Intern(name.substr(1)));
  }
  if (!analysis::IsLaunch(scope)) TrackProgress(track, scope, traits);
  idle_.AddScope(*track.thread, scope);
  attribution_.AddScope(*track.thread, scope, traits, /*is_op=*/!is_imported,
                        training_.IsInStep(scope.start_ps));
}

// Notes what the scope says about the training loop, and about which threads drive it.
inline void ProcessScan::TrackProgress(const TrackState& track, const DecodedEvent& scope,
                                       const NameTraits& traits) {
  Thread& thread = *track.thread;
  if (traits.loads_batch) AddLoaderCall(thread, scope, traits);
  if (compilations_.MayBeCompilation(scope) &&
      compilations_.AddScope(scope, thread.scopes.ParentOf(scope).node)) [[unlikely]] {
    idle_.AddSpan(HostWork::kCompiling, scope.end_ps);
  }
  const ScopeRole role = analysis::RoleOfScope(scope, traits);
  if (role == ScopeRole::kStep) return AddStep(track, scope);
  if (role == ScopeRole::kBackendCollective) return;  // Its thread is the backend's own.
  if (role != ScopeRole::kPlain || traits.issues_collective) {
    MarkDriver(thread, scope.start_ps);
  } else if (traits.op_type == kNoName && IsPhase(thread, thread.scopes, scope)) {
    AddPhase(scope);
  }
}

void ProcessScan::AddLoaderCall(const Thread& thread, const DecodedEvent& call,
                                const NameTraits& traits) {
  // A thread that prefetches keeps nobody waiting. TensorFlow runs its op on a pool, in the step.
  if (!call.is_selected || !(thread.drives_job || traits.is_loader_op)) return;
  process_.loader = traits.is_loader_op ? traits.op_type : traits.label;
  training_.AddLoaderCall(decoder_.SelectedPartOf(call));
  idle_.AddSpan(HostWork::kLoading, call.end_ps);
}

void ProcessScan::AddLoadingPhase(const Thread& thread, const DecodedEvent& phase) {
  if (!phase.is_selected || !thread.drives_job) return;
  // PyTorch's own range, which --torch records, names the kind of loader too.
  if (process_.loader == kNoName) process_.loader = profile_.names.Intern("DataLoader");
  training_.AddLoaderCall(decoder_.SelectedPartOf(phase));
  idle_.AddSpan(HostWork::kLoading, phase.end_ps);
}

void ProcessScan::AddPause(const DecodedEvent& pause) {
  const std::string& name = profile_.names[pause.name];
  if (name == kGarbageCollection) idle_.AddSpan(HostWork::kCollectingGarbage, pause.end_ps);
  if (name != kCompilation) return;
  idle_.AddSpan(HostWork::kCompiling, pause.end_ps);
  compilations_.AddPause(pause);
}

void ProcessScan::AddStep(const TrackState& track, const DecodedEvent& step) {
  if (!step.is_selected) return;
  Thread& thread = *track.thread;
  MarkDriver(thread, step.start_ps);
  if (!std::exchange(has_seen_step_, true)) {
    // Start-up differs between ranks for reasons that say nothing about their steps.
    for (Thread* followed : followed_) {
      followed->scopes.KeepOwnTimes(step.start_ps);
      followed->code.KeepOwnTimes(step.start_ps);
    }
    for (auto& [key, other] : threads_) other.samples.CompareFrom(step.start_ps);
  }
  thread.step_start_ps = step.start_ps;
  thread.step_end_ps = step.end_ps;
  const analysis::StepMarker marker = analysis::ReadStepMarker(decoder_, step, track.kind);
  training_.AddStep(marker, decoder_.SelectedPartOf(step));
  if (marker.is_shutdown) return;
  idle_.AddStep(thread, step);
  devices_.AddStep(step);
}

void ProcessScan::AddPhase(const DecodedEvent& event) {
  const bool is_whole =
      event.is_selected && !event.Has(kCutField) && event.selected_ps == event.ps();
  if (is_whole && phases_.size() < (keeps_latest_ ? kMaxKeptPerProcess : max_kept_)) {
    phases_.push_back(analysis::ReadCollective(decoder_, event));
  }
}

void ProcessScan::FinishThreads() {
  const bool any_drives = std::any_of(followed_.begin(), followed_.end(),
                                      [](const Thread* thread) { return thread->drives_job; });
  if (any_drives) {
    std::erase_if(followed_, [](const Thread* thread) { return !thread->drives_job; });
  }
  process_.code_times = TimesOfFollowed(&Thread::code);
  process_.scope_times = TimesOfFollowed(&Thread::scopes);
  for (const Thread* thread : followed_) {
    if (thread->last_long_call.end_ps > process_.last_long_call.end_ps) {
      process_.last_long_call = thread->last_long_call;
    }
  }
}

SelfTimes ProcessScan::Largest(const std::vector<int64_t>& ps_by_node) const {
  SelfTimes times;
  for (NodeId node = kRoot + 1; node < ps_by_node.size(); ++node) {
    if (ps_by_node[node] > 0) times.emplace_back(node, ps_by_node[node]);
  }
  std::sort(times.begin(), times.end(), [](auto& a, auto& b) { return a.second > b.second; });
  times.resize(std::min(times.size(), max_kept_ / 2));
  times.shrink_to_fit();
  return times;
}

SelfTimes ProcessScan::TimesOfFollowed(CallStack Thread::*stack) const {
  std::vector<int64_t> sums;
  for (const Thread* thread : followed_) {
    const std::vector<int64_t>& own = (thread->*stack).own_ps();
    sums.resize(std::max(sums.size(), own.size()));
    for (size_t node = 0; node < own.size(); ++node) sums[node] += own[node];
  }
  return Largest(sums);
}

}  // namespace planetrace::report
