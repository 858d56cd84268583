// Finds out why a connection failed, by making one of its own.
//
// gRPC reports every failure to connect as UNAVAILABLE and gives the cause only as prose, which
// changes between its releases. The kernel and OpenSSL give codes. So after a failure the client
// repeats the first steps of the connection itself. The probe sends no token and no client
// certificate, and its result chooses only the wording of the error.
#pragma once

#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "client/async/task.h"
#include "proto/base/address.h"

namespace planetrace {

// Each is the text of a PEM file, or empty.
struct TlsFiles {
  std::string ca;  // Empty: this system's CAs.
  std::string certificate;
  std::string key;
};

enum class ConnectionFault {
  kNone,              // The server speaks HTTP/2 now, so the failure has passed.
  kSystemError,       // connect(2) failed.
  kNoAnswer,          // The server did not answer in time.
  kClosed,            // It hung up or speaks another protocol. With TLS, its certificate is good.
  kUnusableTlsFiles,  // The client's own files cannot be loaded, or do not belong together.
  kHandshakeFailed,   // It does not speak TLS, or its certificate is not trusted.
  kWrongName,         // Its certificate is for another name.
};

struct ProbeResult {
  ConnectionFault fault = ConnectionFault::kNone;
  int error = 0;  // The errno of a kSystemError.
  bool has_connected = false;
};

struct ProbeRequest {
  std::vector<SocketAddress> addresses;  // They are tried in turn until one connects.
  const TlsFiles* tls = nullptr;         // Null: no TLS.
  std::string tls_name;                  // The name that the server's certificate must have.
};

// `keep_waiting` is asked many times a second while the server is silent.
Task<ProbeResult> ProbeConnection(const ProbeRequest& request,
                                  absl::FunctionRef<bool()> keep_waiting);

// The kernel completes a connection even for a program that never accepts it, so this tells a
// hung server from a host that is down. It waits for a fraction of a second at most.
Task<bool> AcceptsConnections(const SocketAddress& address);

}  // namespace planetrace
