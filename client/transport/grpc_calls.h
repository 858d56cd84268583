// Calls on gRPC's callback API, as tasks. gRPC's own few threads carry all of them.
#pragma once

#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>

#include "client/transport/host_link.h"

namespace planetrace {

// A method's name as it is on the wire, such as "/planetrace.v1.Profiler/Start".
std::string DaemonMethod(absl::string_view name);

// With `trip`, it also says when the request left and the answer came, by ClientNowNs.
Task<grpc::Status> CallUnary(std::shared_ptr<grpc::Channel> channel, grpc::ClientContext& context,
                             const std::string& method,
                             const google::protobuf::MessageLite& request,
                             google::protobuf::MessageLite& response, v1::ClockSample* trip);

// The trips follow each other on gRPC's thread and are timed there, so a busy loop does not widen
// them.
Task<grpc::Status> CallProbeClock(std::shared_ptr<grpc::Channel> channel,
                                  grpc::ClientContext& context, const std::string& capture_id,
                                  int trips, std::vector<v1::ClockSample>& samples);

// Goes on while `receive` returns true. DEADLINE_EXCEEDED if nothing has come for `idle_timeout`.
Task<grpc::Status> CallRead(std::shared_ptr<grpc::Channel> channel, grpc::ClientContext& context,
                            const v1::ReadRequest& request, absl::Duration idle_timeout,
                            absl::FunctionRef<bool(const v1::ReadResponse&)> receive);

}  // namespace planetrace
