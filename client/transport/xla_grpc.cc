#include "absl/strings/match.h"
#include "client/transport/grpc_route.h"
#include "client/transport/xla_server.h"

namespace planetrace {
namespace {

// An old server ignores `emit_xspace` and saves the profile in the request's folder. No folder can
// be made under this path, so such a server fails and leaves nothing on the job's disk.
constexpr char kUnwritablePath[] = "/dev/null";

// XLA's server answers INTERNAL to every failure, with no details and no metadata
// (tsl/profiler/rpc/profiler_service_impl.cc). "Another session is active" and "cannot save" differ
// only in their text, so the one sign of the second is that it repeats the path that it was given.
bool FailedToSaveProfile(const absl::Status& status) {
  return absl::StrContains(status.message(), kUnwritablePath);
}

class GrpcXlaServer final : public XlaServer {
 public:
  // These servers have neither TLS nor tokens, so they are not sent the daemons' credentials.
  explicit GrpcXlaServer(Target target)
      : route_(std::move(target),
               {.kind = ServerKind::kXlaProfiler, .max_response_bytes = INT_MAX}) {}

  Task<absl::StatusOr<std::string>> Profile(const tensorflow::ProfileRequest& wanted,
                                            absl::Duration timeout,
                                            v1::ClockSample* trip) override {
    tensorflow::ProfileRequest request = wanted;
    request.set_emit_xspace(true);
    request.set_repository_root(absl::StrCat(kUnwritablePath, "/planetrace"));
    tensorflow::ProfileResponse response;
    const absl::Status status =
        co_await route_.Ask(Method("Profile"), request, response, timeout, trip);
    if (status.ok() && response.has_xspace()) co_return std::move(*response.mutable_xspace());
    if (!status.ok() && !FailedToSaveProfile(status)) co_return status;
    co_return absl::FailedPreconditionError(
        "this profiler server can only write a profile to its own disk, as TensorFlow's and old "
        "JAX's do: upgrade the job, or capture it with XProf and add the file with `planetrace "
        "merge`");
  }

  Task<absl::Status> Terminate(const std::string& session_id, absl::Duration timeout) override {
    tensorflow::TerminateRequest request;
    request.set_session_id(session_id);
    tensorflow::TerminateResponse response;
    co_return co_await route_.Ask(Method("Terminate"), request, response, timeout);
  }

  Task<absl::Status> Ping(absl::Duration timeout) override { return route_.Ping(timeout); }
  void CancelCalls() override { route_.CancelCalls(); }

 private:
  static std::string Method(absl::string_view name) {
    return absl::StrCat("/tensorflow.ProfilerService/", name);
  }

  GrpcRoute route_;
};

}  // namespace

std::unique_ptr<HostLink> DialXlaServer(Target target) {
  return NewXlaLink(std::make_unique<GrpcXlaServer>(std::move(target)));
}

}  // namespace planetrace
