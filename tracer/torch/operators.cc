#include "tracer/torch/operators.h"

#include <cstdlib>
#include <utility>

#include "tracer/agent/events.h"
#include "tracer/torch/shapes.h"
#include "tracer/torch/steps.h"

namespace planetrace::agent {

// PyTorch keeps it from an operator's start to its end, then deletes it as an at::ObserverContext,
// which has a virtual destructor and nothing else.
struct Observation {
  enum class Kind { kScope, kForward, kRange, kOptimizerStep };

  static void* operator new(size_t size) noexcept { return malloc(size); }
  static void operator delete(void* memory) { free(memory); }
  virtual ~Observation() = default;

  Kind kind = Kind::kScope;
  uint32_t number = 0;
  planetrace_handle handle = 0;
};

namespace {

constexpr std::string_view kOptimizerStepPrefix = "Optimizer.step#";

struct OperatorThread {
  // The sequence numbers below it have had their link.
  int64_t first_unlinked;
  // The outermost one that is open: an optimizer that wraps another is still one step.
  planetrace_handle optimizer_step;
  OptimizerId optimizer;
  // A record_function range around an `await` can end out of order. So scopes are numbered, and
  // this has the number of the latest at each depth.
  uint32_t last_number;
  uint32_t numbers[32];
};
__thread OperatorThread operator_thread __attribute__((tls_model("initial-exec")));

std::atomic<bool> records_operators;
std::atomic<bool> records_shapes;

int64_t SequenceOf(const RecordFunction& function) {
  return FieldAt<int64_t>(&function, libtorch.sequence_at);
}

int64_t ThreadOf(const RecordFunction& function) {
  return FieldAt<int64_t>(&function, libtorch.thread_at);
}

// The high bit keeps it clear of planetrace_new_flow's ids, and of the daemon's above it.
planetrace_arg Link(uint32_t direction, uint64_t forward_thread, uint64_t sequence) {
  const uint64_t id = uint64_t{1} << 61 | (forward_thread & 0x1fffff) << 40 | sequence << 24 >> 24;
  return {nullptr, direction, 0, {.as_uint = id}};
}

// Every operator carries the number that the next autograd node will get. The one that made the
// node is the first to end with the number used up.
bool MadeAutogradNode(int64_t sequence) {
  if (sequence < operator_thread.first_unlinked || libtorch.next_sequence_number() <= sequence) {
    return false;
  }
  operator_thread.first_unlinked = sequence + 1;
  return true;
}

bool IsInsideOptimizerStep(planetrace_handle scope) {
  const planetrace_handle outer = operator_thread.optimizer_step;
  return (outer & ~kHandleDepthMask) == (scope & ~kHandleDepthMask) && outer < scope;
}

// Null for a scope that is too deep to have one.
uint32_t* NumberSlotOf(planetrace_handle scope) {
  const uint32_t depth = scope & kHandleDepthMask;
  return depth < std::size(operator_thread.numbers) ? &operator_thread.numbers[depth] : nullptr;
}

// Those that are still open inside `scope` go on as ranges, and so keep their true ends.
void ReleaseScopesInside(planetrace_handle scope) {
  const uint32_t open = this_thread->depth[static_cast<size_t>(Track::kTorch)];
  for (planetrace_handle inner = (scope & ~kHandleDepthMask) + open; --inner > scope;) {
    if (uint32_t* number = NumberSlotOf(inner)) {
      ScopeToRange(Track::kTorch, inner, RangeHandleFor(inner, std::exchange(*number, 0)));
    }
  }
}

}  // namespace

OwnedObservation OnOperatorStart(const RecordFunction& function) {
  if (!records_operators.load(std::memory_order_relaxed) || !Recording()) return {nullptr};
  auto* observation = new Observation;
  if (observation == nullptr) return {nullptr};

  planetrace_arg args[4];
  size_t count = 0;
  if (const int64_t sequence = SequenceOf(function); sequence >= 0) {
    args[count++] = IntArg("sequence_nr", sequence);
    const auto forward_thread = FieldAt<int64_t>(&function, libtorch.forward_thread_at);
    if (forward_thread != 0) {
      args[count++] = IntArg("forward_thread", forward_thread);
      args[count++] = Link(PLANETRACE_ARG_FLOW_IN, forward_thread, sequence);
    } else {
      args[count++] = IntArg("torch_thread", ThreadOf(function));
      observation->kind = Observation::Kind::kForward;
    }
  }
  char buffer[2048];
  if (records_shapes.load(std::memory_order_relaxed)) {
    const std::string_view shapes = FormatShapes(function, buffer);
    if (!shapes.empty()) args[count++] = TextArg("shape", shapes);
  }

  const std::string_view name = libtorch.name(&function);
  if (FieldAt<bool>(&function, libtorch.is_async_at)) {
    observation->kind = Observation::Kind::kRange;
    observation->handle = StartRange(Name::Interned(name), {args, count});
    return {observation};
  }
  observation->handle = Begin(Track::kTorch, Name::Interned(name), {args, count});
  observation->number = ++operator_thread.last_number;
  if (uint32_t* number = NumberSlotOf(observation->handle)) *number = observation->number;
  if (FieldAt<RecordScope>(&function, libtorch.scope_at) == RecordScope::kUser &&
      name.starts_with(kOptimizerStepPrefix) && !IsInsideOptimizerStep(observation->handle)) {
    observation->kind = Observation::Kind::kOptimizerStep;
    operator_thread.optimizer_step = observation->handle;
    operator_thread.optimizer = IdentifyOptimizer(name);
  }
  return {observation};
}

void OnOperatorEnd(const RecordFunction& function, Observation* observation) {
  using Kind = Observation::Kind;
  if (observation == nullptr) return;
  if (observation->kind == Kind::kRange) return EndRange(observation->handle);
  const planetrace_handle scope = observation->handle;
  const uint32_t* number = NumberSlotOf(scope);
  if (this_thread == nullptr || this_thread->tag != (scope & ~kHandleDepthMask) ||
      (number != nullptr && *number != observation->number)) {
    return EndRange(RangeHandleFor(scope, observation->number));
  }
  ReleaseScopesInside(scope);
  if (observation->kind == Kind::kForward && MadeAutogradNode(SequenceOf(function))) {
    const planetrace_arg link =
        Link(PLANETRACE_ARG_FLOW_OUT, ThreadOf(function), SequenceOf(function));
    return End(Track::kTorch, scope, {&link, 1});
  }
  End(Track::kTorch, scope);
  if (observation->kind == Kind::kOptimizerStep) {
    operator_thread.optimizer_step = 0;
    if (records_operators && Recording()) OnOptimizerStepped(operator_thread.optimizer);
  }
}

void StartRecordingOperators(bool with_shapes) {
  PrepareToFindSteps();
  records_shapes = with_shapes;
  records_operators = true;
}

void StopRecordingOperators() { records_operators = false; }

}  // namespace planetrace::agent
