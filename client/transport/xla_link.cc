#include <fcntl.h>
#include <google/protobuf/io/coded_stream.h>

#include <thread>

#include "absl/synchronization/mutex.h"
#include "client/import/imported_host.h"
#include "client/import/xspace_import.h"
#include "client/transport/xla_server.h"
#include "proto/base/outcome.h"
#include "proto/base/status.h"
#include "proto/base/text.h"
#include "proto/base/units.h"
#include "proto/clock/client_clock.h"
#include "proto/xplane.pb.h"
#include "proto/xplane/vocabulary.h"

namespace planetrace {
namespace {

constexpr int kXlaClockTrips = 4;
constexpr absl::Duration kXlaReportPeriod = absl::Milliseconds(250);
constexpr uint64_t kXlaPieceBytes = 1 << 20;
// The protocol needs a duration, so a window with no end gets a week, and Terminate ends it.
constexpr int64_t kOpenEndedMs = 7 * 86'400'000LL;

// A request with every tracer off, which the server answers at once.
tensorflow::ProfileRequest EmptyProfileRequest() {
  tensorflow::ProfileRequest request;
  request.set_session_id("planetrace-" + RandomId());
  request.mutable_opts()->set_version(1);
  return request;
}

// What a profile with no events tells of its server.
struct XlaIdentity {
  v1::Host host;
  v1::ClockSample clock;
};

v1::Host XlaHostOf(const tensorflow::profiler::XSpace& space) {
  v1::Host host;
  if (!space.hostnames().empty()) host.set_name(space.hostnames(0) + "-xla");
  host.set_status(kComplete);
  v1::Process& process = *host.add_processes();
  process.set_id(ImportedHost::kProcessId);
  process.set_rank(kNoRank);
  process.set_local_rank(kNoRank);
  process.set_status(kComplete);
  process.set_command("XLA profiler server");
  return host;
}

uint64_t PlaneNumber(const tensorflow::profiler::XSpace& space, absl::string_view name) {
  for (const auto& plane : space.planes()) {
    for (const auto& entry : plane.stats()) {
      const auto key = plane.stat_metadata().find(entry.metadata_id());
      if (key == plane.stat_metadata().end() || key->second.name() != name) continue;
      return entry.has_int64_value() ? entry.int64_value() : entry.uint64_value();
    }
  }
  return 0;
}

// The first few of an XSpace's `errors`. Its planes are skipped, since parsing them would take many
// times their size in memory.
std::vector<std::string> ProfilerErrorsIn(const std::string& space) {
  constexpr size_t kMaxErrors = 16;
  constexpr uint32_t kLengthDelimited = 2;  // The wire type of all of XSpace's fields.
  google::protobuf::io::CodedInputStream input(reinterpret_cast<const uint8_t*>(space.data()),
                                               static_cast<int>(space.size()));
  std::vector<std::string> errors;
  while (errors.size() < kMaxErrors) {
    const uint32_t tag = input.ReadTag();
    int size = 0;
    if ((tag & 7) != kLengthDelimited || !input.ReadVarintSizeAsInt(&size)) break;
    const bool is_error = tag >> 3 == tensorflow::profiler::XSpace::kErrorsFieldNumber;
    std::string text;
    if (!(is_error ? input.ReadString(&text, size) : input.Skip(size))) break;
    if (is_error) errors.push_back(ValidUtf8(text));
  }
  return errors;
}

absl::StatusOr<Session> ImportReply(std::string space) {
  ASSIGN_OR_RETURN(const TemporaryFolder folder, TemporaryFolder::Create());
  const std::filesystem::path path = folder.path() / "reply.xplane.pb";
  RETURN_IF_ERROR(ReplaceFile(path, std::exchange(space, {})));
  std::vector<InputFile> parts;
  ASSIGN_OR_RETURN(InputFile input, InputFile::Open(path));
  parts.push_back(std::move(input));
  return ImportXSpace(parts, "");
}

// A worker thread makes one Profile call for the whole window, and converts the reply to frames.
// Read then serves those as a daemon serves its spool.
class XlaLink final : public HostLink {
 public:
  explicit XlaLink(std::unique_ptr<XlaServer> server) : server_(std::move(server)) {}
  ~XlaLink() override { Abandon(); }

  absl::StatusOr<v1::ListProcessesResponse> ListProcesses(
      const v1::ListProcessesRequest& /*request*/, Timeout timeout) override {
    v1::ListProcessesResponse response;
    ASSIGN_OR_RETURN(XlaIdentity identity, Identify(timeout));
    *response.mutable_host() = std::move(identity.host);
    response.set_daemon_id(request_.session_id());
    return response;
  }

  absl::StatusOr<v1::PrepareResponse> Prepare(const v1::PrepareRequest& request,
                                              Timeout timeout) override {
    ASSIGN_OR_RETURN(const XlaIdentity identity, Identify(timeout));
    const absl::MutexLock lock(&mutex_);
    const v1::CaptureOptions& wanted = request.options();
    tensorflow::ProfileOptions& options = *request_.mutable_opts();
    options.set_host_tracer_level(wanted.level() != 0 ? wanted.level() : 2);
    options.set_device_tracer_level(wanted.no_gpu() ? 0 : 1);
    options.set_python_tracer_level(wanted.python() ? 1 : 0);
    options.set_enable_hlo_proto(true);
    options.set_include_dataset_ops(true);
    *report_.mutable_host() = identity.host;
    v1::PrepareResponse response;
    response.set_capture_id(request_.session_id());
    *response.mutable_host() = identity.host;
    return response;
  }

  absl::StatusOr<std::vector<v1::ClockSample>> ProbeClock(const std::string& /*capture_id*/,
                                                          int trips, Timeout timeout) override {
    std::vector<v1::ClockSample> samples;
    for (int trip = 0; trip < std::min(trips, kXlaClockTrips); ++trip) {
      ASSIGN_OR_RETURN(const XlaIdentity identity, Identify(timeout));
      samples.push_back(identity.clock);
    }
    return samples;
  }

  absl::StatusOr<v1::ProbePeerResponse> ProbePeer(const v1::ProbePeerRequest& /*request*/,
                                                  Timeout /*timeout*/) override {
    return v1::ProbePeerResponse();
  }

  absl::Status Start(const v1::StartRequest& request, Timeout /*timeout*/) override {
    const absl::MutexLock lock(&mutex_);
    const int64_t duration_ms =
        request.stop_ns() == 0
            ? kOpenEndedMs
            : std::max<int64_t>(1, (request.stop_ns() - request.start_ns() + 500'000) / 1'000'000);
    request_.set_duration_ms(duration_ms);
    request_.mutable_opts()->set_duration_ms(duration_ms);
    request_.mutable_opts()->set_start_timestamp_ns(request.start_ns());
    report_.set_start_ns(request.start_ns());
    report_.set_stop_ns(request.start_ns() + duration_ms * 1'000'000);
    is_running_ = true;
    worker_ = std::thread([this] { ProfileAndImport(); });
    return absl::OkStatus();
  }

  absl::Status Stop(const v1::StopRequest& request, Timeout timeout) override {
    {
      const absl::MutexLock lock(&mutex_);
      if (!is_running_) return absl::OkStatus();
    }
    RETURN_IF_ERROR(server_->Terminate(request_.session_id(), timeout));
    const absl::MutexLock lock(&mutex_);
    report_.set_stop_ns(request.stop_ns());
    return absl::OkStatus();
  }

  absl::Status Read(const v1::ReadRequest& request, Timeout /*idle_timeout*/,
                    const Receiver& receive) override {
    if (request.capture_id() != request_.session_id()) {
      return absl::NotFoundError("an XLA profiler server keeps no profile for later");
    }
    for (uint64_t offset = request.offset();;) {
      v1::ReadResponse response;
      {
        const absl::MutexLock lock(&mutex_);
        AwaitFinish();
        *response.mutable_report() = report_;
        if (offset < frames_.size()) {
          ASSIGN_OR_RETURN(
              *response.mutable_data(),
              frames_.ReadAt(offset, std::min(kXlaPieceBytes, frames_.size() - offset)));
        }
      }
      response.set_offset(offset);
      response.set_crc32(Crc32(response.data()));
      RETURN_IF_ERROR(receive(response));
      offset += response.data().size();
      const v1::CaptureReport& report = response.report();
      if (report.finished() && offset >= report.spool_bytes()) return absl::OkStatus();
    }
  }

  absl::Status Release(const v1::ReleaseRequest& request, Timeout /*timeout*/) override {
    if (!request.has_before_offset()) Abandon();
    return absl::OkStatus();
  }

  bool IsDaemon() const override { return false; }
  void CancelCalls() override { server_->CancelCalls(); }

 private:
  // The protocol has no call for the time, but every profile says when it started.
  absl::StatusOr<XlaIdentity> Identify(Timeout timeout) {
    const tensorflow::ProfileRequest request = EmptyProfileRequest();
    XlaIdentity identity;
    identity.clock.set_sent_ns(ClientNowNs());
    ASSIGN_OR_RETURN(const std::string bytes, server_->Profile(request, timeout));
    identity.clock.set_received_ns(ClientNowNs());
    tensorflow::profiler::XSpace space;
    if (!space.ParseFromString(bytes) || PlaneNumber(space, stat::kProfileStartTime) == 0) {
      return absl::FailedPreconditionError(
          "this server's profiles do not say when they began, so they cannot be aligned");
    }
    identity.clock.set_remote_ns(static_cast<int64_t>(PlaneNumber(space, stat::kProfileStartTime)));
    identity.host = XlaHostOf(space);
    identity.host.mutable_processes(0)->set_pid(
        static_cast<int32_t>(PlaneNumber(space, "process_id")));
    return identity;
  }

  // Runs on `worker_`, for the whole window.
  void ProfileAndImport() {
    absl::StatusOr<std::string> space = server_->Profile(request_, absl::InfiniteDuration());
    if (!space.ok()) return Finish(space.status(), {});
    const std::vector<std::string> errors = ProfilerErrorsIn(*space);
    Finish(ImportReply(*std::move(space)), errors);
  }

  void Finish(const absl::StatusOr<Session>& session, const std::vector<std::string>& errors) {
    // The imported session's folder is temporary, but a file that is open stays readable.
    absl::StatusOr<File> frames =
        session.ok() ? File::Open(session->stream(0).path, O_RDONLY) : session.status();
    const absl::MutexLock lock(&mutex_);
    v1::Host& host = *report_.mutable_host();
    v1::Process& process = *host.mutable_processes(0);
    if (frames.ok()) {
      frames_ = *std::move(frames);
      const v1::Host& imported = session->host(0);
      process.set_events(imported.processes(0).events());
      if (process.pid() == 0) process.set_pid(imported.processes(0).pid());
      *host.mutable_notes() = imported.notes();
      for (const std::string& error : errors) Degrade(host, kPartial, kProfilerErrorNote + error);
      if (process.events() == 0)
        Degrade(host, kPartial, "no events: capture while the job is busy");
      const int64_t late_ns = session->manifest().start_ns() - report_.start_ns();
      if (late_ns >= kLatenessLimitNs) {
        Degrade(host, kPartial,
                absl::StrCat("its profiler began ", FormatNanoseconds(late_ns),
                             " late, so its window is not the other hosts': capture again"));
      }
    } else {
      Degrade(host, kFailed, frames.status().message());
      Degrade(process, kFailed, "its server gave no profile");
    }
    report_.set_spool_bytes(frames_.size());
    report_.set_finished(true);
    is_running_ = false;
  }

  // Waits for the profile, but no longer than until the next report is due.
  void AwaitFinish() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const auto is_finished = +[](bool* is_running) { return !*is_running; };
    mutex_.AwaitWithTimeout(absl::Condition(is_finished, &is_running_), kXlaReportPeriod);
  }

  void Abandon() {
    {
      const absl::MutexLock lock(&mutex_);
      // It is repeated, since the worker may not have begun its call yet.
      for (; is_running_; AwaitFinish()) server_->CancelCalls();
    }
    if (worker_.joinable()) worker_.join();
  }

  const std::unique_ptr<XlaServer> server_;
  tensorflow::ProfileRequest request_ = EmptyProfileRequest();  // Fixed from Start on.
  std::thread worker_;

  absl::Mutex mutex_;
  bool is_running_ ABSL_GUARDED_BY(mutex_) = false;
  v1::CaptureReport report_ ABSL_GUARDED_BY(mutex_);
  File frames_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

std::unique_ptr<HostLink> NewXlaLink(std::unique_ptr<XlaServer> server) {
  return std::make_unique<XlaLink>(std::move(server));
}

}  // namespace planetrace
