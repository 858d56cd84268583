#include "client/transport/grpc_calls.h"
#include "client/transport/grpc_route.h"
#include "proto/base/contract.h"

namespace planetrace {
namespace {

class GrpcLink final : public HostLink {
 public:
  GrpcLink(Target target, RouteOptions options) : route_(std::move(target), std::move(options)) {}

  Reply<v1::ListProcessesResponse> ListProcesses(const v1::ListProcessesRequest& request,
                                                 Timeout timeout) override {
    return CheckVersion(Ask<v1::ListProcessesResponse>("ListProcesses", request, timeout));
  }
  Reply<v1::PrepareResponse> Prepare(const v1::PrepareRequest& request, Timeout timeout) override {
    return CheckVersion(Ask<v1::PrepareResponse>("Prepare", request, timeout));
  }
  Reply<v1::ProbePeerResponse> ProbePeer(const v1::ProbePeerRequest& request,
                                         Timeout timeout) override {
    return Ask<v1::ProbePeerResponse>("ProbePeer", request, timeout);
  }
  Task<absl::Status> Start(const v1::StartRequest& request, Timeout timeout) override {
    return Tell<v1::StartResponse>("Start", request, timeout);
  }
  Task<absl::Status> Stop(const v1::StopRequest& request, Timeout timeout) override {
    return Tell<v1::StopResponse>("Stop", request, timeout);
  }
  Task<absl::Status> Release(const v1::ReleaseRequest& request, Timeout timeout) override {
    return Tell<v1::ReleaseResponse>("Release", request, timeout);
  }

  Reply<std::vector<v1::ClockSample>> ProbeClock(const std::string& capture_id, int trips,
                                                 Timeout timeout) override {
    std::vector<v1::ClockSample> samples;
    const auto probe = [&](const auto& channel, grpc::ClientContext& context) {
      return CallProbeClock(channel, context, capture_id, trips, samples);
    };
    const absl::Status status = co_await route_.Run(timeout, /*has_deadline=*/true, probe);
    if (!samples.empty()) co_return samples;
    co_return status.ok() ? absl::UnavailableError("the daemon did not tell the time") : status;
  }

  Task<absl::Status> Read(const v1::ReadRequest& request, Timeout idle_timeout,
                          const Receiver& receive) override {
    absl::Status received;
    const auto take = [&](const v1::ReadResponse& response) {
      received = receive(response);
      return received.ok();
    };
    const auto read = [&](const auto& channel, grpc::ClientContext& context) {
      return CallRead(channel, context, request, idle_timeout, take);
    };
    const absl::Status status = co_await route_.Run(idle_timeout, /*has_deadline=*/false, read);
    co_return received.ok() ? status : received;
  }

  Task<absl::Status> Ping(Timeout timeout) override { return route_.Ping(timeout); }
  void CancelCalls() override { route_.CancelCalls(); }

 private:
  template <typename Response>
  Reply<Response> Ask(const char* method, const google::protobuf::MessageLite& request,
                      Timeout timeout) {
    Response response;
    CO_RETURN_IF_ERROR(co_await route_.Ask(DaemonMethod(method), request, response, timeout));
    co_return std::move(response);
  }

  template <typename Response>
  Task<absl::Status> Tell(const char* method, const google::protobuf::MessageLite& request,
                          Timeout timeout) {
    Response response;
    co_return co_await route_.Ask(DaemonMethod(method), request, response, timeout);
  }

  template <typename Response>
  static Reply<Response> CheckVersion(Reply<Response> reply) {
    absl::StatusOr<Response> response = co_await reply;
    if (!response.ok() || response->protocol_version() <= kProtocolVersion) {
      co_return std::move(response);
    }
    co_return absl::FailedPreconditionError(absl::StrCat(
        "the daemon speaks protocol ", response->protocol_version(), " and this planetrace (",
        PLANETRACE_VERSION ") speaks ", kProtocolVersion, ": upgrade the client"));
  }

  GrpcRoute route_;
};

}  // namespace

std::unique_ptr<HostLink> NewGrpcLink(Target target, RouteOptions options) {
  return std::make_unique<GrpcLink>(std::move(target), std::move(options));
}

}  // namespace planetrace
