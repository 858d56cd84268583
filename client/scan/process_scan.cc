#include "client/scan/process_scan.h"

#include "absl/strings/match.h"
#include "proto/xplane/vocabulary.h"

namespace planetrace::report {
namespace {

// Which threads drive the job shows only later, so the first few are followed in case.
constexpr size_t kThreadsFollowedInCase = 6;
constexpr size_t kMaxFollowedThreads = 16;

bool StartsEarlier(const Interval& a, const Interval& b) { return a.start_ps < b.start_ps; }

// Whether the event lies directly inside a step.
bool IsPhase(const Thread& thread, CallStack& stack, const Interval& event) {
  if (event.end_ps > thread.step_end_ps) return false;
  const CallStack::Entry& parent = stack.ParentOf(event);
  return parent.is_step || parent.start_ps < thread.step_start_ps;
}

}  // namespace

ProcessScan::ProcessScan(Profile& profile, ProcessProfile& process, SightingReader& reader,
                         Attribution& attribution, size_t max_kept)
    : profile_(profile),
      process_(process),
      reader_(reader),
      attribution_(attribution),
      max_kept_(max_kept) {}

void ProcessScan::Run(EventStream& stream) {
  uint64_t events = 0;
  Interval seen = process_.seen;
  while (const Event* event = stream.Next()) {
    if (event->start_ps >= reader_.selected().end_ps) break;
    const auto track = static_cast<size_t>(event->track->index);
    if (track >= lanes_.size()) lanes_.resize(track + 1);
    Lane& lane = lanes_[track];
    if (lane.role == Role::kUnseen) lane = Classify(*event->track, event->start_ps);
    const Sighting sighting = reader_.Read(*event);
    events += sighting.is_selected ? 1 : 0;
    if (sighting.Has(kAggregateField)) continue;  // It has no place in time.
    if (lane.role == Role::kOverhead) continue;
    seen = {std::min(seen.start_ps, sighting.start_ps), std::max(seen.end_ps, sighting.end_ps)};
    switch (lane.role) {
      case Role::kFrames:
        AddFrame(*lane.thread, sighting, sighting.name);
        break;
      case Role::kScopes:
      case Role::kImportedHost:
        AddScope(lane, sighting);
        break;
      case Role::kDevice:
        if (sighting.ps() > 0) process_.gpus[lane.gpu].has_timed_work = true;
        if (sighting.is_selected) AddDeviceEvent(lane, sighting);
        break;
      case Role::kSteps:
        if (sighting.Has(kStepField)) AddStep(*lane.thread, sighting);
        break;
      case Role::kRanges:
        if (profile_.names.TraitsOf(sighting.name).is_backend_collective) {
          AddCollective(kInBackend, sighting);
        }
        attribution_.AddRange(sighting);
        break;
      case Role::kCollectives:
        if (sighting.Has(kCollectiveSequenceField)) AddCollective(kInPlugin, sighting);
        break;
      default:
        break;
    }
  }
  process_.events = events;
  process_.seen = seen;
  attribution_.FinishProcess();
  steps_.Finish();
  training_.Finish();
  FinishCollectives();
  FinishThreads();
  process_.kernel_times = Largest(kernel_ps_);
}

ProcessScan::Lane ProcessScan::Classify(const Track& track, int64_t now_ps) {
  const bool is_device = absl::StartsWith(track.plane->name, "/device:");
  const auto on_thread = [&](Role role) { return Lane{role, &ThreadOf(track, now_ps)}; };
  switch (track.line.kind) {
    case LineKind::kPython:
      return on_thread(Role::kFrames);
    case LineKind::kScopes:
    case LineKind::kNvtx:
    case LineKind::kTorch:
    case LineKind::kCudaApi:
      return on_thread(Role::kScopes);
    case LineKind::kSteps:
      return on_thread(Role::kSteps);
    case LineKind::kRanges:
      return {is_device ? Role::kIgnored : Role::kRanges};
    case LineKind::kNccl:
      return {Role::kCollectives};
    case LineKind::kOverhead:
      return {Role::kOverhead};
    case LineKind::kStream:
      break;
    case LineKind::kImported:
      if (track.line.name == kCounterLine) return {Role::kIgnored};
      if (!is_device) return on_thread(Role::kImportedHost);
      // A device's other lines, such as "XLA Ops", retell its streams.
      if (!absl::StartsWithIgnoreCase(track.line.name, "Stream")) return {Role::kIgnored};
      break;
    default:
      return {Role::kIgnored};
  }
  const int gpu = gpu_of_plane_.try_emplace(track.plane->index, gpu_of_plane_.size()).first->second;
  process_.gpus.resize(gpu_of_plane_.size());
  process_.gpus[gpu].name = track.plane->name;
  return {.role = Role::kDevice, .gpu = gpu};
}

Thread& ProcessScan::ThreadOf(const Track& track, int64_t now_ps) {
  const auto [entry, is_new] = threads_.try_emplace(
      {track.plane->index, track.line.id},
      Thread{{profile_.scopes, reader_.selected()}, {profile_.code, reader_.selected()}});
  Thread& thread = entry->second;
  if (is_new && followed_.size() < kThreadsFollowedInCase) Follow(thread, now_ps);
  if (track.line.id == process_.pid) MarkDriver(thread, now_ps);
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
  thread.drives_job = true;
  Follow(thread, now_ps);
}

void ProcessScan::AddFrame(Thread& thread, const Sighting& frame, NameId label) {
  if (IsPhase(thread, thread.code, frame)) AddCollective(kPhase, frame);
  attribution_.AddFrame(thread, frame, label);
}

void ProcessScan::AddScope(const Lane& lane, const Sighting& scope) {
  Thread& thread = *lane.thread;
  const NameTraits& traits = profile_.names.TraitsOf(scope.name);
  const bool is_imported = lane.role == Role::kImportedHost;
  if (is_imported && traits.is_imported_frame) {
    const absl::string_view name = profile_.names[scope.name];
    return AddFrame(thread, scope, profile_.names.Intern(name.substr(1)));
  }
  // A launch can carry the metadata of the scopes around it, which is not its own.
  if (!scope.Has(kCorrelationField)) NoteLandmark(thread, scope, traits);
  attribution_.AddScope(thread, scope, /*is_op=*/!is_imported, steps_.IsInStep(scope.start_ps));
}

void ProcessScan::NoteLandmark(Thread& thread, const Sighting& scope, const NameTraits& traits) {
  if (traits.loads_batch) NoteLoaderCall(thread, scope, traits);
  if (scope.Has(kForwardThreadField)) steps_.AddSign(StepScan::kRunsBackward);
  if (scope.Has(kStepField) && scope.Has(kRootField)) {
    AddStep(thread, scope);
  } else if (traits.is_backend_collective) {
    AddCollective(kInBackend, scope);
  } else if (scope.Has(kCollectiveSequenceField) || traits.is_named_like_collective) {
    AddCollective(scope.Has(kCollectiveSequenceField) ? kInBackend : kByName, scope);
    MarkDriver(thread, scope.start_ps);
  } else if (traits.issues_collective) {
    MarkDriver(thread, scope.start_ps);
  } else if (traits.op_type == kNoName && IsPhase(thread, thread.scopes, scope)) {
    AddCollective(kPhase, scope);
  }
}

void ProcessScan::NoteLoaderCall(const Thread& thread, const Sighting& call,
                                 const NameTraits& traits) {
  // A thread that prefetches keeps nobody waiting. TensorFlow runs its op on a pool, in the step.
  const bool is_op =
      traits.op_type != kNoName && profile_.names[traits.op_type] == "IteratorGetNext";
  if (!call.is_selected || !(thread.drives_job || is_op)) return;
  process_.loader = is_op ? traits.op_type : traits.label;
  training_.AddLoaderCall(SelectedPartOf(call));
  steps_.AddSign(StepScan::kLoadsBatch);
}

void ProcessScan::AddDeviceEvent(const Lane& lane, const Sighting& event) {
  const Kind kind = event.Has(kCopyField) ? Kind::kCopy : event.device_kind;
  const NodeId node = attribution_.AddDeviceEvent(event, kind);
  if (event.ps() == 0) return;  // It could not be timed, so not even its start can be trusted.
  const Interval work = SelectedPartOf(event);
  const Attribution::Origin* launch = attribution_.LaunchOf(event);
  training_.Advance(work.start_ps);
  if (launch != nullptr ? launch->is_in_step
                        : event.Has(kStepField) && steps_.IsLatestStep(event.Int(kStepField))) {
    training_.ExtendTo(work.end_ps);
  }
  if (event.Has(kStepField)) steps_.AddDeviceWork(event.Int(kStepField), work);
  GpuUse& gpu = process_.gpus[lane.gpu];
  gpu.busy.Add(work.start_ps, work.end_ps);
  gpu.active = {std::min(gpu.active.start_ps, work.start_ps),
                std::max(gpu.active.end_ps, work.end_ps)};
  if (kind != Kind::kCopy) gpu.compute_or_communication.Add(work.start_ps, work.end_ps);
  if (kind == Kind::kCommunication) return AddCollective(kOnDevice, event, lane.gpu);
  if (kind == Kind::kCompute) {
    gpu.compute.Add(work.start_ps, work.end_ps);
    CountLaunch(event, launch);
  }
  if (node >= kernel_ps_.size()) kernel_ps_.resize(profile_.kernels.size());
  kernel_ps_[node] += event.selected_ps;
}

// Not every trace gives a graph's kernels its id, or holds its launch, but they do share that
// launch's correlation id.
void ProcessScan::CountLaunch(const Sighting& kernel, const Attribution::Origin* launch) {
  const uint64_t correlation = kernel.Has(kCorrelationField) ? kernel.Bits(kCorrelationField) : 0;
  const bool shares_launch =
      std::exchange(last_correlation_, correlation) == correlation && correlation != 0;
  const bool is_of_graph = shares_launch || (launch != nullptr && launch->is_graph) ||
                           (kernel.Has(kGraphField) && kernel.Bits(kGraphField) != 0);
  ++process_.kernels;
  if (!is_of_graph && kernel.ps() < kLaunchCostPs) ++process_.brief_launches;
}

Interval ProcessScan::SelectedPartOf(const Sighting& event) const {
  const int64_t start_ps = std::max(event.start_ps, reader_.selected().start_ps);
  return {start_ps, start_ps + event.selected_ps};
}

void ProcessScan::AddStep(Thread& thread, const Sighting& step) {
  if (!step.is_selected) return;
  MarkDriver(thread, step.start_ps);
  if (!std::exchange(has_seen_step_, true)) {
    // Start-up differs between ranks for reasons that say nothing about their steps.
    for (Thread* followed : followed_) {
      followed->scopes.KeepOwnTimes(step.start_ps);
      followed->code.KeepOwnTimes(step.start_ps);
    }
    kernel_ps_.clear();
  }
  thread.step_start_ps = step.start_ps;
  thread.step_end_ps = step.end_ps;
  steps_.AddStep(step);
}

// NCCL runs an all-to-all as sends and receives, and NCCL 2.13 and RCCL run every collective in one
// kernel. The scopes around the launch then say what it is.
NameId ProcessScan::NameOfCollective(const Sighting& event, bool is_kernel) {
  Names& names = profile_.names;
  NameId name = reader_.TextOf(event, kCollectiveField);
  if (name == kNoName) name = names.LabelOf(event.name);
  const NameTraits& own = names.TraitsOf(name);
  if (!is_kernel || !(own.is_point_to_point || own.is_generic_kernel)) return name;
  event.event->ForEachStat([&](const NamedStat& named) {
    const bool is_scope = absl::StartsWith(named.key, stat::kLevelPrefix) ||
                          named.key == "hlo_op" || named.key == stat::kHloInstruction;
    if (!is_scope || !named.value.is_text()) return;
    const NameId collective = names.TraitsOf(names.Intern(named.value.text)).collective;
    if (collective != kNoName) name = collective;
  });
  return name;
}

bool ProcessScan::NeverEnded(const Sighting& event) {
  const std::string& cut = profile_.names[reader_.TextOf(event, kCutField)];
  return event.Has(kCutField) && cut != "start" && cut != "lost end";
}

void ProcessScan::AddCollective(Source source, const Sighting& event, int gpu) {
  if (!event.is_selected) return;
  std::vector<Collective>& list = collectives_[source];
  if (list.size() == max_kept_) {
    hit_limit_ = hit_limit_ || source != kPhase;
    return;
  }
  Collective collective{{event.start_ps, event.end_ps}};
  collective.device = gpu;
  collective.name = NameOfCollective(event, source == kOnDevice);
  if (event.Has(kCommunicatorField)) {
    const NameId text = reader_.TextOf(event, kCommunicatorField);
    collective.communicator = text == kNoName ? event.Bits(kCommunicatorField) : text;
  }
  if (event.Has(kCollectiveSequenceField)) {
    collective.sequence = static_cast<int64_t>(event.Bits(kCollectiveSequenceField));
  }
  if (!event.Has(kCutField) && event.selected_ps == event.ps()) {
    list.push_back(collective);
  } else if (source != kPhase && NeverEnded(event) &&
             std::pair(event.end_ps, event.ps()) >
                 std::pair(process_.unfinished.end_ps, process_.unfinished.ps())) {
    process_.unfinished = collective;
    process_.unfinished_members =
        event.Has(kCommunicatorSizeField) ? event.Int(kCommunicatorSizeField) : 0;
  }
}

void ProcessScan::FinishCollectives() {
  std::vector<Collective>& all = process_.collectives;
  all = std::move(collectives_[collectives_[kOnDevice].empty() ? kInPlugin : kOnDevice]);
  all.insert(all.end(), collectives_[kInBackend].begin(), collectives_[kInBackend].end());
  if (all.empty()) all = std::move(collectives_[kByName]);
  if (all.empty()) process_.phases = std::move(collectives_[kPhase]);
  std::stable_sort(all.begin(), all.end(), StartsEarlier);
  all.shrink_to_fit();
}

void ProcessScan::FinishThreads() {
  const bool any_drives = std::any_of(followed_.begin(), followed_.end(),
                                      [](const Thread* thread) { return thread->drives_job; });
  if (any_drives)
    std::erase_if(followed_, [](const Thread* thread) { return !thread->drives_job; });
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
