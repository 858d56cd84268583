#include "proto/scan/attribution.h"

#include "absl/strings/match.h"
#include "proto/xplane/vocabulary.h"

namespace planetrace::report {
namespace {

constexpr size_t kMaxUnlaunched = 4096;
// A thread that makes more calls than this is taken to be at work.
constexpr size_t kMaxHeldCallsOfThread = 1 << 16;
constexpr size_t kMaxHeldCallsOfProcess = 1 << 20;
constexpr size_t kMaxLongCallsOfProcess = 1 << 19;

// Each thread numbers its ops from zero, so the threads' keys are set far apart from each other.
uint64_t AutogradKey(uint64_t thread, uint64_t sequence) {
  return sequence + thread * 0x9e3779b97f4a7c15;
}

[[gnu::always_inline]] inline NodeId EnterChild(Tree& tree, NodeId parent, NameId name,
                                                const DecodedEvent& event,
                                                Kind kind = Kind::kPlain) {
  const NodeId node = tree.Child(parent, name, kind);
  if (event.is_selected && node != parent) tree.AddCall(node, event.selected_ps);
  return node;
}

[[gnu::always_inline]] inline NodeId AddLeafTime(Tree& tree, NameId name, Kind kind, int64_t ps) {
  const NodeId node = tree.Child(kRoot, name, kind);
  tree.AddCall(node, ps);
  tree[node].self_ps += ps;
  return node;
}

}  // namespace

Attribution::Attribution(Profile& profile, EventDecoder& decoder)
    : profile_(profile),
      decoder_(decoder),
      no_op_(profile.names.Intern("(no op)")),
      no_scope_(profile.names.Intern("(no scope)")),
      no_frame_(profile.names.Intern("(no Python frame)")) {}

void Attribution::AddFrame(Thread& thread, const DecodedEvent& frame, NameId label) {
  const CallStack::Entry& caller = thread.code.CallerOf(frame);
  DecodedEvent call = frame;
  // PyTorch's profiler misses the return of some calls, and leaves them open until its trace ends.
  if (call.end_ps > caller.end_ps) {
    call.end_ps = caller.end_ps;
    call.selected_ps = decoder_.selected().OverlapPs(call.start_ps, call.end_ps);
    call.is_selected = call.end_ps > decoder_.selected().start_ps;
  }
  const NodeId node = profile_.code.Child(caller.node, profile_.names.LabelOf(label));
  if (call.is_selected && node != caller.node) {
    if (thread.holds_calls) {
      HoldCall(thread, {node, call.selected_ps});
    } else {
      profile_.code.AddCall(node, call.selected_ps);
    }
  }
  if (thread.long_calls.Wants(call.selected_ps) && node != caller.node) [[unlikely]] {
    KeepLongCall(thread,
                 {decoder_.SelectedPartOf(call), node, false, profile_.code[node].self_ps == 0});
  }
  if (caller.node == kRoot) thread.samples.AddTimedCall(call);
  thread.code.Push({{call.start_ps, call.end_ps}, node}, call.selected_ps);
  if (call.selected_ps >= LongCall::kMinPs) {
    thread.last_long_call = {{std::max(call.start_ps, decoder_.selected().start_ps),
                              std::min(call.end_ps, decoder_.selected().end_ps)},
                             node};
  }
}

void Attribution::KeepLongCall(Thread& thread, const TimedCall& call) {
  if (long_call_count_ >= kMaxLongCallsOfProcess) return;
  long_call_count_ -= thread.long_calls.size();
  thread.long_calls.Add(call);
  long_call_count_ += thread.long_calls.size();
}

void Attribution::HoldCall(Thread& thread, const HeldCall& call) {
  thread.held_calls.push_back(call);
  if (++held_count_ > kMaxHeldCallsOfProcess || thread.held_calls.size() > kMaxHeldCallsOfThread) {
    ReleaseCalls(thread);
  }
}

void Attribution::ReleaseCalls(Thread& thread) {
  thread.holds_calls = false;
  held_count_ -= thread.held_calls.size();
  for (const auto& [node, ps] : std::exchange(thread.held_calls, {}))
    profile_.code.AddCall(node, ps);
}

void Attribution::AddScope(Thread& thread, const DecodedEvent& scope, const NameTraits& traits,
                           bool is_op, bool is_in_step) {
  // Push may move the entry.
  const CallStack::Entry& around = thread.scopes.ParentOf(scope);
  const Origin parent{.scope = around.node, .op = around.op};
  NodeId node = parent.scope;
  if (traits.path.empty()) node = EnterChild(profile_.scopes, node, traits.label, scope);
  for (const NameId part : traits.path) node = EnterChild(profile_.scopes, node, part, scope);

  NameId type = traits.op_type;
  if (type == kNoName && is_op) type = traits.label;
  // XLA puts a kernel's stats on its launch too.
  if (type == kNoName && scope.Has(kHloOpField) && !scope.Has(kCorrelationField)) {
    type = profile_.names.HloTypeOf(scope.name);
  }
  const NodeId op =
      type == kNoName ? parent.op : EnterChild(profile_.ops, kRoot, type, scope, Kind::kHost);
  const bool is_step = scope.Has(kStepField) && scope.Has(kRootField);
  if (thread.long_calls.Wants(scope.selected_ps) && traits.op_type == kNoName && !is_step &&
      !scope.Has(kCorrelationField) && node != parent.scope) [[unlikely]] {
    KeepLongCall(thread,
                 {decoder_.SelectedPartOf(scope), node, true, profile_.scopes[node].self_ps == 0});
  }
  thread.scopes.Push({{scope.start_ps, scope.end_ps}, node, op, is_step}, scope.selected_ps);
  if (type != kNoName) {
    const int64_t taken_ps = thread.scopes.EnterOperator(scope.selected_ps);
    profile_.ops[op].self_ps += scope.selected_ps;
    if (parent.op != kRoot) profile_.ops[parent.op].self_ps -= taken_ps;
  }

  if (scope.Has(kSequenceField)) LinkAutograd(thread, scope);
  if (scope.Has(kCorrelationField)) {
    if (thread.holds_calls) ReleaseCalls(thread);  // A thread that launches GPU work is not idle.
    const NodeId frame = thread.code.At(scope.start_ps).node;
    const uint64_t correlation = scope.Bits(kCorrelationField);
    // A runtime call and the driver call inside it share their id.
    if (launches_.Find(correlation) != nullptr) return;
    Origin& launch = launches_.Put(correlation);
    launch = {parent.scope, frame, parent.op, traits.launches_graph, is_in_step};
    if (!unlaunched_.empty()) ChargeEarlyWork(correlation, launch);
  }
}

// Remembers the Python frame of a forward op, and charges a backward op with the same sequence
// number to that frame. An op that records no gradient shows the number that the next one will use,
// so of the forward ops that share a number, the last one counts.
void Attribution::LinkAutograd(Thread& thread, const DecodedEvent& op) {
  const uint64_t sequence = op.Bits(kSequenceField);
  const uint64_t forward_thread = op.Has(kForwardThreadField) ? op.Bits(kForwardThreadField) : 0;
  if (forward_thread == 0) {
    const uint64_t own_thread = op.Has(kTorchThreadField) ? op.Bits(kTorchThreadField) : 0;
    forward_ops_.Put(AutogradKey(own_thread, sequence)) = thread.code.At(op.start_ps).node;
    return;
  }
  const NodeId* forward = forward_ops_.Find(AutogradKey(forward_thread, sequence));
  // PyTorch's own traces do not number the thread of a forward op.
  if (forward == nullptr) forward = forward_ops_.Find(AutogradKey(0, sequence));
  if (forward == nullptr || *forward == kRoot) return;

  Tree& code = profile_.code;
  const Node& frame = code[*forward];
  const NodeId gradient = code.Child(frame.parent, frame.name, Kind::kGradient);
  // The engine's wrapper and the function inside it carry the same number.
  const NodeId parent = thread.code.ParentOf(op).node;
  if (parent == gradient) return;
  if (parent == kRoot) thread.samples.AddTimedCall(op);
  if (thread.holds_calls) ReleaseCalls(thread);
  if (op.is_selected) code.AddCall(gradient, op.selected_ps);
  thread.code.Push({{op.start_ps, op.end_ps}, gradient}, op.selected_ps);
}

void Attribution::AddRange(const DecodedEvent& range) {
  if (!range.is_selected) return;
  AddLeafTime(profile_.scopes, profile_.names.LabelOf(range.name), Kind::kPlain, range.selected_ps);
  const NameId type = profile_.names.TraitsOf(range.name).op_type;
  if (type != kNoName) AddLeafTime(profile_.ops, type, Kind::kHost, range.selected_ps);
}

void Attribution::ChargeEarlyWork(uint64_t correlation, const Origin& launch) {
  const auto early = unlaunched_.find(correlation);
  if (early == unlaunched_.end()) return;
  for (const DeviceWork& work : early->second) Charge(work, launch);
  unlaunched_count_ -= early->second.size();
  unlaunched_.erase(early);
}

NodeId Attribution::AddDeviceEvent(const DecodedEvent& event, const Origin* launch,
                                   bool is_imported) {
  // A captured kernel's stats only repeat the operator around its launch, and are slower to read.
  const bool has_op = launch != nullptr && launch->op != kRoot && !is_imported;
  DeviceWork work = has_op ? DeviceWork{.ps = event.selected_ps} : Describe(event, is_imported);
  if (launch != nullptr) {
    Charge(work, *launch);
  } else {
    work.levels = ScopeOfLevels(event);
    const bool has_id = event.Has(kCorrelationField);
    unlaunched_[has_id ? event.Bits(kCorrelationField) : UINT64_MAX].push_back(work);
    if (++unlaunched_count_ > kMaxUnlaunched) ChargeUnlaunched();
  }
  return AddLeafTime(profile_.kernels, event.name, NodeKindOf(event.device_kind()),
                     event.selected_ps);
}

Attribution::DeviceWork Attribution::Describe(const DecodedEvent& event, bool is_imported) {
  Names& names = profile_.names;
  const NameId tf_op = decoder_.TextOf(event, kTfOpField);
  DeviceWork work{.ps = event.selected_ps, .op_type = names.TraitsOf(tf_op).op_type};
  if (event.device_kind() == DeviceWorkKind::kCopy) work.copy_name = event.name;
  if (!is_imported) return work;
  if (work.op_type != kNoName) {
    work.op_name = tf_op;
  } else if (const NameId hlo_op = decoder_.TextOf(event, kHloOpField); hlo_op != kNoName) {
    const NameId name = decoder_.TextOf(event, kXlaNameField);
    const std::vector<NameId>& parts = names.PartsOf(name);
    work.op_type = parts.size() > 1 ? parts.back() : names.HloTypeOf(hlo_op);
    work.xla_name = parts.size() > 1 ? name : work.op_type;
  }
  return work;
}

NodeId Attribution::ScopeOfLevels(const DecodedEvent& event) {
  NodeId node = kRoot;
  event.ForEachStat([&](const NamedStat& named) {
    if (!named.value.is_text() || !absl::StartsWith(named.key, stat::kLevelPrefix)) return;
    const NameTraits& traits = profile_.names.TraitsOf(profile_.names.Intern(named.value.text));
    if (traits.path.empty()) node = profile_.scopes.Child(node, traits.label);
    for (const NameId part : traits.path) node = profile_.scopes.Child(node, part);
  });
  return node;
}

void Attribution::Charge(const DeviceWork& work, const Origin& launch) {
  Tree& scopes = profile_.scopes;
  NodeId scope = launch.scope == kRoot ? work.levels : launch.scope;
  if (work.xla_name != kNoName) {
    for (const NameId part : profile_.names.PartsOf(work.xla_name)) {
      scope = scopes.Child(scope, part);
    }
  } else if (work.op_name != kNoName && launch.op == kRoot && work.levels == kRoot) {
    const NameTraits& traits = profile_.names.TraitsOf(work.op_name);
    if (traits.path.empty()) scope = scopes.Child(scope, traits.label);
    for (const NameId part : traits.path) scope = scopes.Child(scope, part);
  }
  scopes[scope == kRoot ? scopes.Child(kRoot, no_scope_) : scope].device_ps += work.ps;

  Tree& code = profile_.code;
  code[launch.code == kRoot ? code.Child(kRoot, no_frame_) : launch.code].device_ps += work.ps;

  const bool names_its_op = work.op_name != kNoName || work.xla_name != kNoName;
  NameId type = names_its_op || launch.op == kRoot ? work.op_type : profile_.ops[launch.op].name;
  if (type == kNoName) type = work.copy_name == kNoName ? no_op_ : work.copy_name;
  AddLeafTime(profile_.ops, type, Kind::kDevice, work.ps);
}

void Attribution::ChargeUnlaunched() {
  // The order of a hash map differs from run to run, and the order of new nodes must not.
  std::vector<uint64_t> correlations;
  correlations.reserve(unlaunched_.size());
  for (const auto& [correlation, works] : unlaunched_) correlations.push_back(correlation);
  std::ranges::sort(correlations);
  for (const uint64_t correlation : correlations) {
    for (const DeviceWork& work : unlaunched_[correlation]) Charge(work, {});
  }
  unlaunched_.clear();
  unlaunched_count_ = 0;
}

void Attribution::FinishProcess() {
  ChargeUnlaunched();
  held_count_ = long_call_count_ = 0;
  launches_.Clear();
  forward_ops_.Clear();
  for (Tree* tree : profile_.trees()) tree->Flush();
}

}  // namespace planetrace::report
