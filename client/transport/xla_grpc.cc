#include <set>

#include "absl/strings/match.h"
#include "client/transport/grpc_route.h"
#include "client/transport/xla_server.h"
#include "proto/base/status.h"
#include "proto/tensorflow_profiler.grpc.pb.h"

namespace planetrace {
namespace {

constexpr int kXlaWindowBytes = 8 << 20;

class GrpcXlaServer final : public XlaServer {
 public:
  // These servers have neither TLS nor tokens, so the daemons' credentials stay here.
  explicit GrpcXlaServer(Target target) : route_(std::move(target), {}, kXlaWindowBytes, INT_MAX) {}

  absl::StatusOr<tensorflow::ProfileResponse> Profile(const tensorflow::ProfileRequest& request,
                                                      absl::Duration timeout) override {
    return Call(&XlaStub::Profile, request, timeout);
  }

  absl::Status Terminate(const std::string& session_id, absl::Duration timeout) override {
    tensorflow::TerminateRequest request;
    request.set_session_id(session_id);
    return Call(&XlaStub::Terminate, request, timeout).status();
  }

  void CancelCalls() override {
    const std::lock_guard lock(mutex_);
    for (grpc::ClientContext* context : running_) context->TryCancel();
  }

 private:
  using XlaStub = tensorflow::ProfilerService::Stub;

  template <typename Request, typename Response>
  absl::StatusOr<Response> Call(grpc::Status (XlaStub::*method)(grpc::ClientContext*,
                                                                const Request&, Response*),
                                const Request& request, absl::Duration timeout) {
    grpc::ClientContext context;
    ASSIGN_OR_RETURN(const auto channel, route_.Begin(context, timeout));
    Response response;
    std::unique_lock lock(mutex_);
    const auto entry = running_.insert(&context).first;
    lock.unlock();
    const grpc::Status status = (XlaStub(channel).*method)(&context, request, &response);
    lock.lock();
    running_.erase(entry);
    RETURN_IF_ERROR(Explain(status, route_.End(status, timeout)));
    return response;
  }

  // The route's own words are about daemons.
  absl::Status Explain(const grpc::Status& status, const absl::Status& worded) const {
    const std::string& address = route_.target().address;
    if (absl::StrContains(status.error_message(), "failed to connect") &&
        absl::StrContains(worded.message(), "planetraced")) {
      return absl::UnavailableError(
          absl::StrCat("no profiler server answers at ", address,
                       ": the job must call jax.profiler.start_server with that port"));
    }
    if (absl::IsUnimplemented(worded)) {
      return absl::UnimplementedError(
          address + " is no XLA profiler server: for a planetraced, leave out xla://");
    }
    if (worded.ok() || absl::IsUnavailable(worded)) return worded;
    return {worded.code(), absl::StrCat("its profiler server answered: ", worded.message())};
  }

  GrpcRoute route_;
  std::mutex mutex_;
  std::set<grpc::ClientContext*> running_;
};

}  // namespace

std::unique_ptr<HostLink> DialXlaServer(Target target) {
  return NewXlaLink(std::make_unique<GrpcXlaServer>(std::move(target)));
}

}  // namespace planetrace
