#include <grpcpp/completion_queue.h>

#include "client/transport/grpc_route.h"
#include "proto/base/contract.h"
#include "proto/base/status.h"
#include "proto/clock/client_clock.h"
#include "proto/profiler.grpc.pb.h"

namespace planetrace {
namespace {

using Stub = v1::Profiler::Stub;

// On a slow link, a burst of clock probes ends after this long, provided that it has kMinTrips.
constexpr int64_t kBurstLimitNs = 100'000'000;
constexpr size_t kMinTrips = 3;

template <typename Response>
absl::StatusOr<Response> CheckVersion(absl::StatusOr<Response> response) {
  if (!response.ok() || response->protocol_version() <= kProtocolVersion) return response;
  return absl::FailedPreconditionError(absl::StrCat(
      "the daemon speaks protocol ", response->protocol_version(), " and this planetrace (",
      PLANETRACE_VERSION ") speaks ", kProtocolVersion, ": upgrade the client"));
}

// Reads a stream with a timeout for each message. gRPC's blocking reader has a deadline only for
// the whole stream, so this is built on the asynchronous one.
class StreamReader {
 public:
  StreamReader(Stub& stub, grpc::ClientContext& context, const v1::ReadRequest& request,
               absl::Duration idle_timeout)
      : context_(context), idle_timeout_(idle_timeout) {
    reader_ = stub.AsyncRead(&context, request, &queue_, this);
    is_open_ = Await();
  }

  bool Next(v1::ReadResponse& response) {
    if (!is_open_) return false;
    reader_->Read(&response, this);
    return is_open_ = Await();
  }

  grpc::Status Finish() {
    if (is_open_) context_.TryCancel();
    grpc::Status status;
    reader_->Finish(&status, this);
    Await();
    return has_timed_out_ ? grpc::Status(grpc::DEADLINE_EXCEEDED, "") : status;
  }

 private:
  bool Await() {
    void* tag = nullptr;
    bool ok = false;
    const gpr_timespec wait =
        gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC),
                     gpr_time_from_millis(absl::ToInt64Milliseconds(idle_timeout_), GPR_TIMESPAN));
    if (queue_.AsyncNext(&tag, &ok, wait) == grpc::CompletionQueue::GOT_EVENT) return ok;
    has_timed_out_ = true;
    context_.TryCancel();
    queue_.Next(&tag, &ok);
    return false;
  }

  grpc::ClientContext& context_;
  const absl::Duration idle_timeout_;
  grpc::CompletionQueue queue_;
  std::unique_ptr<grpc::ClientAsyncReader<v1::ReadResponse>> reader_;
  bool is_open_ = false;
  bool has_timed_out_ = false;
};

class GrpcLink final : public HostLink {
 public:
  GrpcLink(Target target, RouteOptions options) : route_(std::move(target), std::move(options)) {}

  absl::StatusOr<v1::ListProcessesResponse> ListProcesses(const v1::ListProcessesRequest& request,
                                                          Timeout timeout) override {
    return CheckVersion(route_.Unary(&Stub::ListProcesses, request, timeout));
  }
  absl::StatusOr<v1::PrepareResponse> Prepare(const v1::PrepareRequest& request,
                                              Timeout timeout) override {
    return CheckVersion(route_.Unary(&Stub::Prepare, request, timeout));
  }
  absl::StatusOr<v1::ProbePeerResponse> ProbePeer(const v1::ProbePeerRequest& request,
                                                  Timeout timeout) override {
    return route_.Unary(&Stub::ProbePeer, request, timeout);
  }
  absl::Status Start(const v1::StartRequest& request, Timeout timeout) override {
    return route_.Unary(&Stub::Start, request, timeout).status();
  }
  absl::Status Stop(const v1::StopRequest& request, Timeout timeout) override {
    return route_.Unary(&Stub::Stop, request, timeout).status();
  }
  absl::Status Release(const v1::ReleaseRequest& request, Timeout timeout) override {
    return route_.Unary(&Stub::Release, request, timeout).status();
  }

  absl::StatusOr<std::vector<v1::ClockSample>> ProbeClock(const std::string& capture_id, int trips,
                                                          Timeout timeout) override {
    std::vector<v1::ClockSample> samples;
    grpc::ClientContext context;
    const absl::Status status = route_.Call(context, timeout, [&](const auto& channel) {
      Stub stub(channel);
      const auto stream = stub.ProbeClock(&context);
      v1::ProbeClockRequest request;
      request.set_capture_id(capture_id);
      v1::ProbeClockResponse response;
      const int64_t limit_ns = ClientNowNs() + kBurstLimitNs;
      while (trips-- > 0 && (samples.size() < kMinTrips || ClientNowNs() < limit_ns)) {
        const int64_t sent_ns = ClientNowNs();
        if (!stream->Write(request) || !stream->Read(&response)) break;
        const int64_t received_ns = ClientNowNs();
        v1::ClockSample& sample = samples.emplace_back();
        sample.set_sent_ns(sent_ns);
        sample.set_remote_ns(response.time_ns());
        sample.set_received_ns(received_ns);
      }
      stream->WritesDone();
      return stream->Finish();
    });
    if (!samples.empty()) return samples;
    return status.ok() ? absl::UnavailableError("the daemon did not tell the time") : status;
  }

  absl::Status Read(const v1::ReadRequest& request, Timeout idle_timeout,
                    const Receiver& receive) override {
    absl::Status received;
    grpc::ClientContext context;
    const absl::Status status = route_.Stream(context, idle_timeout, [&](const auto& channel) {
      Stub stub(channel);
      StreamReader reader(stub, context, request, idle_timeout);
      for (v1::ReadResponse response; received.ok() && reader.Next(response);) {
        received = receive(response);
      }
      return reader.Finish();
    });
    return received.ok() ? status : received;
  }

  void CancelCalls() override { route_.CancelCalls(); }

 private:
  GrpcRoute route_;
};

}  // namespace

std::unique_ptr<HostLink> NewGrpcLink(Target target, RouteOptions options) {
  return std::make_unique<GrpcLink>(std::move(target), std::move(options));
}

}  // namespace planetrace
