#include "tracer/python/attachment.h"

#include "tracer/agent/control.h"
#include "tracer/agent/gate.h"
#include "tracer/agent/lifecycle.h"
#include "tracer/agent/threads.h"
#include "tracer/python/calls.h"
#include "tracer/python/monitoring_hooks.h"
#include "tracer/python/profile_hooks.h"
#include "tracer/python/thread_names.h"

namespace planetrace::agent {
namespace {

constexpr int64_t kGatePatienceMs = 200;
constexpr int64_t kJobPatienceMs = 2000;

enum class Errand : uint32_t { kNone, kRunning, kRunAgain };

Gate interpreter_gate;
Watched<Errand> errand;
std::atomic<bool> hooks_are_wanted;
std::atomic<bool> hooks_are_in;
std::atomic<bool> hooks_were_refused;
std::atomic<bool> interpreter_has_ended;
// A thread of the job holds the GIL while it waits for the capture, and will see to the hooks.
std::atomic<bool> job_awaits_agent;
std::atomic<bool> is_told_of_the_end;

bool HasMonitoring() { return python.layout.minor >= 12; }

bool InterpreterLives() { return !interpreter_has_ended && python.is_initialized() != 0; }

bool AddHooks() {
  if (FieldAt<pthread_t>(python.current_thread(), python.layout.pthread) != pthread_self()) {
    ReportLoss("no Python calls, because this build of Python %s differs from the usual ones",
               python.version);
    return false;
  }
  if (HasMonitoring()) return AddMonitoringHooks();
  AddProfileHooks();
  return true;
}

void UpdateHooks() {
  const bool wanted = hooks_are_wanted && !hooks_were_refused && !interpreter_has_ended;
  if (wanted && !hooks_are_in) {
    hooks_are_in = AddHooks();
    hooks_were_refused = !hooks_are_in;
    WritePythonThreadNames();
  } else if (!wanted && hooks_are_in) {
    HasMonitoring() ? RemoveMonitoringHooks() : RemoveProfileHooks();
    hooks_are_in = false;
    ForgetFunctions();
    WritePythonThreadNames();
  } else if (wanted && !HasMonitoring()) {
    AddProfileHooks();
  }
}

void CloseInterpreterGate() {
  interpreter_gate.Close();
  if (interpreter_gate.AwaitEmpty(0)) return;
  PyThreadState* thread = python.save_thread();
  interpreter_gate.AwaitEmpty(NowMs() + kJobPatienceMs);
  python.restore_thread(thread);
}

PyObject* OnInterpreterEnd(PyObject* /*self*/, PyObject* /*unused*/) {
  if (!interpreter_has_ended.exchange(true)) {
    CloseInterpreterGate();
    UpdateHooks();
  }
  python.incref(python.none);
  return python.none;
}

// Only atexit's functions run before the interpreter starts to kill threads that want the GIL.
void AskToBeToldOfTheEnd() {
  if (is_told_of_the_end) return;
  is_told_of_the_end = true;
  static PyMethodDef definition;
  definition = {"planetrace", reinterpret_cast<void*>(OnInterpreterEnd), kMethodNoArgs, nullptr};
  const bool was_imported = python.dict_item(python.modules(), "atexit") != nullptr;
  const Reference module(python.import_module("atexit"));
  const Reference function(python.new_builtin(&definition, nullptr, nullptr, nullptr));
  if (!module || !function) return;
  const Reference registered(python.call_method(module.get(), "register", "O", function.get()));
  if (!was_imported && python.delete_dict_item(python.modules(), "atexit") != 0) {
    python.clear_error();
  }
}

void UpdateHooksWithGil() {
  while (!interpreter_gate.Enter(NowMs() + kGatePatienceMs)) {
    if (!InterpreterLives()) return;
  }
  if (InterpreterLives()) {
    const int before = python.ensure_gil();
    AskToBeToldOfTheEnd();
    UpdateHooks();
    python.release_gil(before);
  }
  interpreter_gate.Leave();
}

void RunErrand(void* /*unused*/) {
  do {
    errand.Set(Errand::kRunning);
    UpdateHooksWithGil();
  } while (!errand.Replace(Errand::kRunning, Errand::kNone));
}

void StartErrand() {
  if (errand.Replace(Errand::kRunning, Errand::kRunAgain) ||
      !errand.Replace(Errand::kNone, Errand::kRunning)) {
    return;
  }
  if (StartThread(RunErrand, nullptr)) return;
  errand.Set(Errand::kNone);
  ReportLoss("the Python tracer could not start a thread: raise the job's limit on them");
}

pthread_t forking_thread;

// The capsule is also destroyed by the interpreter's end, and by a fork on another thread.
void OnForkingThreadEnd(PyObject* /*capsule*/) {
  if (pthread_self() == forking_thread && InterpreterLives()) {
    python.new_thread(python.main_interpreter());
  }
}

}  // namespace

void SetHooksWanted(bool wanted, int64_t deadline_ms) {
  hooks_were_refused = false;
  hooks_are_wanted = wanted;
  if (wanted && job_awaits_agent) return;
  // A process that joins in mid-capture gets here before its interpreter is ready.
  while (wanted && !interpreter_has_ended && !hooks_are_in && !InterpreterLives() &&
         is_told_of_the_end && NowMs() < deadline_ms) {
    usleep(500);
  }
  if (!InterpreterLives()) return;
  StartErrand();
  errand.WaitUntil([](Errand now) { return now == Errand::kNone; }, deadline_ms);
}

void MaintainHooks() {
  if (IsWaitingForGil() || hooks_were_refused) return;
  WhileInterpreterLives([] {
    if (!hooks_are_in || (!HasMonitoring() && AnyThreadLacksProfileHook())) StartErrand();
  });
}

void WhileInterpreterLives(void (*read)()) {
  if (!InterpreterLives() || !interpreter_gate.Enter(NowMs() + kGatePatienceMs)) return;
  if (InterpreterLives()) read();
  interpreter_gate.Leave();
}

bool HooksAreIn() { return hooks_are_in; }

bool IsWaitingForGil() { return errand.Get() != Errand::kNone; }

void OnInterpreterStart() {
  // A program that embeds Python may start it again after it has ended.
  if (interpreter_has_ended.exchange(false)) interpreter_gate.Reopen();
  hooks_are_in = is_told_of_the_end = false;
  AskToBeToldOfTheEnd();
  StartAgentHoldingGil();
}

void StartAgentHoldingGil() {
  job_awaits_agent = true;
  StartAgent();
  job_awaits_agent = false;
  UpdateHooks();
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
  errand.Set(Errand::kNone);
  hooks_are_wanted = job_awaits_agent = false;
}

}  // namespace planetrace::agent
