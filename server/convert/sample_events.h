#pragma once

#include <deque>
#include <map>
#include <vector>

#include "proto/xplane/sample.h"
#include "proto/xplane/stack_table_builder.h"
#include "server/convert/plane_output.h"
#include "server/convert/thread_names.h"
#include "server/stacks/stack_resolver.h"
#include "server/stacks/unwind_queue.h"

namespace planetrace {

// Turns a sampler's records (tracer/abi/stack_records.h) into chunks (proto/xplane/sample.h).
// A sample stands for the time since the tick before it.
class SampleEvents {
 public:
  static bool Takes(abi::RecordType type) {
    return type >= abi::RecordType::kSamplerStart && type <= abi::RecordType::kLastOfSampler;
  }

  SampleEvents(PlaneOutput& output, ThreadNames& thread_names, FileSource files = {});

  // `record` includes its head. False if it is malformed, or an earlier one has turned out to be.
  bool Add(uint32_t writer, const abi::RecordHead& head, absl::string_view record);
  // Each chunk names all its frames again, which takes more room than its samples do. So this
  // delivers only a chunk that has lasted some seconds.
  void FlushIfOld();
  // Delivers the samples whose native stacks are unwound by now. Flush waits for the rest too.
  void FlushReady();
  void Flush();

 private:
  // Samples in a row that found the same.
  struct Stretch {
    Sample sample;
    Span span;
  };
  struct Thread {
    std::optional<Sample> latest;  // Without its stack. Empty while its reads are torn.
    std::vector<ResolvedFrame> frames;
    std::optional<uint32_t> stack;  // Of `frames`, once they are in this chunk's table.
    std::optional<Stretch> open;
  };
  struct EndedThread {
    uint32_t id;
    int64_t ended_ns;
  };

  void Restart(uint32_t writer);
  void ConvertUnwound(bool may_wait);
  bool Convert(const UnwindQueue::Item& item);
  void Deliver();
  bool AddThreadSample(absl::string_view record, const std::optional<UnwoundStack>& native);
  bool AddThreadName(absl::string_view record);
  bool AddTick(absl::string_view record);
  bool Spend(size_t visits);
  void ForgetNamesOfEnded();
  void Extend(uint32_t thread_id, Thread& thread, Span span);
  void Close(uint32_t thread_id, Thread& thread);

  PlaneOutput& output_;
  ThreadNames& thread_names_;
  UnwindQueue unwinding_;
  bool is_sound_ = true;  // Of the records that have come out of that queue.
  StackResolver resolver_;
  PlaneBuilder builder_;
  StackTableBuilder stacks_;
  std::optional<uint32_t> writer_;
  std::map<uint32_t, Thread> threads_;
  size_t frame_count_ = 0;         // Of all threads.
  std::deque<EndedThread> ended_;  // Those whose names are still known, the oldest first.
  int64_t work_paid_until_ns_ = 0;
  std::optional<int64_t> last_tick_ns_;
  int64_t chunk_begun_ns_ = kNeverNs;
};

}  // namespace planetrace
