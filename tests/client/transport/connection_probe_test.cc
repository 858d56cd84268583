// Faults that depend on certificates are tested against a real daemon, in test_access.py.

#include "client/transport/connection_probe.h"

#include <gmock/gmock.h>

#include "client/async/event_loop.h"
#include "client/transport/connection_errors.h"

namespace planetrace {
namespace {

class ConnectionProbeTest : public testing::Test {
 protected:
  // Probes a server that sends `answer` and hangs up.
  ConnectionFault FaultWith(const std::string& answer) {
    unlink(path_.c_str());
    const UniqueFd listener = *ListenOnUnixSocket(path_, SOCK_STREAM);
    bool has_answered = false;
    const auto answer_once = [&] {
      if (std::exchange(has_answered, true)) return false;
      SendAll(UniqueFd(accept(listener.get(), nullptr, nullptr)).get(), answer);
      return true;
    };
    return EventLoop::Real().Run(ProbeConnection(request_, answer_once)).fault;
  }

  ProbeResult ProbeOnce() {
    return EventLoop::Real().Run(ProbeConnection(request_, [] { return false; }));
  }

  TemporaryFolder folder_ = *TemporaryFolder::Create("/tmp");
  std::string path_ = folder_.path() / "socket";
  ProbeRequest request_{.addresses = {*SocketAddress::OfUnixPath(path_)}, .tls_name = "name"};
  TlsFiles tls_;
};

TEST_F(ConnectionProbeTest, TellsNoServerFromADeadOneAndFromASilentOne) {
  EXPECT_EQ(ProbeOnce().error, ENOENT);
  UniqueFd listener = *ListenOnUnixSocket(path_, SOCK_STREAM);
  EXPECT_EQ(ProbeOnce().fault, ConnectionFault::kNoAnswer);
  listener = UniqueFd();
  EXPECT_EQ(ProbeOnce().error, ECONNREFUSED);
}

TEST_F(ConnectionProbeTest, KnowsHttp2FromOtherAnswers) {
  EXPECT_EQ(FaultWith(std::string("\0\0\0\4\0\0\0\0\0", 9)), ConnectionFault::kNone);
  EXPECT_EQ(FaultWith("HTTP/1.1 400 Bad Request\r\n"), ConnectionFault::kClosed);
  EXPECT_EQ(FaultWith(""), ConnectionFault::kClosed);
}

TEST_F(ConnectionProbeTest, AServerWithoutTlsFailsTheHandshake) {
  request_.tls = &tls_;
  EXPECT_EQ(FaultWith("HTTP/1.1 400 Bad Request\r\n"), ConnectionFault::kHandshakeFailed);
  EXPECT_EQ(FaultWith(""), ConnectionFault::kHandshakeFailed);
}

TEST_F(ConnectionProbeTest, UnusableFilesAreNotWorthAnotherTry) {
  tls_.ca = "-----BEGIN CERTIFICATE-----\nnonsense\n-----END CERTIFICATE-----\n";
  request_.tls = &tls_;
  EXPECT_TRUE(absl::IsInvalidArgument(ConnectionError({.address = "node:1"}, ProbeOnce())));
}

TEST(ConnectionError, NamesTheCureForItsKindOfServer) {
  const auto expect = [](const Endpoint& endpoint, int error, const char* cure) {
    const absl::Status status = ConnectionError(endpoint, {ConnectionFault::kSystemError, error});
    EXPECT_TRUE(absl::IsUnavailable(status));
    EXPECT_THAT(std::string(status.message()), testing::HasSubstr(cure));
  };
  expect({.address = "node:1"}, ECONNREFUSED, "--listen");
  expect({.address = "node:1"}, EHOSTUNREACH, "cannot reach node:1: No route to host");
  expect({.kind = ServerKind::kXlaProfiler, .address = "node:1"}, ECONNREFUSED, "start_server");
  expect({.address = "unix:/run/s"}, ENOENT, "start planetraced");
  expect({.address = "unix:/run/s"}, EACCES, "may not open /run/s");
}

}  // namespace
}  // namespace planetrace
