// What each thread was doing, in the order of time: its samples, and its longest timed calls.
#pragma once

#include <string>
#include <vector>

#include "proto/scan/sampled_stacks.h"

namespace planetrace::report {

struct SampleRow : Interval {
  StackAndState key;    // Of a wait for the GIL, `detail` is the id of the thread that held it.
  float period_ns = 0;  // The time that each of its samples stands for.
};

// A Python call, or a scope that is neither an operator nor a step.
struct TimedCall : Interval {
  NodeId node = kRoot;  // In Profile::scopes or Profile::code.
  bool is_scope = false;
  bool is_first = false;  // The scan had met no call of this node before.
};

struct ThreadTimeline {
  int64_t id = 0;
  std::string name;
  bool drives_job = false;  // It is the main thread, runs steps, or issues collectives.
  // They do not overlap. In a very long session they are thinned. A thread that has only timed
  // calls has none.
  std::vector<SampleRow> rows;
  std::vector<TimedCall> long_calls;  // By start.
};

// Leaves at most `limit` rows, but at least two, as if the thread had been sampled less often. The
// latest rows and the long ones stay as they are. Each run of short ones becomes one row of the
// same length, which is drawn from them by length, so that every stack keeps its share of the time
// on average.
void ThinRows(std::vector<SampleRow>& rows, size_t limit);

// Leaves at most `limit` calls. Returns the length of the longest that it drops, or 0.
int64_t KeepLongestCalls(std::vector<TimedCall>& calls, size_t limit);

// Makes one process's timelines fit into the memory of `limit` rows. Threads get equal shares, as
// far as they need them. If there are too many threads, those with the fewest rows are left out.
void FitTimelines(std::vector<ThreadTimeline>& threads, size_t limit);

// Keeps the longest calls of one thread. They must be added in the order of their starts.
class LongestCalls {
 public:
  static constexpr size_t kMaxCalls = 4096;

  bool Wants(int64_t ps) const { return ps >= min_ps_; }
  void Add(const TimedCall& call);
  size_t size() const { return calls_.size(); }
  std::vector<TimedCall> Take() { return std::move(calls_); }

 private:
  int64_t min_ps_ = 2'000'000'000;
  std::vector<TimedCall> calls_;
};

}  // namespace planetrace::report
