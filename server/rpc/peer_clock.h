// Clock probes between daemons: one UDP datagram each way, the answer smaller than the question.
//
//   question: u64 nonce | u64 zero | the capture's secret
//   answer:   u64 nonce | i64 the capture's clock
#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/base/address.h"
#include "server/capture/coordinator.h"

namespace planetrace {

// Tells the time of a capture to whoever knows its secret, and is silent to all others.
class PeerClockServer {
 public:
  static absl::StatusOr<std::unique_ptr<PeerClockServer>> Start(const Address& address,
                                                                Coordinator& coordinator);
  ~PeerClockServer();

  Address address() const { return bound_.Numeric(); }
  // Where others may try: for a wildcard, every address of this machine.
  std::vector<std::string> ReachableAddresses() const;

 private:
  PeerClockServer(UniqueFd socket, const SocketAddress& bound, Coordinator& coordinator);
  void Answer(Coordinator& coordinator);

  UniqueFd socket_;
  SocketAddress bound_;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

// Times a burst of round trips to the peer by `capture`'s clock.
absl::StatusOr<v1::ProbePeerResponse> ProbePeerClock(const Capture& capture,
                                                     const v1::PeerEndpoint& peer);

}  // namespace planetrace
