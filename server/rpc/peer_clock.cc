#include "server/rpc/peer_clock.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>
#include <openssl/crypto.h>
#include <poll.h>

#include <algorithm>
#include <cstring>
#include <optional>

#include "absl/numeric/int128.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "proto/base/status.h"
#include "proto/base/text.h"

namespace planetrace {
namespace {

constexpr size_t kMaxSecretBytes = 64;
constexpr int kMaxPeerAddresses = 32;
constexpr int kAnswerWaitMs = 100;
constexpr int kMaxSilences = 3;
constexpr int kPeerRoundTrips = 100;
// A burst ends early once this many trips in a row have not been clearly the quickest so far.
constexpr int kTripsWithoutGain = 16;
// Each asker has one question on its way at most. The kernel may allow less than this.
constexpr int kQuestionBufferBytes = 8 << 20;
constexpr absl::Duration kPeerBurstLimit = absl::Milliseconds(100);

struct ProbeHeader {
  uint64_t nonce = 0;
  int64_t time_ns = 0;
};

struct ProbeQuestion {
  ProbeHeader header;
  char secret[kMaxSecretBytes + 1];  // One more, so that a longer one shows.
};

// One way to the peer.
class ProbePath {
 public:
  ProbePath(const SocketAddress& peer, const std::string& secret)
      : socket_(socket(peer.family(), SOCK_DGRAM | SOCK_CLOEXEC, 0)),
        peer_(peer),
        question_size_(sizeof(ProbeHeader) + secret.size()) {
    RandomBytes(sizeof(uint64_t)).copy(reinterpret_cast<char*>(&question_), sizeof(uint64_t));
    secret.copy(question_.secret, kMaxSecretBytes);
    const timeval wait{.tv_usec = suseconds_t{kAnswerWaitMs} * 1000};
    setsockopt(fd(), SOL_SOCKET, SO_RCVTIMEO, &wait, sizeof wait);
  }

  int fd() const { return socket_.get(); }

  void Ask() { sendto(fd(), &question_, question_size_, 0, peer_.get(), peer_.size); }

  // Not connected, since a peer with several addresses may answer from another: the nonce tells.
  std::optional<int64_t> Listen() {
    for (int stale = 0; stale <= kMaxSilences; ++stale) {
      ProbeHeader answer;
      if (recv(fd(), &answer, sizeof answer, 0) != sizeof answer) break;
      if (answer.nonce == question_.header.nonce) return answer.time_ns;
    }
    return std::nullopt;
  }

  // A late answer to an earlier question would give a time from before this one was sent.
  void NextQuestion() { ++question_.header.nonce; }

 private:
  UniqueFd socket_;
  SocketAddress peer_;
  ProbeQuestion question_{};
  size_t question_size_;
};

// Takes numbers alone, so that a caller cannot make the daemon wait for a name server.
std::optional<SocketAddress> NumericPeerAddress(const std::string& text) {
  const absl::StatusOr<Address> address = ParseAddress(text, 0);
  if (!address.ok() || !Network::Parse(address->host).ok()) return std::nullopt;
  const auto found = Resolve(*address);
  return found.ok() ? std::optional(found->front()) : std::nullopt;
}

ProbePath* FirstToAnswer(std::vector<ProbePath>& paths) {
  std::vector<pollfd> waits;
  waits.reserve(paths.size());
  for (const ProbePath& path : paths) waits.push_back({.fd = path.fd(), .events = POLLIN});
  for (int attempt = 0; attempt < kMaxSilences; ++attempt) {
    for (ProbePath& path : paths) path.Ask();
    poll(waits.data(), waits.size(), kAnswerWaitMs);
    for (size_t i = 0; i < paths.size(); ++i) {
      if (waits[i].revents != 0 && paths[i].Listen()) return &paths[i];
    }
  }
  return nullptr;
}

// A burst is too short to show drift, so only its quickest way there and its quickest way back
// narrow the offset down. The peer's times are not trusted to be small.
v1::ProbePeerResponse TightestOf(const std::vector<v1::ClockSample>& trips) {
  const auto there = [](const v1::ClockSample& trip) {
    return absl::int128(trip.remote_ns()) - trip.sent_ns();
  };
  const auto back = [](const v1::ClockSample& trip) {
    return absl::int128(trip.received_ns()) - trip.remote_ns();
  };
  v1::ProbePeerResponse response;
  *response.add_samples() = *std::ranges::min_element(trips, {}, there);
  *response.add_samples() = *std::ranges::min_element(trips, {}, back);
  return response;
}

}  // namespace

absl::StatusOr<std::unique_ptr<PeerClockServer>> PeerClockServer::Start(const Address& address,
                                                                        Coordinator& coordinator) {
  ASSIGN_OR_RETURN(const std::vector<SocketAddress> found, Resolve(address));
  UniqueFd fd(socket(found[0].family(), SOCK_DGRAM | SOCK_CLOEXEC, 0));
  SocketAddress bound;
  if (!fd.valid() || bind(fd.get(), found[0].get(), found[0].size) != 0 ||
      getsockname(fd.get(), bound.get(), &bound.size) != 0) {
    return ErrnoError("cannot listen for peers on " + address.ToString());
  }
  setsockopt(fd.get(), SOL_SOCKET, SO_RCVBUF, &kQuestionBufferBytes, sizeof kQuestionBufferBytes);
  return std::unique_ptr<PeerClockServer>(new PeerClockServer(std::move(fd), bound, coordinator));
}

PeerClockServer::PeerClockServer(UniqueFd socket, const SocketAddress& bound,
                                 Coordinator& coordinator)
    : socket_(std::move(socket)),
      bound_(bound),
      thread_([this, &coordinator] { Answer(coordinator); }) {}

PeerClockServer::~PeerClockServer() {
  stopping_ = true;
  shutdown(socket_.get(), SHUT_RDWR);  // Wakes the reader, although it reports ENOTCONN.
  thread_.join();
}

void PeerClockServer::Answer(Coordinator& coordinator) {
  while (!stopping_) {
    ProbeQuestion question;
    SocketAddress asker;
    const ssize_t size =
        recvfrom(socket_.get(), &question, sizeof question, 0, asker.get(), &asker.size);
    if (size <= static_cast<ssize_t>(sizeof(ProbeHeader))) continue;
    const std::shared_ptr<Capture> capture = coordinator.FindAny([&](const Capture& candidate) {
      const std::string& secret = candidate.peer_secret();
      return size - sizeof(ProbeHeader) == secret.size() &&
             CRYPTO_memcmp(question.secret, secret.data(), secret.size()) == 0;
    });
    if (capture == nullptr) continue;
    const ProbeHeader answer{question.header.nonce, capture->NowNs()};
    sendto(socket_.get(), &answer, sizeof answer, MSG_DONTWAIT | MSG_NOSIGNAL, asker.get(),
           asker.size);
  }
}

std::vector<std::string> PeerClockServer::ReachableAddresses() const {
  ifaddrs* interfaces = nullptr;
  if (!bound_.IsWildcard() || getifaddrs(&interfaces) != 0) return {address().ToString()};
  std::vector<std::string> addresses;
  for (const ifaddrs* one = interfaces; one != nullptr; one = one->ifa_next) {
    if (one->ifa_addr == nullptr || (one->ifa_flags & IFF_UP) == 0) continue;
    const int family = one->ifa_addr->sa_family;
    if (family != AF_INET && family != bound_.family()) continue;
    const std::string host = SocketAddress::From(one->ifa_addr).Numeric().host;
    const bool is_link_local = host.find('%') != std::string::npos;
    if (!is_link_local && addresses.size() < kMaxPeerAddresses) {
      addresses.push_back(Address{host, address().port}.ToString());
    }
  }
  freeifaddrs(interfaces);
  return addresses;
}

absl::StatusOr<v1::ProbePeerResponse> ProbePeerClock(const Capture& capture,
                                                     const v1::PeerEndpoint& peer) {
  if (peer.addresses_size() > kMaxPeerAddresses || peer.secret().size() > kMaxSecretBytes) {
    return absl::InvalidArgumentError("a peer has at most 32 addresses and a secret of 64 bytes");
  }
  std::vector<ProbePath> paths;
  for (const std::string& text : peer.addresses()) {
    const std::optional<SocketAddress> address = NumericPeerAddress(text);
    if (!address) return absl::InvalidArgumentError("a peer's address must be a number and a port");
    paths.emplace_back(*address, peer.secret());
  }

  std::vector<v1::ClockSample> trips;
  int64_t quickest_ns = INT64_MAX;
  int last_gain = 0;
  ProbePath* const path = FirstToAnswer(paths);
  const int64_t limit_ns = capture.NowNs() + absl::ToInt64Nanoseconds(kPeerBurstLimit);
  for (int trip = 0; path != nullptr && trip < kPeerRoundTrips; ++trip) {
    path->NextQuestion();
    const int64_t sent_ns = capture.NowNs();
    path->Ask();
    const std::optional<int64_t> remote_ns = path->Listen();
    const int64_t received_ns = capture.NowNs();
    if (remote_ns) {
      v1::ClockSample& sample = trips.emplace_back();
      sample.set_sent_ns(sent_ns);
      sample.set_remote_ns(*remote_ns);
      sample.set_received_ns(received_ns);
      if (received_ns - sent_ns < quickest_ns - quickest_ns / 16) {
        quickest_ns = received_ns - sent_ns;
        last_gain = trip;
      }
    }
    if (trip - last_gain >= kTripsWithoutGain) break;
    if (received_ns > limit_ns && trip >= kMaxSilences) break;
  }
  if (!trips.empty()) return TightestOf(trips);
  return absl::NotFoundError("no answer over UDP from " + absl::StrJoin(peer.addresses(), ", "));
}

}  // namespace planetrace
