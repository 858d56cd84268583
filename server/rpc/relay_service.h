// The Relay call. Each one carries a TCP connection, and none of them takes a thread.
#pragma once

#include <memory>

#include "proto/profiler.grpc.pb.h"
#include "server/rpc/access.h"
#include "server/rpc/relay_rules.h"

namespace planetrace {

class RelayWorkers;

// The part of v1::Profiler that relays. A subclass serves the other calls.
class RelayService : public v1::Profiler::Service {
 public:
  RelayService(RelayRules rules, AccessPolicy policy);
  ~RelayService() override;

  // Reached only in a daemon that does not relay.
  grpc::Status Relay(grpc::ServerContext* context,
                     grpc::ServerReaderWriter<v1::RelayResponse, v1::RelayRequest>* stream) final;

 private:
  const RelayRules rules_;
  const AccessPolicy policy_;
  const std::unique_ptr<RelayWorkers> workers_;
};

}  // namespace planetrace
