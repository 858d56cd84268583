#pragma once

#include <filesystem>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "server/recording/buffer_budget.h"
#include "server/recording/daemon_clock.h"
#include "server/recording/scheduler.h"
#include "server/recording/subscription.h"

namespace planetrace {

// What all of a daemon's recordings share.
struct RecordingContext {
  Scheduler& scheduler;
  DaemonClock& clock;
  BufferBudget& budget;
  std::filesystem::path scratch_folder;
  // With a history, a buffer outlasts its captures. So it has room for the largest, but only a
  // part of that is in use at a time: see SharedBuffer::Allow.
  bool keeps_history = false;
};

// One process's events, for as long as the process is connected. Subscribers come and go:
//
//   shared buffer --> converter --> chunk --+--> the slice of one window and selection --> capture
//                                           +--> another slice --------------------------> capture
//
// The agent runs the union of what they ask for, and each record is read and converted once. With
// no subscriber, the recording holds neither buffer nor thread. With some, but few events, it
// sleeps until the job rings for a new chunk, and otherwise wakes twice a second.
class Recording : private PlaneOutput {
 public:
  Recording(const RecordingContext& context, std::shared_ptr<Agent> agent);
  // Every subscriber must have had its last report.
  ~Recording() override;

  const Agent& agent() const { return *agent_; }
  const std::shared_ptr<Agent>& shared_agent() const { return agent_; }

  // Any thread may call these. Wake is due after Subscribe, whenever a window moves, and when the
  // agent leaves or says anything, kStarted included.
  void Subscribe(const SubscriptionRequest& request);
  void Wake();
  // A process that has said hello waits for the answer, which it gets once all the subscriptions
  // that `subscribe_all` makes have begun.
  void AnswerHello(absl::FunctionRef<void()> subscribe_all);

 private:
  using Subscriptions = std::list<Subscription>;

  Pause Step();
  void ReadClock();
  void AdmitWaiting();
  void FollowWindows();
  bool HasBriefSubscription() const;
  bool MustWait(const SubscriptionRequest& request) const;
  absl::Status Admit(Subscription& subscription);
  absl::Status OpenBuffer(const SubscriptionRequest& request);
  uint64_t ShareFor(const SubscriptionRequest& request) const;
  void ResizeBuffer(uint64_t bytes);
  void GrowBufferForThreads();
  void CloseBuffer();
  bool AllWriteLittle() const;
  void Flush();
  absl::StatusOr<std::optional<uint32_t>> ChooseAccount();
  void UpdateSelections();
  SharedBuffer::Drained Drain();
  void ConcludeThoseOver();
  Pause PauseAfter(SharedBuffer::Drained drained);
  absl::Duration UntilNextDue() const;

  void Deliver(ConvertedChunk converted) override;
  void Count(Irregularity kind, Selection needs, std::optional<Span> span) override;

  const RecordingContext& context_;
  const std::shared_ptr<Agent> agent_;

  absl::Mutex mutex_;
  std::vector<SubscriptionRequest> requests_ ABSL_GUARDED_BY(mutex_);
  bool is_gathering_ ABSL_GUARDED_BY(mutex_) = false;
  std::optional<uint64_t> new_hello_ ABSL_GUARDED_BY(mutex_);  // Its serial.
  bool has_work_ ABSL_GUARDED_BY(mutex_) = false;

  // Only Step uses the rest, so it needs no lock.
  Subscriptions waiting_;
  Subscriptions active_;
  std::optional<uint64_t> unanswered_hello_;
  uint64_t last_serial_ = 0;
  std::unique_ptr<SharedBuffer>
      buffer_;  // Set while a subscription is active, as is the converter.
  std::unique_ptr<ProcessConverter> converter_;
  bool has_brief_buffer_ = false;  // It is a small one, for brief subscriptions alone.
  std::string corruption_;
  uint32_t names_released_ = 0;
  uint32_t next_account_ = 0;
  // The serials of ended subscriptions whose accounts the agent may still write to, by account.
  std::map<uint32_t, uint64_t> unanswered_stops_;
  int64_t departed_ns_ = kNeverNs;
  int64_t first_full_ns_ = kNeverNs;  // When the buffer was first found with no chunk free.
  int64_t chunk_freed_ns_ = 0;
  int64_t busy_until_ns_ = 0;
  int64_t doorbell_set_ns_ = 0;
  int64_t next_flush_ns_ = 0;
  int64_t next_report_ns_ = 0;

  const std::unique_ptr<Task> task_;  // Last, so that it ends before the rest is destroyed.
};

}  // namespace planetrace
