#include "client/transport/connection_probe.h"

#include <fcntl.h>
#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>
#include <poll.h>

#include <algorithm>
#include <memory>
#include <optional>

#include "client/async/event_loop.h"
#include "proto/clock/client_clock.h"

namespace planetrace {
namespace {

using KeepWaiting = absl::FunctionRef<bool()>;

template <typename T>
using OpenSslPtr = std::unique_ptr<T, void (*)(T*)>;

// Probes are rare and short, so they look at their sockets now and then and need no more of the
// loop.
Task<bool> AwaitSocket(int fd, short events, KeepWaiting keep_waiting) {
  constexpr absl::Duration kLongestPause = absl::Milliseconds(50);
  pollfd wait{.fd = fd, .events = events};
  absl::Duration pause = absl::Milliseconds(1);
  while (poll(&wait, 1, 0) != 1) {
    if (!keep_waiting()) co_return false;
    co_await Sleep(pause);
    pause = std::min(2 * pause, kLongestPause);
  }
  co_return true;
}

// Returns 0 and sets `fd`, or returns an errno.
Task<int> ConnectSocket(const SocketAddress& address, KeepWaiting keep_waiting, UniqueFd& fd) {
  fd = UniqueFd(socket(address.family(), SOCK_STREAM, 0));
  if (!fd.valid() || fcntl(fd.get(), F_SETFL, O_NONBLOCK) != 0) co_return errno;
  if (connect(fd.get(), address.get(), address.size) == 0) co_return 0;
  if (address.family() == AF_UNIX && errno == EAGAIN) co_return ETIMEDOUT;  // Its backlog is full.
  if (errno != EINPROGRESS) co_return errno;
  const bool is_ready = co_await AwaitSocket(fd.get(), POLLOUT, keep_waiting);
  if (!is_ready) co_return ETIMEDOUT;
  int error = 0;
  socklen_t size = sizeof error;
  co_return getsockopt(fd.get(), SOL_SOCKET, SO_ERROR, &error, &size) == 0 ? error : errno;
}

// Returns the first bytes of the answer, which are none if the server hangs up. Returns nothing
// if the server stays silent.
Task<std::optional<std::string>> Exchange(int fd, absl::string_view message,
                                          KeepWaiting keep_waiting) {
  if (!SendAll(fd, message)) co_return std::string();
  const bool is_ready = co_await AwaitSocket(fd, POLLIN, keep_waiting);
  if (!is_ready) co_return std::nullopt;
  std::string answer(16 << 10, '\0');
  answer.resize(std::max<ssize_t>(0, recv(fd, answer.data(), answer.size(), 0)));
  co_return answer;
}

// An HTTP/2 server answers the client's preface with a SETTINGS frame (RFC 9113, section 3.4).
Task<ConnectionFault> ProbeHttp2(int fd, KeepWaiting keep_waiting) {
  constexpr size_t kFrameTypeOffset = 3;
  constexpr char kSettingsFrame = 4;
  const auto answer = co_await Exchange(fd, "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", keep_waiting);
  if (!answer) co_return ConnectionFault::kNoAnswer;
  const bool is_http2 = answer->size() > kFrameTypeOffset && answer->front() == 0 &&
                        (*answer)[kFrameTypeOffset] == kSettingsFrame;
  co_return is_http2 ? ConnectionFault::kNone : ConnectionFault::kClosed;
}

OpenSslPtr<BIO> PemReader(const std::string& pem) {
  return {BIO_new_mem_buf(pem.data(), static_cast<int>(pem.size())), BIO_free_all};
}

// The last argument of OpenSSL's PEM readers is the passphrase. Without one they ask the terminal.
void* NoPassphrase() { return const_cast<char*>(""); }

OpenSslPtr<X509> NextCertificate(BIO& pem) {
  return {PEM_read_bio_X509_AUX(&pem, nullptr, nullptr, NoPassphrase()), X509_free};
}

bool KeyMatchesCertificate(const TlsFiles& files) {
  const OpenSslPtr<X509> certificate = NextCertificate(*PemReader(files.certificate));
  const OpenSslPtr<EVP_PKEY> key(
      PEM_read_bio_PrivateKey(PemReader(files.key).get(), nullptr, nullptr, NoPassphrase()),
      EVP_PKEY_free);
  return certificate && key && X509_check_private_key(certificate.get(), key.get()) == 1;
}

// False if `ca` holds no certificate.
bool TrustAuthorities(SSL_CTX& context, const std::string& ca) {
  const OpenSslPtr<BIO> pem = PemReader(ca);
  bool has_any = false;
  while (const OpenSslPtr<X509> certificate = NextCertificate(*pem)) {
    X509_STORE_add_cert(SSL_CTX_get_cert_store(&context), certificate.get());
    has_any = true;
  }
  return has_any;
}

// Null if the files are unusable.
OpenSslPtr<SSL_CTX> NewTlsContext(const TlsFiles& files) {
  OpenSslPtr<SSL_CTX> context(SSL_CTX_new(TLS_client_method()), SSL_CTX_free);
  if (context && ((!files.ca.empty() && !TrustAuthorities(*context, files.ca)) ||
                  (!files.certificate.empty() && !KeyMatchesCertificate(files)))) {
    context.reset();
  }
  ERR_clear_error();  // Reading up to the end of a PEM file counts as an error.
  return context;
}

// OpenSSL keeps errors by thread, and gRPC and other probes would take these for their own.
bool AwaitsServer(SSL& ssl) {
  ERR_clear_error();
  const bool awaits = SSL_get_error(&ssl, SSL_connect(&ssl)) == SSL_ERROR_WANT_READ;
  ERR_clear_error();
  return awaits;
}

// Goes as far as checking the server's certificate. OpenSSL works on buffers in memory, since its
// own writes to a closed socket would raise SIGPIPE.
Task<ConnectionFault> ProbeTls(int fd, SSL_CTX& context, const std::string& name,
                               KeepWaiting keep_waiting) {
  const OpenSslPtr<SSL> ssl(SSL_new(&context), SSL_free);
  BIO* const incoming = BIO_new(BIO_s_mem());
  BIO* const outgoing = BIO_new(BIO_s_mem());
  SSL_set_bio(ssl.get(), incoming, outgoing);  // It now owns them.
  SSL_set_verify(ssl.get(), SSL_VERIFY_PEER, nullptr);
  SSL_set1_host(ssl.get(), name.c_str());
  SSL_set_tlsext_host_name(ssl.get(), name.c_str());
  while (AwaitsServer(*ssl)) {
    std::string flight(BIO_ctrl_pending(outgoing), '\0');
    BIO_read(outgoing, flight.data(), static_cast<int>(flight.size()));
    const std::optional<std::string> answer = co_await Exchange(fd, flight, keep_waiting);
    if (!answer) co_return ConnectionFault::kNoAnswer;
    if (answer->empty()) break;
    BIO_write(incoming, answer->data(), static_cast<int>(answer->size()));
  }
  const long verdict = SSL_get_verify_result(ssl.get());
  if (verdict == X509_V_ERR_HOSTNAME_MISMATCH || verdict == X509_V_ERR_IP_ADDRESS_MISMATCH) {
    co_return ConnectionFault::kWrongName;
  }
  const bool is_trusted = verdict == X509_V_OK && SSL_get_peer_cert_chain(ssl.get()) != nullptr;
  co_return is_trusted ? ConnectionFault::kClosed : ConnectionFault::kHandshakeFailed;
}

}  // namespace

Task<ProbeResult> ProbeConnection(const ProbeRequest& request, KeepWaiting keep_waiting) {
  OpenSslPtr<SSL_CTX> tls(nullptr, SSL_CTX_free);
  if (request.tls != nullptr) {
    tls = NewTlsContext(*request.tls);
    if (!tls) co_return ProbeResult{ConnectionFault::kUnusableTlsFiles};
  }
  int error = EADDRNOTAVAIL;
  for (const SocketAddress& address : request.addresses) {
    UniqueFd fd;
    error = co_await ConnectSocket(address, keep_waiting, fd);
    if (error != 0) continue;
    // The system's CAs are slow to load, so that waits until there is a server to check.
    if (tls && request.tls->ca.empty()) SSL_CTX_set_default_verify_paths(tls.get());
    Task<ConnectionFault> probe = tls ? ProbeTls(fd.get(), *tls, request.tls_name, keep_waiting)
                                      : ProbeHttp2(fd.get(), keep_waiting);
    const ConnectionFault fault = co_await probe;
    co_return ProbeResult{.fault = fault, .has_connected = true};
  }
  if (error == ETIMEDOUT) co_return ProbeResult{ConnectionFault::kNoAnswer};
  co_return ProbeResult{ConnectionFault::kSystemError, error};
}

Task<bool> AcceptsConnections(const SocketAddress& address) {
  constexpr int64_t kTimeoutNs = 300'000'000;
  const int64_t deadline_ns = ClientNowNs() + kTimeoutNs;
  const auto keep_waiting = [&] { return ClientNowNs() < deadline_ns; };
  UniqueFd fd;
  const int error = co_await ConnectSocket(address, keep_waiting, fd);
  co_return error == 0;
}

}  // namespace planetrace
