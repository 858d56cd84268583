#include "tracer/python/attachment.h"

#include "tracer/agent/gate.h"
#include "tracer/agent/join_wait.h"
#include "tracer/agent/lifecycle.h"
#include "tracer/agent/threads.h"
#include "tracer/python/calls.h"
#include "tracer/python/fatal_exception.h"
#include "tracer/python/monitoring_hooks.h"
#include "tracer/python/profile_hooks.h"
#include "tracer/python/thread_names.h"
#include "tracer/training/gc_hook.h"

namespace planetrace::agent {
namespace {

constexpr int64_t kGatePatienceMs = 200;
constexpr int64_t kJobPatienceMs = 2000;

// The state of the helper thread that updates the hooks.
enum class HookUpdate : uint32_t {
  kNone,
  kRunning,
  kRunAgain,  // Another request has come, which the helper may be too far along to see.
};

Gate interpreter_gate;
Watched<HookUpdate> hook_update;
std::atomic<bool> hooks_are_wanted;
std::atomic<bool> hooks_are_in;
std::atomic<bool> hooks_were_refused;  // So they are not tried again in this run.
std::atomic<bool> thread_names_are_due;
std::atomic<bool> interpreter_has_ended;
// A thread of the job holds the GIL while it waits to join a capture. It puts the hooks in itself
// afterwards, so the tracer must not wait for the GIL meanwhile.
std::atomic<bool> job_awaits_agent;
std::atomic<bool> has_atexit_function;

bool HasMonitoring() { return python.layout.minor >= 12; }

bool InterpreterLives() { return !interpreter_has_ended && python.is_initialized() != 0; }

bool AddHooks() {
  // A check of the layout that we assume: the thread's state must hold this very thread.
  if (FieldAt<pthread_t>(python.current_thread(), python.layout.thread.pthread) != pthread_self()) {
    ReportLastingLoss(
        Source::kPython,
        "no Python calls, because this build of Python %s differs from the usual ones",
        python.version);
    return false;
  }
  if (HasMonitoring()) return AddMonitoringHooks();
  AddProfileHooks();
  return true;
}

// Needs the GIL.
void UpdateHooks() {
  NoteGilHandover();
  const bool wanted = hooks_are_wanted && !hooks_were_refused && !interpreter_has_ended;
  if (wanted && !hooks_are_in) {
    hooks_are_in = AddHooks();
    hooks_were_refused = !hooks_are_in;
    thread_names_are_due = true;
  } else if (!wanted && hooks_are_in) {
    HasMonitoring() ? RemoveMonitoringHooks() : RemoveProfileHooks();
    hooks_are_in = false;
    ForgetFunctions();
    thread_names_are_due = true;
  } else if (wanted && !HasMonitoring()) {
    AddProfileHooks();  // Each thread has its own hook, and some may lack it.
  }
  if (thread_names_are_due.exchange(false)) WritePythonThreadNames();
}

// For a thread of the job that has the GIL. If the helper is inside, it is waiting for the GIL, so
// this lets go of that until the helper has left.
void CloseInterpreterGate() {
  interpreter_gate.Close();
  if (interpreter_gate.AwaitEmpty(0)) return;
  PyThreadState* thread = python.save_thread();
  interpreter_gate.AwaitEmpty(NowMs() + kJobPatienceMs);
  python.restore_thread(thread);
}

PyObject* OnInterpreterEnd(PyObject* /*self*/, PyObject* /*unused*/) {
  if (!interpreter_has_ended.exchange(true)) {
    ReportUncaughtException();
    CloseInterpreterGate();
    UpdateHooks();
  }
  python.incref(python.none);
  return python.none;
}

// A finalizing interpreter ends any thread that asks for the GIL. Only the functions of the atexit
// module run before it starts to, so one of those closes the gate.
void RegisterAtexitFunction() {
  if (has_atexit_function) return;
  has_atexit_function = true;
  static PyMethodDef definition;
  definition = {"planetrace", reinterpret_cast<void*>(OnInterpreterEnd), kMethodNoArgs, nullptr};
  const bool was_imported = python.dict_item(python.modules(), "atexit") != nullptr;
  const Reference module(python.import_module("atexit"));
  const Reference function(python.new_builtin(&definition, nullptr, nullptr, nullptr));
  if (!module || !function) return;
  const Reference registered(python.call_method(module.get(), "register", "O", function.get()));
  // The job must not find a module in sys.modules that it never imported.
  if (!was_imported && python.delete_dict_item(python.modules(), "atexit") != 0) {
    python.clear_error();
  }
}

void RunHookUpdates(void* /*unused*/) {
  do {
    hook_update.Set(HookUpdate::kRunning);
    RunWithGil(UpdateHooks);
  } while (!hook_update.Replace(HookUpdate::kRunning, HookUpdate::kNone));
}

// Starts the helper thread, or has the one that is running go round again.
void RequestHookUpdate() {
  if (hook_update.Replace(HookUpdate::kRunning, HookUpdate::kRunAgain) ||
      !hook_update.Replace(HookUpdate::kNone, HookUpdate::kRunning)) {
    return;
  }
  if (StartThread(RunHookUpdates, nullptr)) return;
  hook_update.Set(HookUpdate::kNone);
  ReportLoss(Source::kPython,
             "the Python tracer could not start a thread: raise the job's limit on them");
}

void UpdateHooksBy(int64_t deadline_ms) {
  if (!InterpreterLives()) return;
  RequestHookUpdate();
  hook_update.WaitUntil([](HookUpdate now) { return now == HookUpdate::kNone; }, deadline_ms);
}

// A process that joins in mid-capture has its agent before its interpreter is ready.
bool InterpreterIsStarting() {
  return has_atexit_function && !interpreter_has_ended && !hooks_are_in && !InterpreterLives();
}

pthread_t forking_thread;

// The capsule is also destroyed by the interpreter's end, and by a fork on another thread.
void OnForkingThreadEnd(PyObject* /*capsule*/) {
  if (pthread_self() == forking_thread && InterpreterLives()) {
    python.new_thread(python.main_interpreter());
  }
}

}  // namespace

bool InterpreterIsFinalizing() {
  // An agent that was loaded late has had no atexit function to tell it.
  const bool has_ended = interpreter_has_ended || (!has_atexit_function && !InterpreterLives());
  return has_ended && python.main_interpreter() != nullptr;
}

void SetHooksWanted(bool wanted, int64_t deadline_ms) {
  hooks_were_refused = false;
  hooks_are_wanted = wanted;
  if (wanted && job_awaits_agent) return;
  while (wanted && InterpreterIsStarting() && NowMs() < deadline_ms) usleep(500);
  UpdateHooksBy(deadline_ms);
}

void VisitInterpreter(int64_t deadline_ms) {
  thread_names_are_due = true;
  // A thread that waits for the agent with the GIL has been outside any hook all along.
  if (!job_awaits_agent) UpdateHooksBy(deadline_ms);
}

void MaintainHooks() {
  if (IsWaitingForGil() || hooks_were_refused) return;
  WhileInterpreterLives([] {
    if (!hooks_are_in || (!HasMonitoring() && AnyThreadLacksProfileHook())) RequestHookUpdate();
  });
}

void WhileInterpreterLives(void (*read)()) {
  if (!InterpreterLives() || !interpreter_gate.Enter(NowMs() + kGatePatienceMs)) return;
  if (InterpreterLives()) read();
  interpreter_gate.Leave();
}

void RunWithGil(void (*work)()) {
  while (!interpreter_gate.Enter(NowMs() + kGatePatienceMs)) {
    if (!InterpreterLives()) return;
  }
  if (InterpreterLives()) {
    const int before = python.ensure_gil();
    RegisterAtexitFunction();
    work();
    python.release_gil(before);
  }
  interpreter_gate.Leave();
}

bool HooksAreIn() { return hooks_are_in; }

bool IsWaitingForGil() { return hook_update.Get() != HookUpdate::kNone; }

void OnInterpreterStart() {
  // A program that embeds Python may start it again after it has ended.
  if (interpreter_has_ended.exchange(false)) interpreter_gate.Reopen();
  hooks_are_in = has_atexit_function = false;
  RegisterAtexitFunction();
  StartAgentHoldingGil();
}

void StartAgentHoldingGil() {
  job_awaits_agent = true;
  StartAgent();
  job_awaits_agent = false;
  UpdateHooks();
  // An agent that was loaded late does not hear of a second interpreter, and knows only the lists
  // of the one that has ended.
  if (!interpreter_has_ended) UpdateGcHook();
}

void JoinCaptureIfRankIsNew() {
  if (ExpectCaptureOfNewRank()) StartAgentHoldingGil();
}

void KeepThreadStateAfterThisThread() {
  forking_thread = pthread_self();
  PyObject* dict = python.thread_dict();
  if (dict == nullptr || python.dict_item(dict, "planetrace") != nullptr) return;
  const Reference capsule(python.new_capsule(&forking_thread, nullptr, OnForkingThreadEnd));
  if (capsule && python.set_dict_item(dict, "planetrace", capsule.get()) != 0) python.clear_error();
}

void BeforePythonForks() { CloseInterpreterGate(); }

void AfterPythonForksInParent() { interpreter_gate.Reopen(); }

void ResetAttachmentAfterFork() {
  interpreter_gate.Reset();
  if (interpreter_has_ended) interpreter_gate.Close();
  hook_update.Set(HookUpdate::kNone);
  hooks_are_wanted = job_awaits_agent = false;
}

}  // namespace planetrace::agent
