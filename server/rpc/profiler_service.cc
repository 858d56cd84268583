#include "server/rpc/profiler_service.h"

#include <algorithm>
#include <chrono>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_replace.h"
#include "proto/base/contract.h"
#include "proto/base/pod.h"
#include "proto/base/process_choice.h"
#include "proto/base/secrets.h"
#include "proto/base/short_reports.h"
#include "proto/base/status.h"
#include "proto/base/text.h"
#include "proto/profiler.grpc.pb.h"
#include "proto/xplane/frame.h"
#include "server/agents/descriptors.h"
#include "server/log.h"
#include "server/rpc/relay_service.h"

namespace planetrace {
namespace {

using grpc::ServerContext;
using SteadyClock = std::chrono::steady_clock;

constexpr auto kReportPeriod = std::chrono::milliseconds(500);
// Small at first, so that even a link that keeps breaking makes headway.
constexpr size_t kFirstPieceBytes = 4 << 10;
constexpr size_t kMaxPieceBytes = 64 << 10;

absl::Status CheckProtocol(uint32_t version, const v1::ProcessFilter& filter) {
  if (version <= ProtocolVersionFor(filter)) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      "the client speaks protocol ", version, " and this planetraced (" PLANETRACE_VERSION ") ",
      "speaks ", kProtocolVersion, ": upgrade the daemon"));
}

// Such as "10.0.0.7:40112 certificate=alice".
std::string DescribePeer(const grpc::ServerContextBase& context) {
  std::string text = absl::StrReplaceAll(
      context.peer(), {{"ipv4:", ""}, {"ipv6:", ""}, {"%5B", "["}, {"%5D", "]"}});
  if (const auto identity = context.auth_context()) {
    for (const grpc::string_ref& name : identity->FindPropertyValues("x509_common_name")) {
      absl::StrAppend(&text, " certificate=", ValidUtf8({name.data(), name.size()}));
    }
  }
  return text;
}

// At most one line a second, so that strangers cannot fill the log.
void LogRefusal(const grpc::ServerContextBase& context, const absl::Status& why) {
  static LogLimiter limiter(absl::Seconds(1));
  if (!limiter.IsDue()) return;
  Log(Severity::kWarning, "refused", {{"caller", DescribePeer(context)}, {"why", MessageOf(why)}});
}

absl::Status StreamSpool(const ServerContext& context, FrameSource& capture,
                         const v1::ReadRequest& request,
                         grpc::ServerWriter<v1::ReadResponse>& writer) {
  uint64_t offset = request.offset();
  ReportShortener shortener;
  SteadyClock::time_point report_due = SteadyClock::now();
  size_t piece_bytes = kFirstPieceBytes;
  while (!context.IsCancelled()) {
    v1::ReadResponse response;
    const absl::Duration patience = absl::FromChrono(report_due - SteadyClock::now());
    ASSIGN_OR_RETURN(*response.mutable_data(),
                     capture.Read(offset, piece_bytes, std::max(patience, absl::ZeroDuration())));
    response.set_offset(offset);
    response.set_crc32(Crc32(response.data()));
    offset += response.data().size();
    if (response.data().empty() || SteadyClock::now() >= report_due) {
      *response.mutable_report() = capture.Report();
      if (request.has_summary()) shortener.Shorten(*response.mutable_report());
      report_due = SteadyClock::now() + kReportPeriod;
    }
    if (!writer.Write(response)) break;
    if (response.report().finished() && offset >= response.report().spool_bytes()) {
      return absl::OkStatus();
    }
    if (response.data().size() == piece_bytes) {
      piece_bytes = std::min(2 * piece_bytes, kMaxPieceBytes);
    }
  }
  return absl::CancelledError("the reader went away");
}

class ProfilerService final : public RelayService {
 public:
  ProfilerService(const Backend& backend, AccessPolicy policy)
      : RelayService(backend.relay, policy),
        backend_(backend),
        coordinator_(*backend.coordinator),
        policy_(std::move(policy)) {}

  grpc::Status ListProcesses(ServerContext* context, const v1::ListProcessesRequest* request,
                             v1::ListProcessesResponse* response) override {
    return Admit(*context, [&](const Caller& caller) {
      RETURN_IF_ERROR(CheckProtocol(request->protocol_version(), request->filter()));
      RETURN_IF_ERROR(CheckDescriptors());  // Or the list would lack those that wait.
      ASSIGN_OR_RETURN(*response, coordinator_.ListProcesses(caller, *request));
      response->set_protocol_version(kProtocolVersion);
      if (request->diagnose()) DescribePeerClock(*response->add_findings());
      return absl::OkStatus();
    });
  }

  grpc::Status Prepare(ServerContext* context, const v1::PrepareRequest* request,
                       v1::PrepareResponse* response) override {
    return Admit(*context, [&](const Caller& caller) {
      RETURN_IF_ERROR(CheckProtocol(request->protocol_version(), request->filter()));
      RETURN_IF_ERROR(CheckDescriptors());
      const auto is_cancelled = [&] { return context->IsCancelled(); };
      ASSIGN_OR_RETURN(*response, coordinator_.Prepare(caller, *request, is_cancelled));
      response->set_protocol_version(kProtocolVersion);
      if (is_cancelled()) {  // Nobody will learn its id, so it would record for nobody.
        v1::ReleaseRequest release;
        release.set_capture_id(response->capture_id());
        return coordinator_.Release(caller, release);
      }
      if (backend_.peer_clock == nullptr) return absl::OkStatus();
      ASSIGN_OR_RETURN(const auto capture, coordinator_.Find(caller, response->capture_id()));
      response->mutable_peer()->set_secret(capture->peer_secret());
      for (const std::string& address : backend_.peer_clock->ReachableAddresses()) {
        response->mutable_peer()->add_addresses(address);
      }
      return absl::OkStatus();
    });
  }

  grpc::Status ProbeClock(
      ServerContext* context,
      grpc::ServerReaderWriter<v1::ProbeClockResponse, v1::ProbeClockRequest>* stream) override {
    return Admit(*context, [&](const Caller& caller) {
      v1::ProbeClockRequest request;
      if (!stream->Read(&request)) return absl::OkStatus();
      ASSIGN_OR_RETURN(const auto capture, FindClock(caller, request.capture_id()));
      v1::ProbeClockResponse response;
      do {
        response.set_time_ns(capture->NowNs());
      } while (stream->Write(response) && stream->Read(&request));
      return absl::OkStatus();
    });
  }

  grpc::Status ProbePeer(ServerContext* context, const v1::ProbePeerRequest* request,
                         v1::ProbePeerResponse* response) override {
    return Admit(*context, [&](const Caller& caller) {
      ASSIGN_OR_RETURN(const auto capture, FindClock(caller, request->capture_id()));
      ASSIGN_OR_RETURN(*response, ProbePeerClock(*capture, request->peer()));
      return absl::OkStatus();
    });
  }

  grpc::Status Start(ServerContext* context, const v1::StartRequest* request,
                     v1::StartResponse* /*response*/) override {
    return Admit(*context, [&](const Caller& caller) {
      ASSIGN_OR_RETURN(const auto capture, coordinator_.Find(caller, request->capture_id()));
      return capture->Start(request->start_ns(), request->stop_ns());
    });
  }

  grpc::Status Stop(ServerContext* context, const v1::StopRequest* request,
                    v1::StopResponse* /*response*/) override {
    return Admit(*context, [&](const Caller& caller) {
      ASSIGN_OR_RETURN(const auto capture, coordinator_.Find(caller, request->capture_id()));
      capture->Stop(request->stop_ns());
      return absl::OkStatus();
    });
  }

  grpc::Status Read(ServerContext* context, const v1::ReadRequest* request,
                    grpc::ServerWriter<v1::ReadResponse>* writer) override {
    return Admit(*context, [&](const Caller& caller) {
      ASSIGN_OR_RETURN(const auto capture, coordinator_.Find(caller, request->capture_id()));
      const auto summary = request->has_summary() ? capture->Summary(request->summary()) : nullptr;
      return StreamSpool(*context, summary ? *summary : *capture, *request, *writer);
    });
  }

  grpc::Status Release(ServerContext* context, const v1::ReleaseRequest* request,
                       v1::ReleaseResponse* /*response*/) override {
    return Admit(*context,
                 [&](const Caller& caller) { return coordinator_.Release(caller, *request); });
  }

  grpc::Status Resolve(ServerContext* context, const v1::ResolveRequest* request,
                       v1::ResolveResponse* response) override {
    return Admit(*context, [&](const Caller& /*caller*/) {
      ASSIGN_OR_RETURN(const Address address, ParseAddress(request->name(), kDefaultPort));
      ASSIGN_OR_RETURN(const auto found, backend_.relay.ResolveAllowed(address));
      for (const SocketAddress& one : found) response->add_addresses(one.Numeric().ToString());
      return absl::OkStatus();
    });
  }

 private:
  grpc::Status Admit(const ServerContext& context,
                     absl::FunctionRef<absl::Status(const Caller&)> serve) const {
    return AdmitUnder(policy_, context, serve);
  }

  // A capture that outlived a restart of the daemon has lost its clock.
  absl::StatusOr<std::shared_ptr<Capture>> FindClock(const Caller& caller, const std::string& id) {
    ASSIGN_OR_RETURN(std::shared_ptr<Capture> capture, coordinator_.Find(caller, id));
    if (capture->has_clock()) return capture;
    return absl::FailedPreconditionError("the clock of this capture no longer runs");
  }

  void DescribePeerClock(v1::Finding& finding) const {
    finding.set_subject("clock");
    finding.set_text(backend_.peer_clock == nullptr
                         ? "no --peer-listen: unless another host has it, clocks are probed from "
                           "the client, with a wider bound"
                         : "answers peers on UDP " + backend_.peer_clock->address().ToString());
  }

  const Backend& backend_;
  Coordinator& coordinator_;
  const AccessPolicy policy_;
};

}  // namespace

grpc::Status AdmitUnder(const AccessPolicy& policy, const grpc::ServerContextBase& context,
                        absl::FunctionRef<absl::Status(const Caller&)> serve) {
  const auto pod = context.client_metadata().find(kPodHeader);
  if (pod != context.client_metadata().end() && !policy.pod.empty() && pod->second != policy.pod) {
    return {grpc::FAILED_PRECONDITION, "the port belongs to the daemon of another pod on its node"};
  }
  const auto header = context.client_metadata().find(kTokenHeader);
  absl::Status status =
      policy.Check(header == context.client_metadata().end()
                       ? absl::string_view()
                       : absl::string_view(header->second.data(), header->second.size()));
  if (status.ok()) {
    status = serve({policy.only_uid,
                    policy.description.empty() ? DescribePeer(context) : policy.description,
                    policy.reader, policy.why_no_reader});
  } else {
    LogRefusal(context, status);
  }
  const bool is_challenge =
      absl::IsUnauthenticated(status) && pod != context.client_metadata().end();
  return {static_cast<grpc::StatusCode>(status.code()), MessageOf(status),
          is_challenge ? policy.challenge : ""};
}

std::unique_ptr<grpc::Service> NewProfilerService(const Backend& backend, AccessPolicy policy) {
  return std::make_unique<ProfilerService>(backend, std::move(policy));
}

}  // namespace planetrace
