#include "tracer/torch/operators.h"

#include <utility>

#include "tracer/agent/quick_records.h"
#include "tracer/torch/observation.h"
#include "tracer/torch/shapes.h"

namespace planetrace::agent {
namespace {

struct OperatorThread {
  uint32_t start;  // The start of the tracer that the rest belongs to.
  // Autograd nodes with lower sequence numbers have been linked to their forward operators.
  int64_t first_unlinked_sequence;
  // Scopes must nest, but a record_function block around an `await` can outlive the scope around
  // it. It is then turned into a range, and a new scope may take its depth and so its handle. To
  // tell the two apart, scopes are numbered, and the thread keeps the number of the one at each
  // depth.
  uint32_t last_scope_number;
  uint32_t scope_numbers[32];
};
__thread OperatorThread operator_thread __attribute__((tls_model("initial-exec")));

std::atomic<uint32_t> operator_start;  // Numbers the tracer's starts. 0 while it is not recording.
uint32_t last_operator_start;
std::atomic<bool> records_shapes;

int64_t SequenceOf(const RecordFunction& function) {
  return FieldAt<int64_t>(&function, libtorch.sequence_at);
}

// PyTorch's own number for the thread, not the kernel's.
int64_t ThreadOf(const RecordFunction& function) {
  return FieldAt<int64_t>(&function, libtorch.thread_at);
}

// One end of the flow from a forward operator to its backward one. Both know the forward thread and
// the sequence number, so the flow's id is made of those. Bit 61 keeps it apart from the ids of
// planetrace_new_flow, which are below, and from the daemon's, which are above.
planetrace_arg AutogradFlow(uint32_t direction, uint64_t forward_thread, uint64_t sequence) {
  constexpr int kSequenceBits = 40;
  constexpr int kThreadBits = 21;
  const uint64_t id = uint64_t{1} << (kThreadBits + kSequenceBits) |
                      forward_thread % (uint64_t{1} << kThreadBits) << kSequenceBits |
                      sequence % (uint64_t{1} << kSequenceBits);
  return {nullptr, direction, 0, {.as_uint = id}};
}

// Every forward operator carries the sequence number that the thread's next autograd node will get,
// whether or not it goes on to make that node. The one that did is the first to end after the
// thread's counter has moved past the number.
bool MadeAutogradNode(int64_t sequence) {
  if (sequence < operator_thread.first_unlinked_sequence ||
      libtorch.next_sequence_number() <= sequence) {
    return false;
  }
  operator_thread.first_unlinked_sequence = sequence + 1;
  return true;
}

// Where the number of the scope at that handle's depth is kept. Null if it is too deep for that.
uint32_t* ScopeNumberAt(planetrace_handle scope) {
  const uint32_t depth = scope & kHandleDepthMask;
  return depth < std::size(operator_thread.scope_numbers) ? &operator_thread.scope_numbers[depth]
                                                          : nullptr;
}

bool IsOpenScopeOfThisThread(const Observation& observation) {
  const uint32_t* number = ScopeNumberAt(observation.handle);
  return this_thread != nullptr && this_thread->tag == (observation.handle & ~kHandleDepthMask) &&
         (number == nullptr || *number == observation.scope_number);
}

// `scope` is about to end. The scopes still open inside it go on as ranges, to keep their true
// ends.
void TurnInnerScopesIntoRanges(planetrace_handle scope) {
  const uint32_t open = this_thread->depth[static_cast<size_t>(Track::kTorch)];
  // The handles of one thread differ only in their depth, which is their lowest bits.
  for (planetrace_handle inner = (scope & ~kHandleDepthMask) + open - 1; inner > scope; --inner) {
    if (uint32_t* number = ScopeNumberAt(inner)) {
      ScopeToRange(Track::kTorch, inner, RangeHandleFor(inner, std::exchange(*number, 0)));
    }
  }
}

// The daemon has ended whatever this thread had open when the tracer last stopped or paused.
__attribute__((noinline)) void JoinOperatorStart(uint32_t start) {
  operator_thread = {.start = start, .last_scope_number = operator_thread.last_scope_number};
  ForgetOpenScopes(Track::kTorch);
  KeepSpareObservations();
}

// Begins the operator's scope or range. `shape` comes last, and is left out if it is empty.
template <typename... Arg>
__attribute__((always_inline)) inline void BeginOperator(const RecordFunction& function,
                                                         Observation& observation,
                                                         std::string_view shape,
                                                         const Arg&... args) {
  const std::string_view name = libtorch.name(&function);
  const bool is_async = FieldAt<bool>(&function, libtorch.is_async_at);
  if (!is_async) [[likely]] {
    observation.handle = shape.empty()
                             ? TryBegin(Track::kTorch, name, args...)
                             : TryBegin(Track::kTorch, name, args..., TextArg("shape", shape));
    if (observation.handle != 0) [[likely]] {
      return;
    }
  }
  const planetrace_arg all[] = {args..., TextArg("shape", shape)};
  const Args present(all, std::size(all) - shape.empty());
  if (is_async) observation.kind = Observation::Kind::kRange;
  observation.handle = is_async ? StartRange(Track::kTorch, Name::Interned(name), present)
                                : Begin(Track::kTorch, Name::Interned(name), present);
}

}  // namespace

OwnedObservation OnOperatorStart(const RecordFunction& function) {
  const uint32_t start = operator_start.load(std::memory_order_acquire);
  if (start == 0 || !Recording()) return {nullptr};
  if (operator_thread.start != start) [[unlikely]] {
    JoinOperatorStart(start);
  }
  auto* observation = new Observation;
  if (observation == nullptr) return {nullptr};
  observation->start = start;

  char buffer[2048];
  const std::string_view shape =
      records_shapes.load(std::memory_order_relaxed) ? FormatShapes(function, buffer) : "";
  const int64_t sequence = SequenceOf(function);
  // Only an operator of the backward pass names a forward thread.
  const auto forward_thread = FieldAt<int64_t>(&function, libtorch.forward_thread_at);
  if (sequence < 0) {
    BeginOperator(function, *observation, shape);
  } else if (forward_thread == 0) {
    observation->kind = Observation::Kind::kForward;
    BeginOperator(function, *observation, shape, IntArg("sequence_nr", sequence),
                  IntArg("torch_thread", ThreadOf(function)));
  } else {
    BeginOperator(function, *observation, shape, IntArg("sequence_nr", sequence),
                  IntArg("forward_thread", forward_thread),
                  AutogradFlow(PLANETRACE_ARG_FLOW_IN, forward_thread, sequence));
  }
  if (observation->kind == Observation::Kind::kRange) return {observation};
  observation->scope_number = ++operator_thread.last_scope_number;
  if (uint32_t* number = ScopeNumberAt(observation->handle)) *number = observation->scope_number;
  return {observation};
}

void OnOperatorEnd(const RecordFunction& function, Observation* observation) {
  using Kind = Observation::Kind;
  if (observation == nullptr ||
      observation->start != operator_start.load(std::memory_order_relaxed))
    return;
  const planetrace_handle handle = observation->handle;
  if (observation->kind == Kind::kRange) return EndRange(handle);
  if (!IsOpenScopeOfThisThread(*observation)) {
    return EndRange(RangeHandleFor(handle, observation->scope_number));
  }
  TurnInnerScopesIntoRanges(handle);
  if (observation->kind == Kind::kForward && MadeAutogradNode(SequenceOf(function))) {
    const planetrace_arg flow =
        AutogradFlow(PLANETRACE_ARG_FLOW_OUT, ThreadOf(function), SequenceOf(function));
    if (!TryEnd(Track::kTorch, handle, flow)) End(Track::kTorch, handle, {&flow, 1});
    return;
  }
  End(Track::kTorch, handle);
}

void StartRecordingOperators() { operator_start = ++last_operator_start; }

void StopRecordingOperators() { operator_start = 0; }

void SetRecordingShapes(bool records) { records_shapes = records; }

}  // namespace planetrace::agent
