#include <grpcpp/completion_queue.h>

#include <set>

#include "client/transport/grpc_route.h"
#include "proto/base/contract.h"
#include "proto/base/status.h"
#include "proto/clock/client_clock.h"
#include "proto/profiler.grpc.pb.h"

namespace planetrace {
namespace {

using Stub = v1::Profiler::Stub;

constexpr int64_t kBurstLimitNs = 100'000'000;
constexpr size_t kMinTrips = 3;

template <typename Response>
absl::StatusOr<Response> CheckVersion(absl::StatusOr<Response> response) {
  if (!response.ok() || response->protocol_version() <= kProtocolVersion) return response;
  return absl::FailedPreconditionError(absl::StrCat(
      "the daemon speaks protocol ", response->protocol_version(), " and this planetrace (",
      PLANETRACE_VERSION ") speaks ", kProtocolVersion, ": upgrade the client"));
}

// gRPC's blocking reader has a deadline only for the whole stream, so this uses its other one.
class PatientReader {
 public:
  PatientReader(Stub& stub, grpc::ClientContext& context, const v1::ReadRequest& request,
                absl::Duration silence)
      : context_(context), silence_(silence) {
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
    return fell_silent_ ? grpc::Status(grpc::DEADLINE_EXCEEDED, "") : status;
  }

 private:
  bool Await() {
    void* tag = nullptr;
    bool ok = false;
    const gpr_timespec wait =
        gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC),
                     gpr_time_from_millis(absl::ToInt64Milliseconds(silence_), GPR_TIMESPAN));
    if (queue_.AsyncNext(&tag, &ok, wait) == grpc::CompletionQueue::GOT_EVENT) return ok;
    fell_silent_ = true;
    context_.TryCancel();
    queue_.Next(&tag, &ok);
    return false;
  }

  grpc::ClientContext& context_;
  const absl::Duration silence_;
  grpc::CompletionQueue queue_;
  std::unique_ptr<grpc::ClientAsyncReader<v1::ReadResponse>> reader_;
  bool is_open_ = false;
  bool fell_silent_ = false;
};

class GrpcLink final : public HostLink {
 public:
  explicit GrpcLink(std::unique_ptr<GrpcRoute> route) : route_(std::move(route)) {}

  absl::StatusOr<v1::ListProcessesResponse> ListProcesses(const v1::ListProcessesRequest& request,
                                                          Timeout timeout) override {
    return CheckVersion(Unary(&Stub::ListProcesses, request, timeout));
  }
  absl::StatusOr<v1::PrepareResponse> Prepare(const v1::PrepareRequest& request,
                                              Timeout timeout) override {
    return CheckVersion(Unary(&Stub::Prepare, request, timeout));
  }
  absl::StatusOr<v1::ProbePeerResponse> ProbePeer(const v1::ProbePeerRequest& request,
                                                  Timeout timeout) override {
    return Unary(&Stub::ProbePeer, request, timeout);
  }
  absl::Status Start(const v1::StartRequest& request, Timeout timeout) override {
    return Unary(&Stub::Start, request, timeout).status();
  }
  absl::Status Stop(const v1::StopRequest& request, Timeout timeout) override {
    return Unary(&Stub::Stop, request, timeout).status();
  }
  absl::Status Release(const v1::ReleaseRequest& request, Timeout timeout) override {
    return Unary(&Stub::Release, request, timeout).status();
  }

  absl::StatusOr<std::vector<v1::ClockSample>> ProbeClock(const std::string& capture_id, int trips,
                                                          Timeout timeout) override {
    std::vector<v1::ClockSample> samples;
    const absl::Status status = Call(timeout, timeout, [&](Stub& stub, auto& context) {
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

  absl::Status Read(const v1::ReadRequest& request, Timeout silence,
                    const Receiver& receive) override {
    absl::Status refusal;
    const absl::Status status =
        Call(absl::InfiniteDuration(), silence, [&](Stub& stub, auto& context) {
          PatientReader reader(stub, context, request, silence);
          for (v1::ReadResponse response; refusal.ok() && reader.Next(response);) {
            refusal = receive(response);
          }
          return reader.Finish();
        });
    return refusal.ok() ? status : refusal;
  }

  void CancelCalls() override {
    const std::lock_guard lock(mutex_);
    for (grpc::ClientContext* context : running_) context->TryCancel();
  }

 private:
  template <typename Body>
  absl::Status Call(Timeout deadline, Timeout stated_timeout, Body body) {
    grpc::ClientContext context;
    ASSIGN_OR_RETURN(const auto channel, route_->Begin(context, deadline));
    Stub stub(channel);
    std::unique_lock lock(mutex_);
    running_.insert(&context);
    lock.unlock();
    const grpc::Status status = body(stub, context);
    lock.lock();
    running_.erase(&context);
    lock.unlock();
    return route_->End(status, stated_timeout);
  }

  template <typename Request, typename Response>
  absl::StatusOr<Response> Unary(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                              Response*),
                                 const Request& request, Timeout timeout) {
    Response response;
    RETURN_IF_ERROR(Call(timeout, timeout, [&](Stub& stub, auto& context) {
      return (stub.*method)(&context, request, &response);
    }));
    return response;
  }

  const std::unique_ptr<GrpcRoute> route_;
  std::mutex mutex_;
  std::set<grpc::ClientContext*> running_;
};

}  // namespace

std::unique_ptr<HostLink> NewGrpcLink(std::unique_ptr<GrpcRoute> route) {
  return std::make_unique<GrpcLink>(std::move(route));
}

}  // namespace planetrace
