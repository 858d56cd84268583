// The agent's two lasting threads.
//
//   control   has descriptors of its own (descriptor_table.h) and talks to the daemon (control.h)
//   keeper    shares the job's descriptors, and opens none
//
// Tracers call into the job's CUDA driver and interpreter, which need the job's descriptors, so the
// control thread has the keeper start them. The keeper also ends the process once the job's last
// thread has ended, as glibc would if the agent had no threads.
#pragma once

namespace planetrace::agent {

// `control` runs until AgentThreadsShouldEnd.
bool StartAgentThreads(void (*control)());
bool AgentThreadsShouldEnd();
// For a job's thread. Returns false if they were not running, or have not ended within seconds.
bool EndAgentThreads();
// For the control thread: sleeps, unless it should end.
void PauseControlThread(int pause_ms);

// For the control thread: runs `task` on the keeper, and waits for it.
void RunOnKeeper(void (*task)(void*), void* argument);
template <typename Task>
void RunOnKeeper(Task task) {
  RunOnKeeper([](void* pointer) { (*static_cast<Task*>(pointer))(); }, &task);
}

// Lets the keeper sleep until the main thread ends. It does nothing on any other thread.
void WatchMainThread();
void ResetKeeperAfterFork();

}  // namespace planetrace::agent
