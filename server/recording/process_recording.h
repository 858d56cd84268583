#pragma once

#include <atomic>
#include <filesystem>
#include <memory>
#include <thread>

#include "proto/profiler.pb.h"
#include "server/agents/agent.h"
#include "server/agents/shared_buffer.h"
#include "server/capture/spool.h"
#include "server/convert/process_converter.h"
#include "server/counters/counter_sampler.h"
#include "server/recording/process_outcome.h"

namespace planetrace {

// What all the recordings of one capture share.
struct CapturePlan {
  Window window() const { return {start_ps, stop_ps}; }

  uint64_t serial = 0;
  v1::CaptureOptions options;
  absl::Duration attach_timeout;
  CaptureClock clock;
  std::filesystem::path scratch_folder;
  Spool* spool = nullptr;
  std::unique_ptr<CounterSampler> counters;  // Null if none are wanted.
  std::atomic<int64_t> start_ps = kNeverPs;
  std::atomic<int64_t> stop_ps = kNeverPs;
};

// Agents are started this long before the window opens, so that none is late for it.
inline constexpr int64_t kStartLeadPs = 500 * kPsPerMs;

// Takes one process through one capture, on a thread of its own.
class ProcessRecording {
 public:
  enum class Stage { kPreparing, kPrepared, kRecording, kFinished };

  // `is_latecomer`: the process came after the capture began, so a late start is no loss.
  ProcessRecording(const CapturePlan& plan, std::shared_ptr<Agent> agent, uint32_t buffer_bytes,
                   bool is_latecomer);
  ~ProcessRecording();

  Stage stage() const { return stage_; }
  uint32_t buffer_bytes() const { return buffer_bytes_; }
  const Agent& agent() const { return *agent_; }
  v1::Process Report() const;

 private:
  void Run();
  void Record(SharedBuffer& buffer);
  void SendPrepare(const UniqueFd& memfd) const;
  void Deliver(const Chunk& chunk);
  void FollowWindow(abi::Header& header);
  bool IsOver(const abi::Header& header);
  size_t Drain(SharedBuffer& buffer, ProcessConverter& converter);
  void Publish(const SharedBuffer* buffer);

  const CapturePlan& plan_;
  const std::shared_ptr<Agent> agent_;
  const uint32_t buffer_bytes_;
  std::atomic<Stage> stage_ = Stage::kPreparing;

  // The thread's own.
  PlaneOutput output_;
  ProcessFacts facts_;
  bool has_sent_start_ = false;
  int64_t stop_sent_ps_ = kNeverPs;
  int64_t departed_ps_ = kNeverPs;

  mutable absl::Mutex mutex_;
  v1::Process report_ ABSL_GUARDED_BY(mutex_);
  std::thread thread_;
};

}  // namespace planetrace
