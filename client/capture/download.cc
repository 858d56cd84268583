#include "client/capture/download.h"

#include <fcntl.h>
#include <sys/file.h>

#include <map>

#include "proto/base/outcome.h"
#include "proto/base/status.h"
#include "proto/base/text.h"
#include "proto/base/units.h"
#include "proto/stream/stream_check.h"
#include "proto/xplane/frame.h"

namespace planetrace {
namespace {

constexpr uint64_t kAcknowledgeBytes = 1 << 20;
constexpr absl::Duration kRetryPause = absl::Milliseconds(200);
constexpr absl::Duration kMinIdleTimeout = absl::Seconds(1);  // A daemon reports twice a second.
// After the window, a daemon that still answers may take this much longer to hand over the rest.
constexpr absl::Duration kFlushAllowance = absl::Seconds(60);

// A local error gets a code of its own, since its errno's code could be taken for the daemon's.
absl::Status DiskError(const absl::Status& status) { return absl::AbortedError(status.message()); }

}  // namespace

absl::StatusOr<UniqueFd> LockSession(const std::filesystem::path& folder) {
  UniqueFd fd(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  // Any other failure is a file system without locks, which is no reason to refuse.
  if (flock(fd.get(), LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) return fd;
  return absl::FailedPreconditionError("another planetrace is still writing " + folder.string());
}

Download::Download(HostLink& link, TimeSource& time, const std::filesystem::path& folder,
                   v1::Host host, bool can_resume)
    : link_(link), time_(time), folder_(folder), known_(std::move(host)), can_resume_(can_resume) {
  absl::StatusOr<File> file =
      File::Open(folder / known_.stream().file(), O_RDWR | O_CREAT | O_NOFOLLOW);
  if (file.ok()) {
    file_ = *std::move(file);
  } else {
    error_ = DiskError(file.status());
  }
  bytes_ = acknowledged_ = file_.size();
  *report_.mutable_host() = known_;
}

void Download::PlanRepair() {
  if (!file_.is_open()) return;
  bytes_ = SoundLength(file_).value_or(file_.size());
  fallback_offsets_ = {file_.size(), known_.stream().bytes()};
}

void Download::Run(const RetryPolicy& policy) {
  if (file_.is_open()) {
    const absl::Status status = Transfer(policy);
    if (!status.ok()) bytes_ = std::max(file_.size(), known_.stream().bytes());
    if (!status.ok() || LastReport().host().status() != kComplete) CountArrivedEvents();
    const absl::MutexLock lock(&mutex_);
    error_ = status;
    is_complete_ = status.ok();
  }
  is_over_ = true;
}

absl::Status Download::Transfer(const RetryPolicy& policy) {
  absl::Status abandoned = absl::CancelledError("the download was interrupted");
  const auto since = [&](int64_t ns) { return absl::Nanoseconds(time_.NowNs() - ns); };
  int64_t heard_ns = time_.NowNs();  // The last message of any kind.
  int64_t advanced_ns = heard_ns;    // The last that had data, or came while the window was open.
  const auto receive = [&](const v1::ReadResponse& response) {
    RETURN_IF_ERROR(Receive(response));
    heard_ns = time_.NowNs();
    if (!response.data().empty() || policy.is_window_open()) advanced_ns = heard_ns;
    if (since(advanced_ns) > policy.timeout + kFlushAllowance) {
      return absl::DeadlineExceededError("the host does not finish the capture");
    }
    return policy.is_abandoned() ? abandoned : absl::OkStatus();
  };
  v1::ReadRequest request;
  request.set_capture_id(known_.stream().capture_id());
  if (known_.stream().has_summary()) *request.mutable_summary() = known_.stream().summary();
  for (int failures = 0;; ++failures) {
    request.set_offset(bytes_);
    const int64_t began_ns = time_.NowNs();
    // A stream gets half of the timeout, which leaves time to try a new connection.
    absl::Status status =
        link_.Read(request, std::max(policy.timeout / 2, kMinIdleTimeout), receive);
    const v1::CaptureReport report = LastReport();
    if (report.finished() && bytes_ >= report.spool_bytes()) return FinishFile();
    if (policy.is_abandoned()) return abandoned;
    if (const auto later = fallback_offsets_.upper_bound(bytes_);
        absl::IsOutOfRange(status) && later != fallback_offsets_.end()) {
      bytes_ = *later;
      continue;
    }
    if (status.ok()) status = absl::UnavailableError("the daemon ended the download early");
    if (!absl::IsUnavailable(status)) return status;
    if (heard_ns > began_ns) failures = 0;
    if (failures > 0 && since(heard_ns) >= policy.timeout && !policy.is_window_open()) {
      return status;
    }
    {
      const absl::MutexLock lock(&mutex_);
      error_ = status;
    }
    time_.SleepFor(kRetryPause);
  }
}

// Whatever lies past the daemon's last byte is no part of the stream.
absl::Status Download::FinishFile() {
  if (file_.size() > bytes_) RETURN_IF_ERROR(file_.Truncate(bytes_));
  return file_.Sync();
}

absl::Status Download::Receive(const v1::ReadResponse& response) {
  if (response.offset() != bytes_ || response.crc32() != Crc32(response.data())) {
    return absl::UnavailableError("data keeps arriving damaged");
  }
  const absl::Status status = bytes_ == file_.size() ? file_.Append(response.data())
                                                     : file_.WriteAt(bytes_, response.data());
  if (!status.ok()) return DiskError(status);
  bytes_ += response.data().size();
  const absl::MutexLock lock(&mutex_);
  error_ = absl::OkStatus();
  if (response.has_report()) report_ = response.report();
  return absl::OkStatus();
}

// Counts the events in the file itself. The daemon's counts are too high if the download broke off,
// and too low if the daemon has restarted.
void Download::CountArrivedEvents() {
  if (LastReport().is_summary()) return;
  const absl::StatusOr<FrameIndex> index = IndexFrames(file_);
  if (!index.ok()) return;
  std::map<uint32_t, uint64_t> events;
  for (const FrameLocation& frame : index->frames) {
    events[frame.header.process_id()] += frame.header.events();
  }
  const absl::MutexLock lock(&mutex_);
  for (v1::Process& process : *report_.mutable_host()->mutable_processes()) {
    process.set_events(events[process.id()]);
  }
}

void Download::Acknowledge(absl::Duration timeout) {
  if (known_.stream().has_summary()) return;  // The daemon's offsets may not be those of its spool.
  const uint64_t bytes = bytes_;
  if (bytes - acknowledged_ < kAcknowledgeBytes || !file_.Sync().ok()) return;
  v1::ReleaseRequest request;
  request.set_capture_id(known_.stream().capture_id());
  request.set_before_offset(bytes);
  if (link_.Release(request, timeout).ok()) acknowledged_ = bytes;
}

void Download::ReleaseIfComplete(absl::Duration timeout) {
  if (!is_over_ || !error().ok()) return;
  v1::ReleaseRequest request;
  request.set_capture_id(known_.stream().capture_id());
  link_.Release(request, timeout).IgnoreError();  // If it fails, the spool expires.
}

v1::Host Download::Outcome() const {
  const absl::MutexLock lock(&mutex_);
  v1::Host host = report_.host();
  host.set_name(known_.name());
  host.set_address(known_.address());
  *host.mutable_clock() = known_.clock();
  *host.mutable_stream() = known_.stream();
  host.mutable_stream()->set_bytes(bytes_);
  // An older daemon has sent all events instead.
  if (report_.spool_bytes() != 0 && !report_.is_summary()) host.mutable_stream()->clear_summary();
  host.mutable_stream()->set_unfinished(!is_complete_ && !IsRestLost());
  if (host.status().empty()) host.set_status(kComplete);
  if (!is_complete_) MarkIncomplete(host);
  return host;
}

// The host no longer has the bytes, or will not have them, so `fetch` cannot help.
bool Download::IsRestLost() const {
  return !can_resume_ || absl::IsNotFound(error_) || absl::IsOutOfRange(error_);
}

void Download::MarkIncomplete(v1::Host& host) const {
  std::string reason = error_.ok() ? "the download did not finish" : MessageOf(error_);
  if (IsRestLost()) {
    reason = "the rest is lost, since " + reason;
  } else {
    absl::StrAppend(&reason, "; get the rest with: planetrace fetch ", ShellWord(folder_.string()));
  }
  // The status in a report is provisional until the capture has finished.
  if (!report_.finished()) {
    host.clear_status();
    host.clear_reason();
  }
  Degrade(host, bytes_ == 0 && is_over_ ? kFailed : kPartial, ValidUtf8(reason));
  for (v1::Process& process : *host.mutable_processes()) {
    if (process.status() == kSkipped) continue;
    Degrade(process, kPartial, "not all of its host's data has arrived");
  }
}

HostProgress Download::Progress() const {
  const absl::MutexLock lock(&mutex_);
  HostProgress progress{.name = known_.name(),
                        .processes = static_cast<uint64_t>(report_.host().processes_size()),
                        .bytes = bytes_,
                        .is_done = is_over_,
                        .error = MessageOf(error_)};
  for (const v1::Process& process : report_.host().processes()) {
    progress.events += process.events();
    progress.dropped += process.dropped();
  }
  progress.bytes_waiting = std::max(report_.spool_bytes(), progress.bytes) - progress.bytes;
  return progress;
}

v1::CaptureReport Download::LastReport() const {
  const absl::MutexLock lock(&mutex_);
  return report_;
}

absl::Status Download::error() const {
  const absl::MutexLock lock(&mutex_);
  return error_;
}

}  // namespace planetrace
