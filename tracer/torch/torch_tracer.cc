#include "tracer/torch/torch_tracer.h"

#include <utility>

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

enum class TorchSupport { kUnknown, kUnsupported, kSupported };

// A child must not inherit the lock of PyTorch's list of callbacks, or the loader's, from our
// thread; and exit destroys that list.
Gate torch_gate;
std::atomic<bool> process_is_exiting;
std::atomic<TorchSupport> torch_support;
const char* torch_defect;
bool wants_shapes;
bool has_started;
uint64_t callback_handle;
std::atomic<uint64_t> parents_callback_handle;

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

void RemoveTorchCallback() {
  if (callback_handle != 0) libtorch.remove_callback(callback_handle);
  callback_handle = 0;
}

// A forked child has its parent's callback. Removing it takes a lock that the fork may have left
// locked for good, so no thread of the job may try.
OwnedObservation OnOperatorStartInAnyProcess(const RecordFunction& function) {
  if (parents_callback_handle.load(std::memory_order_relaxed) == 0) [[likely]] {
    return OnOperatorStart(function);
  }
  const auto remove = [](void* handle) {
    InsideTorchGate([handle] { libtorch.remove_callback(reinterpret_cast<uint64_t>(handle)); });
  };
  const KeepErrno keep_errno;
  void* handle = reinterpret_cast<void*>(parents_callback_handle.exchange(0));
  if (handle != nullptr) StartThread(remove, handle);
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

bool ReadsShapes() { return wants_shapes && libtorch.rank_at != 0; }

void AddTorchCallback() {
  FindTorch();
  if (torch_support == TorchSupport::kUnsupported) {
    ReportLoss("no operators, because the job's PyTorch %s: use %s", torch_defect,
               kSupportedTorches);
  }
  if (torch_support != TorchSupport::kSupported) return;
  if (wants_shapes && !ReadsShapes()) {
    ReportLoss("no shapes, because this PyTorch lays out its tensors in an unknown way: use %s",
               kSupportedTorches);
  }
  if (const uint64_t parents = parents_callback_handle.exchange(0))
    libtorch.remove_callback(parents);
  RemoveTorchCallback();
  if (has_started) StartRecordingOperators(ReadsShapes());
  callback_handle = libtorch.add_global_callback(
      {.start = OnOperatorStartInAnyProcess, .end = OnOperatorEnd, .needs_inputs = ReadsShapes()});
}

bool TorchIsWanted(const abi::Message& options) {
  wants_shapes = options.Number(abi::field::kTorchShapes) != 0;
  return options.Number(abi::field::kTorch) != 0;
}

void PrepareTorch() {
  has_started = false;
  WatchForForks();
  InsideTorchGate(AddTorchCallback);
}

void StartTorch() {
  has_started = true;
  if (callback_handle != 0) StartRecordingOperators(ReadsShapes());
}

// `import torch` goes on for many ticks after it has loaded the library.
void TickTorch() {
  if (callback_handle == 0 && torch_support != TorchSupport::kUnsupported) {
    InsideTorchGate(AddTorchCallback);
  }
}

void StopTorch() {
  StopRecordingOperators();
  InsideTorchGate(RemoveTorchCallback);
  if (torch_support == TorchSupport::kUnknown) {
    Remark("no operators, since the process does not use PyTorch");
  }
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
  StopRecordingOperators();
  torch_gate.Reset();
  if (callback_handle != 0) parents_callback_handle = std::exchange(callback_handle, 0);
}

}  // namespace

constinit const Tracer kTorchTracer = {.name = "PyTorch",
                                       .wanted = TorchIsWanted,
                                       .prepare = PrepareTorch,
                                       .start = StartTorch,
                                       .tick = TickTorch,
                                       .stop = StopTorch,
                                       .must_stop_before_exit = OwesTorchRemark,
                                       .inspect = InspectTorch,
                                       .after_fork = ResetTorchAfterFork};

}  // namespace planetrace::agent
