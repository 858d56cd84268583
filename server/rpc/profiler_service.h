#pragma once

#include <grpcpp/impl/service_type.h>
#include <grpcpp/server_context.h>

#include <memory>

#include "absl/functional/function_ref.h"
#include "server/rpc/access.h"
#include "server/rpc/rpc_servers.h"

namespace planetrace {

// Runs `serve` if the caller has the credentials. Every call goes through here.
grpc::Status AdmitUnder(const AccessPolicy& policy, const grpc::ServerContextBase& context,
                        absl::FunctionRef<absl::Status(const Caller&)> serve);

// v1::Profiler for the callers that one policy covers. `backend` must outlive it.
std::unique_ptr<grpc::Service> NewProfilerService(const Backend& backend, AccessPolicy policy);

}  // namespace planetrace
