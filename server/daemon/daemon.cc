#include "server/daemon/daemon.h"

#include <malloc.h>
#include <poll.h>
#include <sys/signalfd.h>

#include <chrono>
#include <climits>
#include <csignal>
#include <map>

#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "proto/base/machine_name.h"
#include "proto/base/pod.h"
#include "proto/base/secrets.h"
#include "proto/base/status.h"
#include "proto/base/text.h"
#include "server/agents/agent_hub.h"
#include "server/agents/descriptors.h"
#include "server/daemon/folders.h"
#include "server/daemon/listeners.h"
#include "server/daemon/metrics_server.h"
#include "server/daemon/tcp_sockets.h"
#include "server/log.h"
#include "server/rpc/rpc_servers.h"

namespace planetrace {
namespace {

// Must come before any thread starts, since threads inherit the mask.
UniqueFd CatchStopSignals() {
  signal(SIGPIPE, SIG_IGN);
  signal(SIGXFSZ, SIG_IGN);  // A limit on file size is then a full disk like any other.
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGTERM);
  sigaddset(&signals, SIGINT);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  return UniqueFd(signalfd(-1, &signals, SFD_CLOEXEC));
}

// All that clients connect to.
struct ClientSockets {
  RuntimeSocket local;
  std::vector<std::pair<UniqueFd, Protocol>> tcp;
};

UniqueFd AcceptClient(int listener) {
  UniqueFd connection(accept4(listener, nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  if (!connection.valid() && NoteFailedAccept(errno)) absl::SleepFor(kAcceptPause);
  return connection;
}

void AcceptLocalClient(int listener, RpcServers& servers) {
  UniqueFd connection = AcceptClient(listener);
  ucred peer{};
  socklen_t size = sizeof peer;
  if (getsockopt(connection.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0) {
    servers.AdoptUnix(std::move(connection), peer);
  }
}

void AcceptUntilStopped(ClientSockets& sockets, int stop_signals, bool watch_stdin,
                        DaemonFolders& folders, RpcServers& servers) {
  enum Slot { kSignals, kStdin, kLocal, kFirstTcp };
  std::vector<pollfd> waits = {{.fd = stop_signals, .events = POLLIN},
                               {.fd = watch_stdin ? STDIN_FILENO : -1, .events = POLLIN},
                               {.events = POLLIN}};
  for (const auto& one : sockets.tcp) waits.push_back({.fd = one.first.get(), .events = POLLIN});
  const std::chrono::milliseconds period = absl::ToChronoMilliseconds(kUpkeepPeriod);
  auto upkeep_due = std::chrono::steady_clock::now() + period;
  while (true) {
    waits[kLocal].fd = sockets.local.fd();
    if (poll(waits.data(), waits.size(), static_cast<int>(period.count())) < 0) continue;
    if (waits[kSignals].revents != 0) return;
    char ignored[256];
    if (waits[kStdin].revents != 0 && read(STDIN_FILENO, ignored, sizeof ignored) <= 0) return;
    if (waits[kLocal].revents != 0) AcceptLocalClient(sockets.local.fd(), servers);
    for (size_t i = 0; i < sockets.tcp.size(); ++i) {
      if (waits[kFirstTcp + i].revents == 0) continue;
      UniqueFd connection = AcceptClient(sockets.tcp[i].first.get());
      if (connection.valid()) servers.AdoptTcp(std::move(connection), sockets.tcp[i].second);
    }
    if (std::chrono::steady_clock::now() < upkeep_due) continue;
    folders.Restore();
    sockets.local.Restore();
    upkeep_due = std::chrono::steady_clock::now() + period;
  }
}

// Another pod on the node's network may have the port. Clients know where to look then.
absl::StatusOr<TcpSockets> ListenForPod(const Address& address, const std::string& pod) {
  absl::StatusOr<TcpSockets> opened = ListenOnTcp(address);
  if (opened.ok() || pod.empty()) return opened;
  for (const int port : SparePortsOf(pod)) {
    if (auto spare = ListenOnTcp({address.host, port}); spare.ok()) return spare;
  }
  return opened;
}

absl::StatusOr<std::unique_ptr<PeerClockServer>> AnswerPeers(const Address& address,
                                                             const std::string& pod,
                                                             Coordinator& coordinator) {
  auto server = PeerClockServer::Start(address, coordinator);
  if (server.ok() || pod.empty()) return server;
  return PeerClockServer::Start({address.host, 0}, coordinator);  // Prepare tells peers the port.
}

absl::Status ServeOnTcp(TcpListener listener, Protocol protocol, RpcServers& servers,
                        ClientSockets& sockets) {
  const std::string pod = protocol == Protocol::kPlanetrace ? listener.policy.pod : "";
  ASSIGN_OR_RETURN(TcpSockets opened, ListenForPod(listener.address, pod));
  if (!pod.empty()) listener.policy.challenge = RandomId();
  listener.policy.port = opened.port;
  RETURN_IF_ERROR(servers.Configure(protocol, listener));
  for (UniqueFd& fd : opened.listeners) sockets.tcp.emplace_back(std::move(fd), protocol);
  const std::string address = Address{listener.address.host, opened.port}.ToString();
  Log(Severity::kInfo, protocol == Protocol::kPlanetrace ? "listening" : "serving tensorflow",
      {{"address", address}, {"tls", listener.certificate.empty() ? "no" : "yes"}});
  if (listener.asks_kernel) {
    Log(Severity::kInfo, "no token: any local user can capture their own jobs through " + address);
  } else if (!listener.has_credentials()) {
    Log(Severity::kWarning,
        absl::StrCat("no token: anyone who reaches it can capture ",
                     listener.policy.only_uid ? "the jobs of this user" : "all jobs", " through ",
                     address, "; give --token-file to prevent that"));
  }
  return absl::OkStatus();
}

absl::Status Serve(const DaemonFlags& flags, const std::map<Protocol, TcpListener>& tcp,
                   const MachineClock& clock) {
  const UniqueFd stop_signals = CatchStopSignals();
  RaiseDescriptorLimit();
  ASSIGN_OR_RETURN(DaemonFolders folders, DaemonFolders::Claim(flags));
  CoordinatorOptions options = flags.coordinator;
  options.host_name = ValidUtf8(options.host_name.empty() ? MachineName() : options.host_name);
  options.pod = ValidUtf8(options.pod);
  options.runtime_dir = folders.runtime();
  options.spool_dir = folders.spool();
  options.is_sidecar = flags.sidecar;
  options.clock = &clock;
  Scheduler scheduler;
  options.scheduler = &scheduler;
  ASSIGN_OR_RETURN(const std::unique_ptr<Coordinator> coordinator, Coordinator::Create(options));
  ASSIGN_OR_RETURN(const std::unique_ptr<AgentHub> hub,
                   AgentHub::Create(folders.runtime(), [&](const auto& agent, Agent::Event event) {
                     coordinator->OnAgentEvent(agent, event);
                   }));

  std::unique_ptr<PeerClockServer> peer_clock;
  if (flags.peer_listen) {
    ASSIGN_OR_RETURN(peer_clock, AnswerPeers(*flags.peer_listen, options.pod, *coordinator));
    Log(Severity::kInfo, "answering peers", {{"udp", peer_clock->address().ToString()}});
  }
  const std::unique_ptr<RpcServers> servers =
      RpcServers::Create({.coordinator = coordinator.get(),
                          .peer_clock = peer_clock.get(),
                          .relay = {flags.relay_networks, flags.relay_ports},
                          .scratch_folder = folders.spool(),
                          .max_reply_bytes = flags.tensorflow_max_reply_bytes});
  ClientSockets sockets{.local = {folders.runtime() / kClientSocketName, SOCK_STREAM}};
  for (const auto& [protocol, listener] : tcp) {
    RETURN_IF_ERROR(ServeOnTcp(listener, protocol, *servers, sockets));
  }
  std::unique_ptr<MetricsServer> metrics;
  if (flags.metrics_listen) {
    ASSIGN_OR_RETURN(const std::string token, LoadToken(flags.token_file));
    ASSIGN_OR_RETURN(
        metrics, MetricsServer::Start(*flags.metrics_listen, options, *coordinator,
                                      MetricsAccess(*flags.metrics_listen, token, flags.insecure)));
    Log(Severity::kInfo, "serving metrics", {{"address", metrics->address().ToString()}});
  }

  RETURN_IF_ERROR(sockets.local.Listen());
  Log(Severity::kInfo, "ready",
      {{"name", options.host_name},
       {"runtime_dir", folders.runtime()},
       {"version", PLANETRACE_VERSION}});

  AcceptUntilStopped(sockets, stop_signals.get(), flags.exit_with_stdin, folders, *servers);
  Log(Severity::kInfo, "stopping");
  sockets.local.Close();
  sockets.tcp.clear();
  coordinator->Shutdown();
  return absl::OkStatus();
}

int ExitWith(ExitCode code, const absl::Status& status) {
  fputs(absl::StrCat("planetraced: ", Printable(status.message()), "\n").c_str(), stderr);
  return code;
}

}  // namespace

int RunDaemon(int argc, char** argv, const MachineClock& clock) {
  // Only the first arena shrinks after a capture. Converters allocate by the chunk, so one will do.
  mallopt(M_ARENA_MAX, 1);
  // Debian's Abseil checks the order of locks by default, which costs more than the locks do.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  const auto parsed = ParseDaemonFlags(argc, argv);
  if (const auto* code = std::get_if<ExitCode>(&parsed)) return *code;
  const auto& flags = std::get<DaemonFlags>(parsed);
  std::map<Protocol, TcpListener> tcp;
  for (const auto& [protocol, address] :
       {std::pair(Protocol::kPlanetrace, flags.listen),
        std::pair(Protocol::kTensorFlow, flags.tensorflow_listen)}) {
    if (!address) continue;
    absl::StatusOr<TcpListener> planned = PlanTcpListener(*address, flags);
    if (!planned.ok()) return ExitWith(kExitUsage, planned.status());
    tcp[protocol] = *std::move(planned);
  }
  const absl::Status status = Serve(flags, tcp, clock);
  return status.ok() ? kExitComplete : ExitWith(kExitFailed, status);
}

}  // namespace planetrace
