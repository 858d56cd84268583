#pragma once

#include <grpcpp/impl/service_type.h>

#include <memory>

#include "server/rpc/access.h"
#include "server/rpc/rpc_servers.h"

namespace planetrace {

// tensorflow.ProfilerService for the callers that one policy covers. `backend` must outlive it.
std::unique_ptr<grpc::Service> NewTensorFlowService(const Backend& backend, AccessPolicy policy);

}  // namespace planetrace
