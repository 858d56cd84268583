#include "tracer/torch/torch_tracer.h"

#include "tracer/agent/events.h"
#include "tracer/agent/gate.h"
#include "tracer/agent/libraries.h"
#include "tracer/agent/lifecycle.h"
#include "tracer/agent/threads.h"
#include "tracer/torch/operators.h"

// glibc's side of a thread_local's destructor.
extern "C" int __cxa_thread_atexit_impl(void (*destroy)(void*), void* object, void* library);

namespace planetrace::agent {
namespace {

constexpr int64_t kTorchPatienceMs = 200;
constexpr char kSupportedTorches[] = "PyTorch 2.1 to 2.16";

constexpr uint32_t kShapesOption = 1;

enum class TorchSupport { kUnknown, kUnsupported, kSupported };

// PyTorch's handles for the callbacks that are added, or 0.
struct TorchCallbacks {
  std::atomic<uint64_t> operators;
  // PyTorch gives the inputs to all callbacks if any asks for them. This one does nothing else, so
  // shapes can be switched on and off while the first goes on, with no operator missed or doubled.
  std::atomic<uint64_t> inputs;
};

// A child must not inherit the lock of PyTorch's list of callbacks, or the loader's, from our
// thread; and exit destroys that list.
Gate torch_gate;
std::atomic<bool> process_is_exiting;
std::atomic<TorchSupport> torch_support;
const char* torch_defect;
bool wants_shapes;
bool shapes_are_out_of_date;  // A fork kept the gate closed when `wants_shapes` changed.
bool has_started;
TorchCallbacks torch_callbacks;
TorchCallbacks parents_callbacks;
std::atomic<bool> has_parents_callbacks;

void CloseTorchGate() {
  torch_gate.Close();
  torch_gate.AwaitEmpty(NowMs() + kTorchPatienceMs);
}

// exit runs the calling thread's destructors first. Those of atexit come in an order that depends
// on when PyTorch was first used.
__attribute__((constructor(kSettingsFirst))) void WatchForExit() {
  if (ThreadId() != static_cast<uint32_t>(getpid())) return;
  const auto on_exit = [](void* /*unused*/) {
    process_is_exiting = true;
    CloseTorchGate();
  };
  __cxa_thread_atexit_impl(on_exit, nullptr, &torch_gate);
}

void WatchForForks() {
  static bool is_watching;
  if (is_watching) return;
  is_watching = pthread_atfork(
                    CloseTorchGate, [] { torch_gate.Reopen(); }, nullptr) == 0;
}

template <typename Work>
void InsideTorchGate(Work&& work) {
  if (process_is_exiting || !torch_gate.Enter(NowMs() + 5 * kTorchPatienceMs)) return;
  work();
  torch_gate.Leave();
}

void RemoveCallback(std::atomic<uint64_t>& handle) {
  if (const uint64_t taken = handle.exchange(0)) libtorch.remove_callback(taken);
}

void RemoveCallbacks(TorchCallbacks& added) {
  RemoveCallback(added.inputs);
  RemoveCallback(added.operators);
}

// A forked child has its parent's callbacks. Removing them takes a lock that the fork may have left
// locked for good, so no thread of the job may try.
OwnedObservation OnOperatorStartInAnyProcess(const RecordFunction& function) {
  if (!has_parents_callbacks.load(std::memory_order_relaxed)) [[likely]] {
    return OnOperatorStart(function);
  }
  const auto remove = [](void* /*unused*/) {
    InsideTorchGate([] { RemoveCallbacks(parents_callbacks); });
  };
  const KeepErrno keep_errno;
  if (has_parents_callbacks.exchange(false)) StartThread(remove, nullptr);
  return {nullptr};
}

void FindTorch() {
  if (torch_support != TorchSupport::kUnknown) return;
  // If the job is loading it right now, this waits until its constructors have run.
  void* library = OpenLoadedLibrary(kTorchLibrary);
  if (library == nullptr) return;
  torch_defect = ProbeLibtorch(library);
  torch_support = torch_defect == nullptr ? TorchSupport::kSupported : TorchSupport::kUnsupported;
}

Audience ThoseWantingShapes(Audience audience) {
  audience.with_options = kShapesOption;
  return audience;
}

void ReportLateShapes(const Audience& audience) {
  ReportLoss(
      ThoseWantingShapes(audience),
      "the first operators have no shapes, because the job was in a long fork: capture again");
}

void UpdateShapes() {
  shapes_are_out_of_date = false;
  if (wants_shapes && libtorch.rank_at == 0) {
    ReportLastingLoss(
        ThoseWantingShapes(Source::kTorch),
        "no shapes, because this PyTorch lays out its tensors in an unknown way: use %s",
        kSupportedTorches);
  }
  const bool reads_shapes = wants_shapes && libtorch.rank_at != 0;
  if (reads_shapes && torch_callbacks.inputs == 0) {
    torch_callbacks.inputs =
        libtorch.add_global_callback({.start = ObserveNothing, .needs_inputs = true});
  }
  SetRecordingShapes(reads_shapes);
  if (!reads_shapes) RemoveCallback(torch_callbacks.inputs);
}

void AddTorchCallbacks() {
  FindTorch();
  if (torch_support == TorchSupport::kUnsupported) {
    ReportLastingLoss(Source::kTorch, "no operators, because the job's PyTorch %s: use %s",
                      torch_defect, kSupportedTorches);
  }
  if (torch_support != TorchSupport::kSupported) return;
  RemoveCallbacks(parents_callbacks);
  has_parents_callbacks = false;
  UpdateShapes();
  if (has_started) StartRecordingOperators();
  // The last run's is still there if a fork kept the gate closed at its end.
  if (torch_callbacks.operators != 0) return;
  torch_callbacks.operators =
      libtorch.add_global_callback({.start = OnOperatorStartInAnyProcess, .end = OnOperatorEnd});
}

uint32_t TorchOptions(const abi::Message& request) {
  return request.Number(abi::field::kTorchShapes) != 0 ? kShapesOption : 0;
}

void ConfigureTorch(uint32_t options) {
  wants_shapes = (options & kShapesOption) != 0;
  shapes_are_out_of_date = torch_callbacks.operators != 0;
  if (shapes_are_out_of_date) InsideTorchGate(UpdateShapes);
}

void PrepareTorch(int64_t /*timeout_ms*/) {
  WatchForForks();
  InsideTorchGate(AddTorchCallbacks);
}

void StartTorch() {
  has_started = true;
  if (torch_callbacks.operators != 0) StartRecordingOperators();
}

void PauseTorch() {
  has_started = false;
  StopRecordingOperators();
}

// `import torch` goes on for many ticks after it has loaded the library.
void TickTorch() {
  if (torch_callbacks.operators == 0 && torch_support != TorchSupport::kUnsupported) {
    InsideTorchGate(AddTorchCallbacks);
  } else if (shapes_are_out_of_date) {
    InsideTorchGate(UpdateShapes);
    if (has_started) ReportLateShapes(Source::kTorch);
  }
}

void ReportWhatTorchLacks(const Audience& stopping) {
  if (shapes_are_out_of_date) ReportLateShapes(stopping);
  if (torch_support != TorchSupport::kUnknown) return;
  Remark(stopping, "no operators, since the process does not use PyTorch");
}

void StopTorch() {
  PauseTorch();
  InsideTorchGate([] { RemoveCallbacks(torch_callbacks); });
  ReportWhatTorchLacks(Source::kTorch);
}

bool OwesTorchRemark() { return torch_support == TorchSupport::kUnknown; }

void InspectTorch(Findings& findings) {
  Path path;
  if (FindLoadedLibrary(kTorchLibrary, path) == 0) return;
  if (torch_support == TorchSupport::kUnsupported) {
    findings.Add(abi::field::kWarning, "PyTorch: --torch cannot trace %s, which %s: use %s",
                 path.text, torch_defect, kSupportedTorches);
  } else {
    findings.Add(abi::field::kInfo, "PyTorch: %s, %s", path.text,
                 torch_support == TorchSupport::kSupported
                     ? "which --torch can trace"
                     : "to be checked at the first capture with --torch");
  }
}

void ResetTorchAfterFork() {
  PauseTorch();
  torch_gate.Reset();
  if (torch_callbacks.operators == 0) return;
  parents_callbacks.operators = torch_callbacks.operators.exchange(0);
  parents_callbacks.inputs = torch_callbacks.inputs.exchange(0);
  has_parents_callbacks = true;
}

}  // namespace

constinit const Tracer kTorchTracer = {
    .name = "PyTorch",
    .source = Source::kTorch,
    .wanted = [](const abi::Message& request) { return request.Number(abi::field::kTorch) != 0; },
    .options = TorchOptions,
    .configure = ConfigureTorch,
    .prepare = PrepareTorch,
    .start = StartTorch,
    .pause = PauseTorch,
    .flush = ReportWhatTorchLacks,
    .tick = TickTorch,
    .stop = StopTorch,
    .must_stop_before_exit = OwesTorchRemark,
    .inspect = InspectTorch,
    .after_fork = ResetTorchAfterFork};

}  // namespace planetrace::agent
