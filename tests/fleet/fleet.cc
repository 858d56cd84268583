#include "tests/fleet/fleet.h"

#include <malloc.h>
#include <sys/prctl.h>
#include <sys/resource.h>

#include <csignal>
#include <thread>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "proto/base/status.h"
#include "server/daemon/tcp_sockets.h"
#include "tests/bench/scoreboard/simulator/dice.h"
#include "tests/fleet/host_port.h"
#include "tests/fleet/simulated_host.h"

namespace planetrace::fleet {
namespace {

constexpr int kHostsPerSubnet = 250;
constexpr absl::Duration kAdvancePeriod = absl::Milliseconds(10);
constexpr timeval kMishapPeriod = {.tv_usec = 20'000};
constexpr timeval kTidyPeriod = {.tv_sec = 1};
constexpr int64_t kMishapAfterNs = 1000 * kNsPerMs;

struct Machine {
  Address address;
  std::unique_ptr<SimulatedHost> host;
  std::unique_ptr<PeerClockServer> peer_clock;
  std::unique_ptr<RpcServers> servers;
  std::unique_ptr<HostPort> port;
  std::atomic<int64_t> recorded_ns = 0;
};

// The clocks are drawn here, since a host's drift is in the times of its events.
absl::StatusOr<std::vector<HostContext>> RecordHosts(const Options& options,
                                                     const Scenario& scenario) {
  std::vector<HostContext> hosts(scenario.host_count());
  std::vector<absl::Status> statuses(std::max(1U, std::thread::hardware_concurrency()));
  std::atomic<int> next = 0;
  const auto work = [&](absl::Status& status) {
    for (int i = next++; i < std::ssize(hosts); i = next++) {
      simulator::Dice dice({options.seed, i, 11});
      HostContext& host = hosts[i];
      host.name = absl::StrFormat("gpu%04d", i + 1);
      host.clock.skew_ns = absl::ToInt64Nanoseconds(dice.Between(-1, 1) * options.skew);
      host.clock.drift = dice.Between(-1e-6, 1e-6) * options.drift_ppm;
      host.has_history =
          options.history > absl::ZeroDuration() && !options.without_history.contains(i + 1);
      absl::StatusOr<HostRecord> record = RecordHost(scenario, i, host.clock.drift);
      status.Update(record.status());
      if (record.ok()) host.record = *std::move(record);
    }
  };
  {
    std::vector<std::jthread> workers;
    workers.reserve(statuses.size());
    for (absl::Status& status : statuses) workers.emplace_back(work, std::ref(status));
  }
  for (const absl::Status& status : statuses) RETURN_IF_ERROR(status);
  return hosts;
}

void PrintLine(const std::string& line) {
  puts(line.c_str());
  fflush(stdout);
}

class Fleet {
 public:
  Fleet(const Options& options, TemporaryFolder spools)
      : options_(options), spools_(std::move(spools)) {
    event_config* config = event_config_new();
    event_config_set_flag(config, EVENT_BASE_FLAG_PRECISE_TIMER);
    loop_ = event_base_new_with_config(config);
    event_config_free(config);
  }

  absl::Status Add(HostContext context) {
    const int index = static_cast<int>(machines_.size());
    const int number = index + 1;
    const int port = machines_.empty() ? options_.port : machines_[0].address.port;
    Machine& machine = machines_.emplace_back();
    machine.address = {
        absl::StrCat("127.1.", index / kHostsPerSubnet, ".", index % kHostsPerSubnet + 1), port};
    ASSIGN_OR_RETURN(TcpSockets sockets, ListenOnTcp(machine.address));
    machine.address.port = sockets.port;

    context.spool_folder = spools_->path();
    context.presents = &presents_;
    machine.host = std::make_unique<SimulatedHost>(std::move(context));
    Backend backend{.coordinator = machine.host.get()};
    if (options_.has_peer_clocks) {
      ASSIGN_OR_RETURN(machine.peer_clock,
                       PeerClockServer::Start({machine.address.host, 0}, *machine.host));
      backend.peer_clock = machine.peer_clock.get();
    }
    if (options_.relays) backend.relay = {{*Network::Parse("127.1.0.0/16")}, {sockets.port}};
    machine.servers = RpcServers::Create(std::move(backend));
    RETURN_IF_ERROR(machine.servers->Configure(Protocol::kPlanetrace, {machine.address}));

    const bool is_delayed = options_.delayed.empty() || options_.delayed.contains(number);
    machine.port = std::make_unique<HostPort>(
        loop_, std::move(sockets.listeners[0]), *machine.servers,
        HostPort::Link{is_delayed ? options_.delay : absl::ZeroDuration(),
                       options_.freezing.contains(number)});
    if (options_.refusing.contains(number)) machine.port->Die();
    if (options_.silent.contains(number)) machine.port->Freeze();
    return absl::OkStatus();
  }

  // The items of a JSON list.
  std::string DescribeHosts() const {
    return absl::StrJoin(machines_, ", ", [](std::string* out, const Machine& machine) {
      const HostContext& host = machine.host->context();
      absl::StrAppendFormat(out, R"({"name": "%s", "address": "%s", "skew_ns": %d, "drift": %g})",
                            host.name, machine.address.ToString(), host.clock.skew_ns,
                            host.clock.drift);
    });
  }

  // Thousands of servers would take long to shut down one by one, so the process just ends.
  [[noreturn]] void Run() {
    std::thread([this] {
      for (;; absl::SleepFor(kAdvancePeriod)) {
        for (Machine& machine : machines_) machine.recorded_ns = machine.host->Advance();
      }
    }).detach();
    On<&Fleet::ReadInput>(STDIN_FILENO, EV_READ);
    On<&Fleet::CauseMishaps>(-1, 0, &kMishapPeriod);
    On<&Fleet::Tidy>(-1, 0, &kTidyPeriod);
    for (const int signal : {SIGINT, SIGTERM}) On<&Fleet::Stop>(signal, EV_SIGNAL);
    event_base_dispatch(loop_);
    spools_.reset();
    _exit(0);
  }

 private:
  template <void (Fleet::*kHandle)()>
  void On(int source, short what, const timeval* period = nullptr) {
    const auto handle = [](int, short, void* fleet) { (static_cast<Fleet*>(fleet)->*kHandle)(); };
    event* made = event_new(loop_, source, static_cast<short>(what | EV_PERSIST), handle, this);
    event_add(events_.emplace_back(made), period);
  }

  void Stop() { event_base_loopbreak(loop_); }

  void Tidy() {
    for (Machine& machine : machines_) machine.port->ForgetEnded();
  }

  void CauseMishaps() {
    for (size_t i = 0; i < machines_.size(); ++i) {
      if (machines_[i].recorded_ns < kMishapAfterNs) continue;
      if (options_.dying.erase(static_cast<int>(i) + 1) != 0) machines_[i].port->Die();
      if (options_.freezing.erase(static_cast<int>(i) + 1) != 0) machines_[i].port->Freeze();
    }
  }

  void ReadInput() {
    char byte = 0;
    if (read(STDIN_FILENO, &byte, 1) != 1) return Stop();
    if (byte != '\n') return;
    Traffic traffic;
    for (const Machine& machine : machines_) machine.port->AddTrafficTo(traffic);
    rusage usage{};
    getrusage(RUSAGE_SELF, &usage);
    PrintLine(absl::StrFormat(
        R"({"connections": %d, "sent_bytes": %d, "received_bytes": %d, "cpu_seconds": %.3f})",
        traffic.connections, traffic.sent_bytes, traffic.received_bytes,
        absl::ToDoubleSeconds(absl::DurationFromTimeval(usage.ru_utime) +
                              absl::DurationFromTimeval(usage.ru_stime))));
  }

  Options options_;
  std::optional<TemporaryFolder> spools_;
  event_base* loop_ = nullptr;
  std::vector<event*> events_;
  Presents presents_;
  std::deque<Machine> machines_;
};

// The daemons of a cluster share nothing. Here their thousands of threads would share a few of
// malloc's arenas, and a kernel's table of futexes that is sized by the number of cores.
void MakeRoomForThreads() {
  constexpr int kFutexHash = 78;  // PR_FUTEX_HASH and PR_FUTEX_HASH_SET_SLOTS, of Linux 6.16.
  constexpr int kSetSlots = 1;
  prctl(kFutexHash, kSetSlots, 1 << 15, 0, 0);
  mallopt(M_ARENA_MAX, 1 << 14);
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);  // As in the daemon.
}

}  // namespace

absl::Status Serve(const Options& options) {
  MakeRoomForThreads();
  RaiseDescriptorLimit();
  signal(SIGPIPE, SIG_IGN);
  ASSIGN_OR_RETURN(Scenario scenario, Simulate(options));
  ASSIGN_OR_RETURN(std::vector<HostContext> hosts, RecordHosts(options, scenario));
  scenario.job = {};
  malloc_trim(0);
  ASSIGN_OR_RETURN(TemporaryFolder spools, TemporaryFolder::Create());
  Fleet fleet(options, std::move(spools));
  for (HostContext& host : hosts) RETURN_IF_ERROR(fleet.Add(std::move(host)));
  PrintLine(absl::StrFormat(
      R"({"size": %d, "layout": "%s", "labels": %s, "step_ns": %d, "history_ns": %d, )"
      R"("epoch_ns": %d, "hosts": [%s]})",
      scenario.plan.ranks, scenario.plan.Describe(), scenario.labels, scenario.step_ns,
      scenario.present_ns - scenario.history_start_ns, HostClock::EpochNs(),
      fleet.DescribeHosts()));
  fleet.Run();
}

}  // namespace planetrace::fleet
