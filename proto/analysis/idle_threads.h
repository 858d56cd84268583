// Tells, from their stack samples, which threads only idle, so that a view can fold them away.
//
//   std::vector<ObservedThread> threads;
//   ObservedThread& thread = threads.emplace_back(ObserveThread(process, index, line));
//   for (const Row& row : run.rows) thread.habits.Add(chunk.stacks, *ReadSample(chunk, row), ns);
//   const std::vector<bool> is_idle = FindIdleThreads(threads);
//
// Being blocked does not make a thread idle: a loader that sleeps while it reads is at work. What
// counts is who decided to wait. A thread *rests* where its own outer loop waits for something to
// do, and *works* in whatever that loop calls:
//
//   _worker > (futex)                                    rests: a pool waits for a task
//   watchdog > (nanosleep)                               rests: the thread's own function sleeps
//   upload_all > next_item > Queue.get > (futex)         rests: it waits to be handed something
//   _worker > run > infer > load_adapter > (nanosleep)   works: the pool has called the job's code
//   prefetch > read_shard > (nanosleep)                  works: the sleep is part of a call
//   flush_logs > (futex)                                 works: it may be stuck on a lock
//
// A thread idles if it rests nearly all the time, is never away for long, does not drive the job,
// and rests where the threads like it do. In doubt it is not idle, which costs a view one row.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "proto/session.pb.h"
#include "proto/xplane/sample.h"

namespace planetrace::analysis {

// What the samples of one thread add up to. Its size does not grow with their number.
class ThreadHabits {
 public:
  // A stack at which it was blocked.
  struct Place {
    uint64_t hash = 0;  // Of the stack. The same in every process, and 0 if it has no frames.
    int64_t ns = 0;
    int64_t longest_ns = 0;
    bool is_standard = false;  // Nothing but Python's standard library waits here.
  };

  // `ns` is how long the sample's row lasts. Rows must come in the order of time.
  void Add(const StackTable& stacks, const Sample& sample, int64_t ns);
  // The same for a stack that is in no table. `frames` has the outermost first.
  void Add(std::span<const StackFrame> frames, const Sample& sample, int64_t ns);

 private:
  friend struct ObservedThread;
  friend class IdleJudge;

  bool RestsMostly(bool is_runtime_thread) const;

  int64_t all_ns_ = 0;
  int64_t blocked_ns_ = 0;
  int64_t resting_ns_ = 0;
  int64_t busy_ns_ = 0;  // Running, or blocked in the course of some work.
  int64_t busy_since_rest_ns_ = 0;
  int64_t longest_busy_ns_ = 0;
  bool has_run_task_ = false;
  bool has_python_ = false;
  uint64_t entry_ = 0;  // A hash of the function that the thread was started in.
  std::vector<Place> places_;
};

struct ObservedThread {
  // Whether it idles as far as its own samples tell. FindIdleThreads then asks its peers.
  bool MayIdle() const;

  int process = 0;   // Any number that tells the processes apart.
  uint64_t job = 0;  // Threads are compared only with those that have the same number here.
  std::string name;
  // It is never idle. Set this also for a thread that runs steps or issues collectives.
  bool drives_job = false;
  bool is_of_launcher = false;
  ThreadHabits habits;
};

// A thread with no samples yet. The main thread of a process drives the job, unless the process is
// a worker or a launcher.
ObservedThread ObserveThread(const v1::Process& process, int process_number, const LineInfo& line);

// One answer for each thread. Give it all threads of all processes, the busy ones too.
std::vector<bool> FindIdleThreads(std::span<const ObservedThread> threads);

}  // namespace planetrace::analysis
