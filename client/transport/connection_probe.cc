#include "client/transport/connection_probe.h"

#include <fcntl.h>
#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>
#include <poll.h>

#include <memory>
#include <optional>

#include "absl/cleanup/cleanup.h"
#include "proto/clock/client_clock.h"

namespace planetrace {
namespace {

using KeepWaiting = absl::FunctionRef<bool()>;

template <typename T>
using OpenSslPtr = std::unique_ptr<T, void (*)(T*)>;

bool AwaitSocket(int fd, short events, KeepWaiting keep_waiting) {
  constexpr int kPollMs = 20;
  pollfd wait{.fd = fd, .events = events};
  do {
    if (poll(&wait, 1, kPollMs) == 1) return true;
  } while (keep_waiting());
  return false;
}

// Returns 0 and sets `fd`, or returns an errno.
int ConnectSocket(const SocketAddress& address, KeepWaiting keep_waiting, UniqueFd& fd) {
  fd = UniqueFd(socket(address.family(), SOCK_STREAM, 0));
  if (!fd.valid() || fcntl(fd.get(), F_SETFL, O_NONBLOCK) != 0) return errno;
  if (connect(fd.get(), address.get(), address.size) == 0) return 0;
  if (address.family() == AF_UNIX && errno == EAGAIN) return ETIMEDOUT;  // Its backlog is full.
  if (errno != EINPROGRESS) return errno;
  if (!AwaitSocket(fd.get(), POLLOUT, keep_waiting)) return ETIMEDOUT;
  int error = 0;
  socklen_t size = sizeof error;
  return getsockopt(fd.get(), SOL_SOCKET, SO_ERROR, &error, &size) == 0 ? error : errno;
}

// Returns the first bytes of the answer, which are none if the server hangs up. Returns nothing
// if the server stays silent.
std::optional<std::string> Exchange(int fd, absl::string_view message, KeepWaiting keep_waiting) {
  if (!SendAll(fd, message)) return "";
  if (!AwaitSocket(fd, POLLIN, keep_waiting)) return std::nullopt;
  std::string answer(16 << 10, '\0');
  answer.resize(std::max<ssize_t>(0, recv(fd, answer.data(), answer.size(), 0)));
  return answer;
}

// An HTTP/2 server answers the client's preface with a SETTINGS frame (RFC 9113, section 3.4).
ConnectionFault ProbeHttp2(int fd, KeepWaiting keep_waiting) {
  constexpr size_t kFrameTypeOffset = 3;
  constexpr char kSettingsFrame = 4;
  const auto answer = Exchange(fd, "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", keep_waiting);
  if (!answer) return ConnectionFault::kNoAnswer;
  const bool is_http2 = answer->size() > kFrameTypeOffset && answer->front() == 0 &&
                        (*answer)[kFrameTypeOffset] == kSettingsFrame;
  return is_http2 ? ConnectionFault::kNone : ConnectionFault::kClosed;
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

// False if `ca` is given and holds no certificate.
bool TrustAuthorities(SSL_CTX& context, const std::string& ca) {
  if (ca.empty()) return SSL_CTX_set_default_verify_paths(&context) == 1;
  const OpenSslPtr<BIO> pem = PemReader(ca);
  bool has_any = false;
  while (const OpenSslPtr<X509> certificate = NextCertificate(*pem)) {
    X509_STORE_add_cert(SSL_CTX_get_cert_store(&context), certificate.get());
    has_any = true;
  }
  return has_any;
}

// Goes as far as checking the server's certificate. OpenSSL works on buffers in memory, since its
// own writes to a closed socket would raise SIGPIPE.
ConnectionFault ProbeTls(int fd, SSL_CTX& context, const std::string& name,
                         KeepWaiting keep_waiting) {
  const OpenSslPtr<SSL> ssl(SSL_new(&context), SSL_free);
  BIO* const incoming = BIO_new(BIO_s_mem());
  BIO* const outgoing = BIO_new(BIO_s_mem());
  SSL_set_bio(ssl.get(), incoming, outgoing);  // It now owns them.
  SSL_set_verify(ssl.get(), SSL_VERIFY_PEER, nullptr);
  SSL_set1_host(ssl.get(), name.c_str());
  SSL_set_tlsext_host_name(ssl.get(), name.c_str());
  while (SSL_get_error(ssl.get(), SSL_connect(ssl.get())) == SSL_ERROR_WANT_READ) {
    std::string flight(BIO_ctrl_pending(outgoing), '\0');
    BIO_read(outgoing, flight.data(), static_cast<int>(flight.size()));
    const std::optional<std::string> answer = Exchange(fd, flight, keep_waiting);
    if (!answer) return ConnectionFault::kNoAnswer;
    if (answer->empty()) break;
    BIO_write(incoming, answer->data(), static_cast<int>(answer->size()));
  }
  const long verdict = SSL_get_verify_result(ssl.get());
  if (verdict == X509_V_ERR_HOSTNAME_MISMATCH || verdict == X509_V_ERR_IP_ADDRESS_MISMATCH) {
    return ConnectionFault::kWrongName;
  }
  const bool is_trusted = verdict == X509_V_OK && SSL_get_peer_cert_chain(ssl.get()) != nullptr;
  return is_trusted ? ConnectionFault::kClosed : ConnectionFault::kHandshakeFailed;
}

}  // namespace

ProbeResult ProbeConnection(const ProbeRequest& request, KeepWaiting keep_waiting) {
  // gRPC uses OpenSSL on this thread too, and would take these errors for its own.
  const absl::Cleanup forget_errors = [] { ERR_clear_error(); };
  ERR_clear_error();
  OpenSslPtr<SSL_CTX> tls(nullptr, SSL_CTX_free);
  if (request.tls != nullptr) {
    tls.reset(SSL_CTX_new(TLS_client_method()));
    if (!tls || !TrustAuthorities(*tls, request.tls->ca) ||
        (!request.tls->certificate.empty() && !KeyMatchesCertificate(*request.tls))) {
      return {ConnectionFault::kUnusableTlsFiles};
    }
    ERR_clear_error();  // Reading up to the end of a PEM file counts as an error.
  }
  int error = EADDRNOTAVAIL;
  for (const SocketAddress& address : request.addresses) {
    UniqueFd fd;
    error = ConnectSocket(address, keep_waiting, fd);
    if (error != 0) continue;
    return {tls ? ProbeTls(fd.get(), *tls, request.tls_name, keep_waiting)
                : ProbeHttp2(fd.get(), keep_waiting)};
  }
  if (error == ETIMEDOUT) return {ConnectionFault::kNoAnswer};
  return {ConnectionFault::kSystemError, error};
}

bool AcceptsConnections(const SocketAddress& address) {
  constexpr int64_t kTimeoutNs = 300'000'000;
  const int64_t deadline_ns = ClientNowNs() + kTimeoutNs;
  const auto keep_waiting = [&] { return ClientNowNs() < deadline_ns; };
  UniqueFd fd;
  return ConnectSocket(address, keep_waiting, fd) == 0;
}

}  // namespace planetrace
