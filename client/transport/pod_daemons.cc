#include "client/transport/pod_daemons.h"

#include <map>

#include "absl/strings/match.h"
#include "client/async/event_loop.h"
#include "proto/base/contract.h"

namespace planetrace {
namespace {

// What answers at a pod's port.
struct PortHolder {
  std::string daemon_id;  // Empty if nothing does, or a daemon that refuses to stand for this pod.
  std::string pod;
  std::string name;
  std::string refusal;  // Set if it is known not to be this pod's daemon, and so gets no token.
};

// The same way, but one that a token takes only under TLS.
class ExposedTunnel final : public Tunnel {
 public:
  explicit ExposedTunnel(std::shared_ptr<Tunnel> way) : way_(std::move(way)) {}
  absl::StatusOr<std::string> Open() override { return way_->Open(); }
  absl::Status last_error() const override { return way_->last_error(); }
  bool is_private() const override { return false; }

 private:
  const std::shared_ptr<Tunnel> way_;
};

// Any program on the node may hold the port, so the first call has no token. A daemon checks the
// pod before the token: one that asks for the token does not take itself for another pod's. A
// program that only pretends to ask gets a useless proof, unless the pod's daemon has no --pod.
Task<> AskPortHolder(const LinkedHost& host, Dialer& dialer, absl::Duration timeout,
                     PortHolder& holder) {
  Target exposed = host.target;
  exposed.tunnel = std::make_shared<ExposedTunnel>(host.target.tunnel);
  const LinkedHost tokenless = dialer.Dial({exposed}).front();
  v1::ListProcessesRequest request;
  request.set_protocol_version(kProtocolVersion);
  auto answer = co_await tokenless.link->ListProcesses(request, timeout);
  if (absl::IsUnauthenticated(answer.status())) {
    answer = co_await host.link->ListProcesses(request, timeout);
  } else if (!absl::IsUnavailable(answer.status()) && !absl::IsDeadlineExceeded(answer.status())) {
    holder.refusal = std::string(answer.status().message());
  }
  if (answer.ok()) holder = {answer->daemon_id(), answer->host().pod(), answer->host().name()};
}

// One for each host. Only pods on their nodes' networks are asked.
std::vector<PortHolder> AskPortHolders(const std::vector<LinkedHost>& hosts, Dialer& dialer,
                                       absl::Duration timeout) {
  std::vector<PortHolder> holders(hosts.size());
  TaskGroup calls(EventLoop::Real());
  for (size_t i = 0; i < hosts.size(); ++i) {
    if (hosts[i].target.pod.empty()) continue;
    calls.Start(AskPortHolder(hosts[i], dialer, timeout, holders[i]));
  }
  calls.RunAll();
  return holders;
}

// A daemon without --pod, as of an earlier release, can only be known by its name.
bool IsOwnDaemon(const Target& target, const PortHolder& holder) {
  if (holder.daemon_id.empty()) return false;
  return holder.pod.empty() ? absl::EndsWith(target.pod, "/" + holder.name)
                            : holder.pod == target.pod;
}

void TrySparePorts(std::vector<LinkedHost>& hosts, std::vector<PortHolder>& holders, Dialer& dialer,
                   absl::Duration timeout) {
  std::vector<Target> spares;
  std::vector<size_t> owners;
  for (size_t i = 0; i < hosts.size(); ++i) {
    if (IsOwnDaemon(hosts[i].target, holders[i])) continue;
    for (Target& spare : std::exchange(hosts[i].target.spare_ports, {})) {
      spares.push_back(std::move(spare));
      owners.push_back(i);
    }
  }
  const std::vector<LinkedHost> tried = dialer.Dial(spares);
  const std::vector<PortHolder> found = AskPortHolders(tried, dialer, timeout);
  for (size_t i = 0; i < tried.size(); ++i) {
    if (!IsOwnDaemon(tried[i].target, found[i])) continue;
    hosts[owners[i]] = tried[i];
    holders[owners[i]] = found[i];
  }
}

}  // namespace

std::vector<std::string> LinkPodsToOwnDaemons(std::vector<LinkedHost>& hosts, Dialer& dialer,
                                              absl::Duration timeout) {
  std::vector<PortHolder> holders = AskPortHolders(hosts, dialer, timeout);
  TrySparePorts(hosts, holders, dialer, timeout);
  std::map<std::string, int> pods_by_daemon;
  for (const PortHolder& holder : holders) ++pods_by_daemon[holder.daemon_id];

  std::vector<std::string> unsure;
  for (size_t i = 0; i < hosts.size(); ++i) {
    Target target = hosts[i].target;
    const PortHolder& holder = holders[i];
    if (!holder.refusal.empty()) {
      target.tunnel = NewBlockedTunnel(holder.refusal);
      hosts[i] = dialer.Dial({target}).front();
    }
    // A pod that got no answer fails, or comes up later, like any other host.
    if (holder.daemon_id.empty() || IsOwnDaemon(target, holder)) continue;
    if (!target.is_named_after_pod && pods_by_daemon[holder.daemon_id] == 1) {
      unsure.push_back(target.name);
      continue;
    }
    target.tunnel = NewBlockedTunnel(absl::StrCat(
        "the pod shares its node's ports, and the daemon that answers there, named ", holder.name,
        ", is not known to be its own: start each pod's planetraced with --pod NAMESPACE/NAME"));
    hosts[i] = dialer.Dial({target}).front();
  }
  return unsure;
}

}  // namespace planetrace
