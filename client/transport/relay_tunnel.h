// The host's own gRPC connection, TLS and all, goes into a private Unix socket here and travels on
// as the payload of a Relay call. So the relay needs no credentials and, under TLS, sees nothing.
//
// All hosts share one thread and one connection to the relay. Each call has its own flow control,
// so a host whose data is not being read holds up no other.
#pragma once

#include <memory>
#include <string>

#include "client/discovery/target.h"
#include "client/transport/grpc_route.h"

namespace planetrace {

class RelayHub;

std::shared_ptr<RelayHub> NewRelayHub(std::shared_ptr<GrpcRoute> relay);

// Reaches `address` through that relay.
std::shared_ptr<Tunnel> NewRelayTunnel(std::shared_ptr<RelayHub> hub, std::string address);

}  // namespace planetrace
