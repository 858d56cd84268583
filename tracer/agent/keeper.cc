#include "tracer/agent/keeper.h"

#include <algorithm>
#include <cstdlib>

#include "tracer/agent/descriptor_table.h"
#include "tracer/agent/system.h"
#include "tracer/agent/threads.h"

namespace planetrace::agent {
namespace {

// Longer than the control thread waits for tracers to stop.
constexpr int64_t kEndPatienceMs = 8000;
constexpr int64_t kLongestExitPollMs = 100;
constexpr int64_t kUnwatchedExitPollMs = 1000;

enum class AgentThreads : uint32_t { kNone, kRunning, kEnding };

Watched<AgentThreads> agent_threads;
pthread_t control_thread;
std::atomic<bool> control_has_ended;
void (*run_control)();

// Rung whenever one of the things that the keeper looks at has changed.
Watched<uint32_t> keeper_bell;
Watched<uint32_t> has_keeper_task;
void (*keeper_task)(void*);
void* keeper_argument;

pthread_key_t main_thread_key;
bool has_main_thread_key;
std::atomic<bool> main_thread_is_watched;
std::atomic<bool> main_thread_is_ending;

void RingKeeper() { keeper_bell.Add(1); }

// A main thread that has ended stays as a zombie, with no working directory.
bool MainThreadHasEnded() {
  char target = 0;
  return readlink("/proc/self/cwd", &target, 1) < 0 && errno == ENOENT;
}

// A process whose main thread calls pthread_exit, or a child that was forked by another thread,
// ends with its last thread and without a call to exit.
void EndProcessIfJobHasEnded() {
  if (main_thread_is_watched && !main_thread_is_ending) return;
  const std::optional<int> threads = CountJobThreads();
  if (threads == 1 && MainThreadHasEnded() && CountJobThreads() == 1) exit(0);
  // With no way to count, the agent leaves, and glibc finds the last thread by itself.
  if (!threads && main_thread_is_ending) {
    agent_threads.Replace(AgentThreads::kRunning, AgentThreads::kEnding);
  }
}

void RunKeeper(void* /*unused*/) {
  for (int64_t poll_ms = 1;;) {
    const uint32_t rings = keeper_bell.Get();
    if (control_has_ended) break;
    if (has_keeper_task.Get() != 0) {
      keeper_task(keeper_argument);
      has_keeper_task.Set(0);
    }
    EndProcessIfJobHasEnded();
    int64_t wake_ms = main_thread_is_watched ? kNeverMs : NowMs() + kUnwatchedExitPollMs;
    if (main_thread_is_ending) {
      poll_ms = std::min(2 * poll_ms, kLongestExitPollMs);
      wake_ms = NowMs() + poll_ms;
    }
    keeper_bell.WaitUntil([rings](uint32_t now) { return now != rings; }, wake_ms);
  }
  // The last thread runs the job's exit handlers, which need the job's descriptors.
  if (control_thread != pthread_t{}) pthread_join(control_thread, nullptr);
  agent_threads.Set(AgentThreads::kNone);
}

void EndKeeper() {
  control_has_ended = true;
  RingKeeper();
}

void RunControlThenEndKeeper(void* /*unused*/) {
  // Until then `control_thread` may not have been written.
  agent_threads.WaitUntil([](AgentThreads now) { return now != AgentThreads::kNone; }, kNeverMs);
  run_control();
  EndKeeper();
}

}  // namespace

bool StartAgentThreads(void (*control)()) {
  run_control = control;
  control_has_ended = false;
  control_thread = {};
  if (!StartThread(RunKeeper, nullptr)) return false;
  if (!StartThreadWithOwnDescriptors(RunControlThenEndKeeper, nullptr, &control_thread)) {
    control_thread = {};
    EndKeeper();
    return false;
  }
  agent_threads.Set(AgentThreads::kRunning);
  return true;
}

bool AgentThreadsShouldEnd() { return agent_threads.Get() == AgentThreads::kEnding; }

bool EndAgentThreads() {
  if (!agent_threads.Replace(AgentThreads::kRunning, AgentThreads::kEnding)) return false;
  return agent_threads.WaitUntil([](AgentThreads now) { return now == AgentThreads::kNone; },
                                 NowMs() + kEndPatienceMs);
}

void PauseControlThread(int pause_ms) {
  agent_threads.WaitUntil([](AgentThreads now) { return now == AgentThreads::kEnding; },
                          NowMs() + pause_ms);
}

void RunOnKeeper(void (*task)(void*), void* argument) {
  keeper_task = task;
  keeper_argument = argument;
  has_keeper_task.Set(1);
  RingKeeper();
  has_keeper_task.WaitUntil([](uint32_t has_task) { return has_task == 0; }, kNeverMs);
}

void WatchMainThread() {
  if (ThreadId() != static_cast<uint32_t>(getpid())) return;
  const auto on_pthread_exit = [](void* /*unused*/) {
    main_thread_is_ending = true;
    RingKeeper();
  };
  if (!has_main_thread_key) {
    has_main_thread_key = pthread_key_create(&main_thread_key, on_pthread_exit) == 0;
  }
  main_thread_is_watched =
      has_main_thread_key && pthread_setspecific(main_thread_key, &main_thread_key) == 0;
}

void ResetKeeperAfterFork() {
  ResetThreadsAfterFork();
  agent_threads.Set(AgentThreads::kNone);
  has_keeper_task.Set(0);
  main_thread_is_watched = main_thread_is_ending = false;
}

}  // namespace planetrace::agent
