#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "server/capture/process_filter.h"
#include "server/capture/spooled_capture.h"
#include "tests/fleet/host_clock.h"
#include "tests/fleet/host_record.h"

namespace planetrace::fleet {

// The true time of the job's present in each session. The first host to start decides it, so that
// the hosts' events line up only if the client has measured their clocks well.
class Presents {
 public:
  int64_t Of(const std::string& session_id, int64_t proposed_ns) {
    const absl::MutexLock lock(&mutex_);
    return by_session_.try_emplace(session_id, proposed_ns).first->second;
  }

 private:
  absl::Mutex mutex_;
  std::map<std::string, int64_t> by_session_ ABSL_GUARDED_BY(mutex_);
};

// What the captures of one host share.
struct HostContext {
  std::string name;
  HostClock clock;
  HostRecord record;
  bool has_history = false;
  std::filesystem::path spool_folder;
  Presents* presents = nullptr;
};

// Plays a host's record into a real spool, each frame once its time has come. Of the capture's
// options it heeds `only_samples` and `no_samples`.
class SimulatedCapture final : public SpooledCapture {
 public:
  // `host` must outlive it.
  static absl::StatusOr<std::shared_ptr<SimulatedCapture>> Create(const HostContext& host,
                                                                  const v1::PrepareRequest& request,
                                                                  const ProcessFilter& filter);

  // Spools what is due. It is to be called often, by one thread.
  void Advance();
  // For how long its live window has been open. 0 if it has none.
  int64_t RecordedNs() const;
  const std::string& session_id() const { return request_.session_id(); }

  int64_t NowNs() const override { return host_.clock.NowNs(); }
  bool has_clock() const override { return true; }
  absl::Status Start(int64_t start_ns, int64_t stop_ns) override;
  void Stop(int64_t stop_ns) override;
  v1::CaptureReport Report() override;

 private:
  SimulatedCapture(const HostContext& host, const v1::PrepareRequest& request);

  bool is_brief() const { return request_.options().only_samples(); }
  bool records_on() const;
  void Open(int64_t present_ns, Window window) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status SpoolPast(Window window, int64_t shift_ns);
  absl::Status SpoolFuture(Window window, int64_t shift_ns);
  absl::Status Spool(const StoredFrame& frame, Window window, int64_t shift_ns);
  void Finish(const absl::Status& status);

  const HostContext& host_;
  const v1::PrepareRequest request_;
  std::vector<const ProcessRecord*> processes_;

  mutable absl::Mutex mutex_;
  v1::CaptureReport report_ ABSL_GUARDED_BY(mutex_);
  // From the record's time to the host's clock. Set once it has started.
  std::optional<int64_t> shift_ns_ ABSL_GUARDED_BY(mutex_);
  Window window_ ABSL_GUARDED_BY(mutex_);  // In the record's time.

  // The rest is for Advance alone.
  struct Counts {
    uint64_t events = 0;
    uint64_t samples = 0;
  };
  std::map<uint32_t, Counts> counts_;  // By the process's id.
  std::string due_;                    // Frames on their way to the spool.
  bool has_spooled_past_ = false;
  std::vector<const StoredFrame*>
      waiting_;                    // The future that is not spooled yet, the latest first.
  std::vector<StoredFrame> tail_;  // The frames that the stop cuts.
  int64_t tail_stop_ns_ = 0;
};

}  // namespace planetrace::fleet
