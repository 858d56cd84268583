#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <vector>

#include "server/agents/kernel_exit.h"
#include "server/convert/sample_events.h"
#include "server/outside/credentials.h"
#include "server/outside/exported_symbols.h"
#include "server/recording/process_outcome.h"
#include "server/recording/recording.h"
#include "tracer/stacks/prompt_wake_ups.h"
#include "tracer/stacks/sampler.h"

namespace planetrace {

// The samples of one process for one capture, taken by the daemon on a thread of its own:
//
//   /proc/PID --> the agent's sampler --> records --> the daemon's converter --> the capture
//
// The process is only read: it is never attached to, signalled or stopped. Captures do not share a
// recording, as they do with an agent, since each reads with its own caller's rights.
class OutsideRecording : private PlaneOutput, private stacks::RecordSink {
 public:
  struct Request {
    ProcessKey key;
    Credentials credentials;
    v1::Process process;  // Who it is. The report starts from this.
    bool is_brief = false;
    bool only_while_stopped = false;
    Subscriber* subscriber = nullptr;  // Its OnProgress is not called.
    std::function<void()> on_finish;   // Called on the recording's thread.
  };

  OutsideRecording(const RecordingContext& context, Request request);
  ~OutsideRecording() override;

  // Any thread may call these. Wake is due at first, and whenever the window moves.
  void Wake() { task_->Wake(); }
  void EndEarly();
  // The status is `failed` if the process cannot be read, and `skipped` if it was gone by then.
  v1::Process Report() const;
  // Reading a process blocks while a page of it is on a file system that hangs. True if one reading
  // has lasted for `patience`. The recording then calls nobody again, and destroying it waits for
  // that reading.
  bool AbandonIfStuck(absl::Duration patience);
  // From then on, the report is final and the subscriber is not called again.
  bool is_finished() const { return is_finished_; }
  // Whether it finished because the process went on to another program.
  bool has_seen_exec() const { return has_seen_exec_; }

 private:
  static constexpr int64_t kNotReading = kNeverNs;
  static constexpr int64_t kAbandoned = kNeverNs - 1;

  Pause Step();
  void ReadClock();
  // False if there will be no more samples.
  bool Sample(Window window, bool is_last);
  bool Open();
  void NoteDeparture();
  void HandOverChunks(Window window);

  bool Write(abi::RecordType type, std::initializer_list<std::string_view> parts) override;
  void Remark(const char* text) override;
  void Deliver(ConvertedChunk converted) override;
  void Count(Irregularity kind, Selection needs, std::optional<Span> span) override;

  const RecordingContext& context_;
  const Request request_;
  std::atomic<bool> must_end_ = false;
  std::atomic<bool> has_seen_exec_ = false;
  std::atomic<bool> is_finished_ = false;
  std::atomic<int64_t> reading_since_ns_ = kNotReading;  // On the monotonic clock.

  mutable absl::Mutex mutex_;
  v1::Process report_ ABSL_GUARDED_BY(mutex_);

  // Only Step uses the rest, so it needs no lock.
  v1::Process outcome_;  // All of the report but what `facts_` holds.
  ProcessFacts facts_;
  std::optional<OpenProcess> process_;
  std::optional<KernelExit> kernel_exit_;
  std::optional<ExportedSymbols> symbols_;
  ThreadNames thread_names_;
  std::optional<SampleEvents> samples_;  // Empty once it has finished.
  std::unique_ptr<stacks::Sampler> sampler_;
  std::optional<stacks::PromptWakeUps> wake_ups_;  // Made on the thread that samples.
  std::string record_;
  std::vector<ConvertedChunk> chunks_;  // They wait until the thread has its own rights again.
  int64_t first_tick_ns_ = kNeverNs;
  int64_t next_report_ns_ = 0;

  const std::unique_ptr<Task> task_;  // Last, so that it ends before the rest is destroyed.
};

}  // namespace planetrace
