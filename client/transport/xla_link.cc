#include <fcntl.h>
#include <google/protobuf/io/coded_stream.h>

#include "client/async/event_loop.h"
#include "client/async/worker_pool.h"
#include "client/import/imported_host.h"
#include "client/import/xspace/xspace_import.h"
#include "client/transport/xla_server.h"
#include "proto/base/outcome.h"
#include "proto/base/status.h"
#include "proto/base/text.h"
#include "proto/base/units.h"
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

// Read makes one Profile call for the whole window, converts the reply to frames, and serves those
// as a daemon serves its spool.
class XlaLink final : public HostLink {
 public:
  explicit XlaLink(std::unique_ptr<XlaServer> server) : server_(std::move(server)) {}

  Reply<v1::ListProcessesResponse> ListProcesses(const v1::ListProcessesRequest& /*request*/,
                                                 Timeout timeout) override {
    const absl::StatusOr<XlaIdentity> identity = co_await Identify(timeout);
    CO_RETURN_IF_ERROR(identity.status());
    v1::ListProcessesResponse response;
    *response.mutable_host() = identity->host;
    response.set_daemon_id(request_.session_id());
    co_return response;
  }

  Reply<v1::PrepareResponse> Prepare(const v1::PrepareRequest& request, Timeout timeout) override {
    const absl::StatusOr<XlaIdentity> identity = co_await Identify(timeout);
    CO_RETURN_IF_ERROR(identity.status());
    const v1::CaptureOptions& wanted = request.options();
    tensorflow::ProfileOptions& options = *request_.mutable_opts();
    options.set_host_tracer_level(wanted.level() != 0 ? wanted.level() : 2);
    options.set_device_tracer_level(wanted.no_gpu() ? 0 : 1);
    options.set_python_tracer_level(wanted.python() ? 1 : 0);
    options.set_enable_hlo_proto(true);
    options.set_include_dataset_ops(true);
    report_.Clear();
    frames_ = File();
    *report_.mutable_host() = identity->host;
    v1::PrepareResponse response;
    response.set_capture_id(request_.session_id());
    *response.mutable_host() = identity->host;
    co_return response;
  }

  Reply<std::vector<v1::ClockSample>> ProbeClock(const std::string& /*capture_id*/, int trips,
                                                 Timeout timeout) override {
    std::vector<v1::ClockSample> samples;
    for (int trip = 0; trip < std::min(trips, kXlaClockTrips); ++trip) {
      const absl::StatusOr<XlaIdentity> identity = co_await Identify(timeout);
      CO_RETURN_IF_ERROR(identity.status());
      samples.push_back(identity->clock);
    }
    co_return samples;
  }

  Reply<v1::ProbePeerResponse> ProbePeer(const v1::ProbePeerRequest& /*request*/,
                                         Timeout /*timeout*/) override {
    co_return v1::ProbePeerResponse();
  }

  Task<absl::Status> Start(const v1::StartRequest& request, Timeout /*timeout*/) override {
    const int64_t duration_ms =
        request.stop_ns() == 0
            ? kOpenEndedMs
            : std::max<int64_t>(1, (request.stop_ns() - request.start_ns() + 500'000) / 1'000'000);
    request_.set_duration_ms(duration_ms);
    request_.mutable_opts()->set_duration_ms(duration_ms);
    request_.mutable_opts()->set_start_timestamp_ns(request.start_ns());
    report_.set_start_ns(request.start_ns());
    report_.set_stop_ns(request.start_ns() + duration_ms * 1'000'000);
    co_return absl::OkStatus();
  }

  Task<absl::Status> Stop(const v1::StopRequest& request, Timeout timeout) override {
    if (report_.start_ns() == 0 || report_.finished()) co_return absl::OkStatus();
    CO_RETURN_IF_ERROR(co_await server_->Terminate(request_.session_id(), timeout));
    report_.set_stop_ns(request.stop_ns());
    co_return absl::OkStatus();
  }

  Task<absl::Status> Read(const v1::ReadRequest& request, Timeout /*idle_timeout*/,
                          const Receiver& receive) override {
    if (request.capture_id() != request_.session_id()) {
      co_return absl::NotFoundError("an XLA profiler server keeps no profile for later");
    }
    Wakeup finished;
    TaskGroup profile;
    if (!report_.finished()) profile.Start(ProfileAndImport(finished));
    absl::Status status;
    uint64_t offset = request.offset();
    do {
      if (!report_.finished())
        co_await finished.Wait(EventLoop::Current().NsAfter(kXlaReportPeriod));
      status = Serve(offset, receive);
    } while (status.ok() && (!report_.finished() || offset < frames_.size()));
    if (!report_.finished()) server_->CancelCalls();
    co_await profile.Join();
    co_return status;
  }

  Task<absl::Status> Release(const v1::ReleaseRequest& /*request*/, Timeout /*timeout*/) override {
    co_return absl::OkStatus();
  }

  Task<absl::Status> Ping(Timeout timeout) override { return server_->Ping(timeout); }
  bool IsDaemon() const override { return false; }
  void CancelCalls() override { server_->CancelCalls(); }

 private:
  // The protocol has no call for the time, but every profile says when it started.
  Reply<XlaIdentity> Identify(Timeout timeout) {
    const tensorflow::ProfileRequest request = EmptyProfileRequest();
    XlaIdentity identity;
    const absl::StatusOr<std::string> bytes =
        co_await server_->Profile(request, timeout, &identity.clock);
    CO_RETURN_IF_ERROR(bytes.status());
    tensorflow::profiler::XSpace space;
    if (!space.ParseFromString(*bytes) || PlaneNumber(space, stat::kProfileStartTime) == 0) {
      co_return absl::FailedPreconditionError(
          "this server's profiles do not say when they began, so they cannot be aligned");
    }
    identity.clock.set_remote_ns(static_cast<int64_t>(PlaneNumber(space, stat::kProfileStartTime)));
    identity.host = XlaHostOf(space);
    identity.host.mutable_processes(0)->set_pid(
        static_cast<int32_t>(PlaneNumber(space, "process_id")));
    co_return identity;
  }

  // Passes on the next piece, if there is one, with a report.
  absl::Status Serve(uint64_t& offset, const Receiver& receive) const {
    v1::ReadResponse response;
    *response.mutable_report() = report_;
    if (offset < frames_.size()) {
      ASSIGN_OR_RETURN(*response.mutable_data(),
                       frames_.ReadAt(offset, std::min(kXlaPieceBytes, frames_.size() - offset)));
    }
    response.set_offset(offset);
    response.set_crc32(Crc32(response.data()));
    offset += response.data().size();
    return receive(response);
  }

  Task<> ProfileAndImport(Wakeup& finished) {
    absl::StatusOr<std::string> space =
        co_await server_->Profile(request_, absl::InfiniteDuration(), nullptr);
    std::vector<std::string> errors;
    std::optional<absl::StatusOr<Session>> session;
    const auto convert = [&] {
      if (space.ok()) errors = ProfilerErrorsIn(*space);
      session.emplace(space.ok() ? ImportReply(*std::move(space)) : space.status());
    };
    co_await WorkerPool::ForFiles().Run(convert);
    Finish(*session, errors);
    finished.Set();
  }

  void Finish(const absl::StatusOr<Session>& session, const std::vector<std::string>& errors) {
    // The imported session's folder is temporary, but a file that is open stays readable.
    absl::StatusOr<File> frames =
        session.ok() ? File::Open(session->stream(0).path, O_RDONLY) : session.status();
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
  }

  const std::unique_ptr<XlaServer> server_;
  tensorflow::ProfileRequest request_ = EmptyProfileRequest();
  v1::CaptureReport report_;
  File frames_;
};

}  // namespace

std::unique_ptr<HostLink> NewXlaLink(std::unique_ptr<XlaServer> server) {
  return std::make_unique<XlaLink>(std::move(server));
}

}  // namespace planetrace
