// Kubernetes' port-forward over a WebSocket (RFC 6455), with the subprotocol v4.channel.k8s.io.
//
// Each message begins with a byte that names its channel: 0 for the connection's data, and 1 for
// the text of an error. The first two bytes that come on each channel repeat the port.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace planetrace {

// The HTTP request that opens a forward.
std::string PortForwardRequest(const std::string& kube_namespace, const std::string& pod, int port);

// The frame that carries `data` to the pod. Send none before the forward is open.
std::string PortForwardFrame(absl::string_view data);

// Reads the answer to that request, and all that follows it, in pieces of any size.
class PortForwardReader {
 public:
  struct Output {
    std::string data;   // From the pod.
    std::string reply;  // Frames to send back.
  };

  Output Feed(absl::string_view bytes);
  // For when the connection has ended.
  void Finish();

  bool is_open() const { return is_open_; }
  bool has_ended() const { return has_ended_; }
  // Once it has ended: why, in Kubernetes' words. Empty if the pod just closed the connection.
  const std::string& error() const { return error_; }

 private:
  // Each takes what it has used from `rest`, and returns false if it needs more.
  bool ReadAnswer(absl::string_view& rest);
  bool ReadFrame(absl::string_view& rest, Output& output);
  void ReadPayload(absl::string_view payload, Output& output);
  void Fail(std::string error);

  std::string unread_;
  bool is_open_ = false;
  bool has_ended_ = false;
  std::string error_;
  std::optional<uint8_t> channel_;  // Of the current message, which may span several frames.
  std::array<size_t, 2> port_bytes_left_ = {2, 2};
};

}  // namespace planetrace
