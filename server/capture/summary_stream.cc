#include "server/capture/summary_stream.h"

#include <fcntl.h>
#include <sys/resource.h>

#include <condition_variable>
#include <map>
#include <mutex>

#include "absl/cleanup/cleanup.h"
#include "absl/time/clock.h"
#include "proto/base/status.h"
#include "proto/base/units.h"
#include "proto/summary/summarize.h"
#include "proto/xplane/framing.h"

namespace planetrace {
namespace {

// A scan takes a core and up to a few hundred MiB, beside a job that needs both. So a daemon runs
// few at once, and at a low priority.
constexpr int kMostSummariesAtOnce = 2;
constexpr int kSummaryNiceness = 10;

class SummarySlots {
 public:
  // False if it is stopped first.
  bool Take(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    if (!freed_.wait(lock, stop, [this] { return free_ > 0; })) return false;
    --free_;
    return true;
  }
  void Free() {
    const std::lock_guard lock(mutex_);
    ++free_;
    freed_.notify_one();
  }

 private:
  std::mutex mutex_;
  std::condition_variable_any freed_;
  int free_ = kMostSummariesAtOnce;
};

class SummaryStream final : public FrameSource {
 public:
  SummaryStream(FrameSource& capture, v1::SummaryOptions options,
                std::function<std::shared_ptr<SummaryTask>(v1::CaptureReport)> task_for)
      : capture_(capture), options_(std::move(options)), task_for_(std::move(task_for)) {}

  v1::CaptureReport Report() override {
    v1::CaptureReport report = capture_.Report();
    report.set_is_summary(true);
    report.set_finished(result_ != nullptr);
    report.set_spool_bytes(size_);
    return report;
  }

  absl::StatusOr<std::string> Read(uint64_t offset, size_t max_bytes,
                                   absl::Duration patience) override {
    if (result_ == nullptr) RETURN_IF_ERROR(AwaitSummary(patience));
    if (result_ == nullptr || offset == size_) return std::string();
    if (offset > size_) {
      return absl::OutOfRangeError(absl::StrCat("the summary has ", size_, " bytes, not ", offset));
    }
    if (offset < result_->summary.size()) return result_->summary.substr(offset, max_bytes);
    // Frames are small, so one piece takes several.
    std::string piece;
    for (auto extent = detail_.upper_bound(offset);
         extent != detail_.end() && piece.size() < max_bytes; ++extent) {
      const uint64_t left = extent->first - offset - piece.size();
      ASSIGN_OR_RETURN(
          const std::string bytes,
          capture_.Read(extent->second - left, std::min<uint64_t>(left, max_bytes - piece.size()),
                        absl::ZeroDuration()));
      piece += bytes;
      if (bytes.size() < left) break;
    }
    return piece;
  }

 private:
  // Sets `result_`, unless that takes longer than `patience`.
  absl::Status AwaitSummary(absl::Duration patience) {
    const absl::Time deadline = absl::Now() + patience;
    while (task_ == nullptr) {
      v1::CaptureReport report = capture_.Report();
      if (report.finished()) {
        task_ = task_for_(std::move(report));
        break;
      }
      // This waits for more events or for the finish, and renews the lease.
      RETURN_IF_ERROR(capture_.Read(report.spool_bytes(), 0, deadline - absl::Now()).status());
      if (absl::Now() >= deadline) return absl::OkStatus();
    }
    const absl::StatusOr<SummaryTask::Result>* result = task_->Await(deadline - absl::Now());
    if (result == nullptr) return absl::OkStatus();
    if (!result->ok()) {
      return absl::InternalError("the daemon cannot sum up the capture: " +
                                 MessageOf(result->status()));
    }
    result_ = &**result;
    size_ = result_->summary.size();
    std::map<uint32_t, std::vector<const FrameLocation*>> by_process;
    for (const FrameLocation& frame : result_->frames) {
      if (frame.header.process_id() != 0) by_process[frame.header.process_id()].push_back(&frame);
    }
    for (const uint32_t id : options_.detail()) {
      for (const FrameLocation* frame : std::exchange(by_process[id], {})) {
        size_ += EndOfFrame(*frame) - StartOfFrame(*frame);
        detail_[size_] = EndOfFrame(*frame);
      }
    }
    return absl::OkStatus();
  }

  FrameSource& capture_;
  const v1::SummaryOptions options_;
  const std::function<std::shared_ptr<SummaryTask>(v1::CaptureReport)> task_for_;
  std::shared_ptr<SummaryTask> task_;
  const SummaryTask::Result* result_ = nullptr;
  uint64_t size_ = 0;
  std::map<uint64_t, uint64_t> detail_;  // From a frame's end in this stream to that in the spool.
};

}  // namespace

SummaryTask::SummaryTask(std::filesystem::path spool, v1::CaptureReport report,
                         v1::SummaryOptions options)
    : spool_(std::move(spool)),
      report_(std::move(report)),
      options_(std::move(options)),
      thread_([this](const std::stop_token& stop) {
        result_ = Run(stop);
        done_.Notify();
      }) {}

bool SummaryTask::Serves(const v1::SummaryOptions& options) const {
  return options.max_kept() == options_.max_kept() &&
         options.history_until_ns() == options_.history_until_ns();
}

const absl::StatusOr<SummaryTask::Result>* SummaryTask::Await(absl::Duration patience) const {
  return done_.WaitForNotificationWithTimeout(patience) ? &result_ : nullptr;
}

absl::StatusOr<SummaryTask::Result> SummaryTask::Run(const std::stop_token& stop) const {
  static SummarySlots& slots = *new SummarySlots;
  if (!slots.Take(stop)) return absl::CancelledError("the capture was released");
  const absl::Cleanup free_slot = [] { slots.Free(); };
  setpriority(PRIO_PROCESS, gettid(), kSummaryNiceness);
  ASSIGN_OR_RETURN(const File file, File::Open(spool_, O_RDONLY));
  ASSIGN_OR_RETURN(FrameIndex index, IndexFrames(file));
  HostStreams streams = HostStreams::OfHost(report_.host(), report_.start_ns(), report_.stop_ns(),
                                            spool_, index.frames);
  if (index.damaged_bytes > 0) {
    streams.Warn("its summary lacks " + FormatBytes(index.damaged_bytes) +
                 " of events, which the daemon no longer has");
  }
  ASSIGN_OR_RETURN(std::string summary,
                   Summarize(streams, options_, [&] { return stop.stop_requested(); }));
  return Result{std::move(summary), std::move(index.frames)};
}

std::unique_ptr<FrameSource> NewSummaryStream(
    FrameSource& capture, const v1::SummaryOptions& options,
    std::function<std::shared_ptr<SummaryTask>(v1::CaptureReport)> task_for) {
  return std::make_unique<SummaryStream>(capture, options, std::move(task_for));
}

}  // namespace planetrace
