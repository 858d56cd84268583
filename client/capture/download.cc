#include "client/capture/download.h"

#include <fcntl.h>
#include <sys/file.h>

#include <map>

#include "client/async/worker_pool.h"
#include "proto/base/outcome.h"
#include "proto/base/short_reports.h"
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

Download::Download(HostLink& link, const std::filesystem::path& folder, v1::Host host,
                   Options options)
    : link_(link), known_(std::move(host)), options_(std::move(options)) {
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

Task<> Download::PlanRepair() {
  if (!file_.is_open()) co_return;
  uint64_t sound_bytes = 0;
  const auto check = [&] { sound_bytes = SoundLength(file_).value_or(file_.size()); };
  co_await WorkerPool::ForFiles().Run(check);
  bytes_ = sound_bytes;
  fallback_offsets_.insert(file_.size());
  fallback_offsets_.insert(known_.stream().bytes());
}

Task<> Download::Run() {
  if (file_.is_open()) {
    const absl::Status status = co_await Transfer();
    if (!status.ok()) bytes_ = std::max(file_.size(), known_.stream().bytes());
    if (!status.ok() || report_.host().status() != kComplete) co_await CountArrivedEvents();
    error_ = status;
    is_complete_ = status.ok();
  }
  is_over_ = true;
  NoteChange();
}

Task<absl::Status> Download::Transfer() {
  const EventLoop& loop = EventLoop::Current();
  absl::Status abandoned = absl::CancelledError("the download was interrupted");
  const auto since = [&](int64_t ns) { return absl::Nanoseconds(loop.NowNs() - ns); };
  int64_t heard_ns = loop.NowNs();  // The last message of any kind.
  int64_t advanced_ns = heard_ns;   // The last that had data, or came while the window was open.
  const HostLink::Receiver receive = [&](const v1::ReadResponse& response) {
    RETURN_IF_ERROR(Receive(response));
    heard_ns = loop.NowNs();
    if (!response.data().empty() || options_.is_window_open()) advanced_ns = heard_ns;
    if (since(advanced_ns) > options_.timeout + kFlushAllowance) {
      return absl::DeadlineExceededError("the host does not finish the capture");
    }
    return options_.is_abandoned() ? abandoned : absl::OkStatus();
  };
  v1::ReadRequest request;
  request.set_capture_id(known_.stream().capture_id());
  if (known_.stream().has_summary()) *request.mutable_summary() = known_.stream().summary();
  const absl::Duration idle_timeout = std::max(options_.idle_timeout, kMinIdleTimeout);
  for (int failures = 0;; ++failures) {
    request.set_offset(bytes_);
    const int64_t began_ns = loop.NowNs();
    absl::Status status = co_await link_.Read(request, idle_timeout, receive);
    if (report_.finished() && bytes_ >= report_.spool_bytes()) co_return co_await FinishFile();
    if (options_.is_abandoned()) co_return abandoned;
    if (FallBackToEvents(status)) {
      request.clear_summary();
      advanced_ns = heard_ns = loop.NowNs();
      continue;
    }
    const auto later = fallback_offsets_.upper_bound(bytes_);
    if (absl::IsOutOfRange(status) && later != fallback_offsets_.end()) {
      bytes_ = *later;
      continue;
    }
    if (status.ok()) status = absl::UnavailableError("the daemon ended the download early");
    if (!absl::IsUnavailable(status)) co_return status;
    if (heard_ns > began_ns) failures = 0;
    if (failures > 0 && since(heard_ns) >= options_.timeout && !options_.is_window_open()) {
      co_return status;
    }
    SetError(status);
    co_await Sleep(kRetryPause);
  }
}

// The daemon still has the events. But they cannot follow a part of a summary in one file.
bool Download::FallBackToEvents(const absl::Status& status) {
  if (!known_.stream().has_summary() || bytes_ != 0 || file_.size() != 0) return false;
  if (!absl::IsInternal(status) && !absl::IsDeadlineExceeded(status)) return false;
  summary_error_ =
      absl::IsInternal(status) ? MessageOf(status) : "its summary did not come in time";
  known_.mutable_stream()->clear_summary();
  report_.clear_is_summary();
  return true;
}

// Whatever lies past the daemon's last byte is no part of the stream.
Task<absl::Status> Download::FinishFile() {
  if (file_.size() > bytes_) {
    if (const absl::Status cut = file_.Truncate(bytes_); !cut.ok()) co_return DiskError(cut);
  }
  if (report_.is_summary() && !options_.must_sync_summary) co_return absl::OkStatus();
  co_return co_await Sync();
}

// The kernel reports a failed write only once. A later success says nothing of those bytes, so the
// error is kept, and the daemon is never told to free them.
Task<absl::Status> Download::Sync() {
  if (options_.kept_folder.empty()) co_return absl::OkStatus();
  absl::Status status;
  const auto sync = [&] { status = file_.Sync(); };
  co_await WorkerPool::ForFiles().Run(sync);
  if (!status.ok()) sync_error_ = DiskError(status);
  co_return sync_error_;
}

void Download::SetError(absl::Status error) {
  if (error.ok() != error_.ok()) NoteChange();
  error_ = std::move(error);
}

void Download::NoteChange() const {
  if (options_.changed != nullptr) options_.changed->Set();
}

absl::Status Download::Receive(const v1::ReadResponse& response) {
  RETURN_IF_ERROR(sync_error_);
  if (response.offset() != bytes_ || response.crc32() != Crc32(response.data())) {
    return absl::UnavailableError("data keeps arriving damaged");
  }
  const absl::Status status = bytes_ == file_.size() ? file_.Append(response.data())
                                                     : file_.WriteAt(bytes_, response.data());
  if (!status.ok()) return DiskError(status);
  bytes_ += response.data().size();
  SetError(absl::OkStatus());
  if (response.has_report() && known_.stream().has_summary()) {
    UpdateReport(response.report(), report_);
  } else if (response.has_report()) {
    report_ = response.report();
  }
  if (response.report().finished() || IsWorthAcknowledging()) NoteChange();
  return absl::OkStatus();
}

// Counts the events in the file itself. The daemon's counts are too high if the download broke off,
// and too low if the daemon has restarted.
Task<> Download::CountArrivedEvents() {
  if (report_.is_summary()) co_return;
  absl::StatusOr<FrameIndex> index;
  const auto read = [&] { index = IndexFrames(file_); };
  co_await WorkerPool::ForFiles().Run(read);
  if (!index.ok()) co_return;
  std::map<uint32_t, uint64_t> events;
  for (const FrameLocation& frame : index->frames) {
    events[frame.header.process_id()] += frame.header.events();
  }
  for (v1::Process& process : *report_.mutable_host()->mutable_processes()) {
    process.set_events(events[process.id()]);
  }
}

bool Download::IsWorthAcknowledging() const {
  // The offsets of a summary may not be those of the daemon's spool.
  return !known_.stream().has_summary() && bytes_ >= acknowledged_ + kAcknowledgeBytes;
}

Task<> Download::Acknowledge(absl::Duration timeout) {
  if (!IsWorthAcknowledging()) co_return;
  v1::ReleaseRequest request;
  request.set_capture_id(known_.stream().capture_id());
  request.set_before_offset(bytes_);
  absl::Status status = co_await Sync();
  if (status.ok()) status = co_await link_.Release(request, timeout);
  if (status.ok()) acknowledged_ = request.before_offset();
}

Task<> Download::ReleaseIfComplete(absl::Duration timeout) {
  if (!is_over_ || !error_.ok()) co_return;
  v1::ReleaseRequest request;
  request.set_capture_id(known_.stream().capture_id());
  const absl::Status status = co_await link_.Release(request, timeout);
  status.IgnoreError();  // If it fails, the spool expires.
}

v1::Host Download::Outcome() const {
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
  if (!summary_error_.empty())
    AddNote(host, "its events were read in full, since " + summary_error_);
  if (!is_complete_) MarkIncomplete(host);
  return host;
}

// The host no longer has the bytes, or will not have them, so `fetch` cannot help.
bool Download::IsRestLost() const {
  return !options_.can_resume || absl::IsNotFound(error_) || absl::IsOutOfRange(error_);
}

void Download::MarkIncomplete(v1::Host& host) const {
  std::string reason = error_.ok() ? "the download did not finish" : MessageOf(error_);
  if (IsRestLost()) {
    reason = "the rest is lost, since " + reason;
  } else if (!options_.kept_folder.empty()) {
    absl::StrAppend(&reason, "; get the rest with: planetrace fetch ",
                    ShellWord(options_.kept_folder.string()));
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

}  // namespace planetrace
