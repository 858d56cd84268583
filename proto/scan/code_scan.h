// The part of the scan that settles, thread by thread, what the code view counts.
//
// A thread's time comes from its timed calls where it has them, and from its samples elsewhere. A
// thread that only idles counts for nothing. Whether it does depends on its peers in other
// processes, so the time of one that might is set aside until all have been read.
#pragma once

#include <span>
#include <vector>

#include "proto/scan/attribution.h"
#include "proto/scan/renumber.h"
#include "proto/stream/event_stream.h"

namespace planetrace::report {

class CodeScan {
 public:
  CodeScan(Profile& profile, const Interval& selected, bool keeps_idle_threads, size_t max_kept);

  // `row` is of the thread's line of samples. Returns how many samples it has in the selected time.
  double AddSamples(Thread& thread, const Event& row);

  // Call these in turn for each process: AddSamples, and EndProcess once its last event is read.
  // `threads` are all of that process's. This also sets what it has from samples for the findings.
  void EndProcess(const v1::Process& record, ProcessProfile& process,
                  const std::vector<Thread*>& threads);
  // Call it after EndProcess, unless the next process has the same rank.
  void EndRank(int rank);
  // Takes over the threads that `later` has set aside, once its profile has been merged into this
  // one's. Both must have ended their last rank.
  void Merge(CodeScan& later, const Renumbering& to);
  void Finish();

 private:
  // All that a thread would add to the code view.
  struct SetAside {
    size_t thread = 0;  // In `observed_`.
    int rank = kNoRank;
    StackTimes samples;
    std::vector<HeldCall> calls;
  };

  StackId StackOf(const Event& row, uint32_t stack);
  void KeepRow(Thread& thread, SampleRow row);
  void KeepTimelines(const std::vector<Thread*>& threads, ProcessProfile& process);
  void CompareBySamples(const std::vector<Thread*>& threads, ProcessProfile& process);
  void NameGilHolders(const std::vector<Thread*>& threads);
  void Settle(const v1::Process& record, const ProcessProfile& process, Thread& thread);
  void CountAfterAll(std::span<const SetAside> threads);

  Profile& profile_;
  const Interval selected_;
  const bool keeps_idle_threads_;
  const size_t max_rows_;  // In the timelines of one process.
  size_t rows_held_ = 0;   // These two are of the process that is being read.
  size_t sampled_threads_ = 0;
  std::vector<analysis::ObservedThread> observed_;
  std::vector<SetAside> set_aside_;
  size_t calls_set_aside_ = 0;
  int process_count_ = 0;
};

}  // namespace planetrace::report
