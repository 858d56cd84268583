#include "client/capture/fetch.h"

#include <fcntl.h>

#include <deque>
#include <map>

#include "client/async/worker_pool.h"
#include "client/capture/download.h"
#include "client/discovery/kubernetes.h"
#include "client/session/jobs.h"
#include "client/session/manifest.h"
#include "client/transport/pod_daemons.h"
#include "proto/base/status.h"
#include "proto/clock/client_clock.h"
#include "proto/clock/common_clock.h"

namespace planetrace {
namespace {

// Makes a link to each host. A merged session may name several relays, and each needs a dialer.
absl::StatusOr<std::vector<LinkedHost>> Redial(const std::vector<v1::Host*>& hosts,
                                               const DialOptions& options, absl::Duration timeout) {
  std::map<std::string, std::vector<size_t>> by_relay;
  for (size_t i = 0; i < hosts.size(); ++i) {
    by_relay[options.via.empty() ? hosts[i]->stream().via() : options.via].push_back(i);
  }
  std::vector<LinkedHost> linked(hosts.size());
  for (const auto& [via, members] : by_relay) {
    DialOptions relayed = options;
    relayed.via = via;
    ASSIGN_OR_RETURN(const auto dialer, Dialer::Create(relayed));
    std::vector<std::string> addresses;
    for (const size_t i : members) addresses.push_back(hosts[i]->address());
    ASSIGN_OR_RETURN(const std::vector<Target> targets, TargetsAt(addresses, timeout));
    std::vector<LinkedHost> dialled = dialer->Dial(targets);
    // A daemon that cannot say whose it is needs no warning here: only the right one has the
    // capture.
    LinkPodsToOwnDaemons(dialled, *dialer, timeout);
    for (size_t i = 0; i < members.size(); ++i) linked[members[i]] = std::move(dialled[i]);
  }
  return linked;
}

Task<> Resume(HostLink& link, const v1::Host& host, int64_t stop_ns, absl::Duration timeout,
              Download& download) {
  // The client may have died before it could tell the host when the window ends.
  v1::StopRequest request;
  request.set_capture_id(host.stream().capture_id());
  request.set_stop_ns(ToHostNs(host.clock(), stop_ns));
  const absl::Status status = co_await link.Stop(request, timeout / 2);
  status.IgnoreError();
  co_await download.PlanRepair();
  co_await download.Run();
}

bool SyncPath(const std::filesystem::path& path) {
  const UniqueFd fd(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  return fd.valid() && fsync(fd.get()) == 0;
}

// Each file is synced by itself. Syncing the file system would wait for other programs' data too.
Task<> ReleaseCapture(HostLink& link, const v1::Host& host, absl::Duration timeout,
                      const std::filesystem::path& kept_folder) {
  bool is_safe = true;
  const auto sync = [&] { is_safe = SyncPath(kept_folder / host.stream().file()); };
  if (!kept_folder.empty()) co_await WorkerPool::ForFiles().Run(sync);
  if (!is_safe) co_return;
  v1::ReleaseRequest request;
  request.set_capture_id(host.stream().capture_id());
  const absl::Status status = co_await link.Release(request, timeout);
  status.IgnoreError();  // The spool expires anyway.
}

std::map<std::string, HostLink*> LinksByAddress(const std::vector<LinkedHost>& hosts) {
  std::map<std::string, HostLink*> links;
  for (const LinkedHost& host : hosts) links.emplace(host.target.address, host.link.get());
  return links;
}

}  // namespace

absl::StatusOr<v1::Manifest> FetchSession(const std::filesystem::path& folder,
                                          const DialOptions& options, absl::Duration timeout,
                                          CaptureObserver& observer) {
  RETURN_IF_ERROR(ReadManifest(folder).status());
  ASSIGN_OR_RETURN(const UniqueFd lock, LockSession(folder));
  ASSIGN_OR_RETURN(v1::Manifest manifest, ReadManifest(folder));
  std::vector<v1::Host*> hosts;
  for (v1::Host& host : *manifest.mutable_hosts()) {
    if (host.stream().unfinished() && !host.stream().file().empty()) hosts.push_back(&host);
  }
  if (hosts.empty()) return manifest;
  ASSIGN_OR_RETURN(const std::vector<LinkedHost> linked, Redial(hosts, options, timeout));
  SessionFolder session = SessionFolder::Reopen(folder);
  RETURN_IF_ERROR(session.ReserveSpace(manifest.hosts_size()));

  std::deque<Download> downloads;
  bool is_abandoned = false;
  EventLoop& loop = EventLoop::Real();
  TaskGroup tasks(loop);
  for (size_t i = 0; i < hosts.size(); ++i) {
    const auto is_window_open = [&, i] {
      return ClientNowNs() < manifest.stop_ns() && downloads[i].error().ok();
    };
    downloads.emplace_back(*linked[i].link, folder, *hosts[i],
                           Download::Options{.timeout = timeout,
                                             .kept_folder = folder,
                                             .is_window_open = is_window_open,
                                             .is_abandoned = [&] { return is_abandoned; }});
    tasks.Start(Resume(*linked[i].link, *hosts[i], manifest.stop_ns(), timeout, downloads[i]));
  }
  const auto progress = [&] {
    std::vector<HostProgress> all;
    all.reserve(downloads.size());
    for (const Download& download : downloads) all.push_back(download.Progress());
    return all;
  };
  for (; tasks.running() != 0; loop.RunFor(absl::Milliseconds(10))) {
    const auto action = observer.OnTick({CaptureObserver::Phase::kDownloading, {}, progress});
    if (action == CaptureObserver::Action::kContinue) continue;
    is_abandoned = true;
    for (const LinkedHost& host : linked) host.link->CancelCalls();
  }

  const bool lacked_ranks = TakeMissingRankWarnings(manifest);
  for (size_t i = 0; i < hosts.size(); ++i) {
    *hosts[i] = downloads[i].Outcome();
    LeaveOutUnaskedArguments(*hosts[i]);
  }
  ReconcileJobNames(manifest);
  if (lacked_ranks) AddMissingRankWarnings(manifest);
  RETURN_IF_ERROR(session.Finish(manifest));
  for (Download& download : downloads) tasks.Start(download.ReleaseIfComplete(timeout));
  tasks.RunAll();
  return manifest;
}

absl::StatusOr<std::vector<std::string>> FetchDetail(const std::filesystem::path& folder,
                                                     const ProcessesByHost& wanted,
                                                     const std::vector<LinkedHost>& hosts,
                                                     absl::Duration timeout,
                                                     v1::Manifest& manifest) {
  const auto links = LinksByAddress(hosts);
  // The answer can do without the detail, so a host that is lost gets one more connection and no
  // more.
  const Download::Options options{.timeout = absl::ZeroDuration(), .idle_timeout = timeout / 4};
  std::map<int, Download> downloads;
  TaskGroup tasks(EventLoop::Real());
  for (const auto& [index, processes] : wanted) {
    v1::Host host = manifest.hosts(index);
    if (!host.stream().has_summary()) continue;  // Its events are here already.
    host.mutable_stream()->mutable_summary()->mutable_detail()->Add(processes.begin(),
                                                                    processes.end());
    HostLink& link = *links.at(host.address());
    tasks.Start(downloads.try_emplace(index, link, folder, host, options).first->second.Run());
  }
  tasks.RunAll();
  std::vector<std::string> failures;
  for (const auto& [index, download] : downloads) {
    v1::Host& host = *manifest.mutable_hosts(index);
    if (download.error().ok()) {
      *host.mutable_stream() = download.Outcome().stream();
    } else {
      failures.push_back(absl::StrCat(host.name(), ": ", download.error().message()));
      // Some of a process's events would pass for all of them.
      std::error_code ignored;
      std::filesystem::resize_file(folder / host.stream().file(), host.stream().bytes(), ignored);
    }
  }
  RETURN_IF_ERROR(SessionFolder::Reopen(folder).Save(manifest));
  return failures;
}

void ReleaseCaptures(const v1::Manifest& manifest, const std::vector<LinkedHost>& hosts,
                     absl::Duration timeout, const std::filesystem::path& kept_folder,
                     EventLoop& loop) {
  const auto links = LinksByAddress(hosts);
  const bool is_kept = !kept_folder.empty();
  if (is_kept) SyncPath(kept_folder);  // For the files' names. Some file systems cannot do this.
  // Nothing depends on the answers, so they get little more than the time that so many calls take.
  timeout = std::min(timeout, absl::Seconds(1) + absl::Milliseconds(1) * manifest.hosts_size());
  TaskGroup tasks(loop);
  for (const v1::Host& host : manifest.hosts()) {
    // A whole stream of events was released when it had arrived.
    if (host.stream().unfinished() ? is_kept : !host.stream().has_summary()) continue;
    tasks.Start(ReleaseCapture(*links.at(host.address()), host, timeout, kept_folder));
  }
  tasks.RunAll();
}

}  // namespace planetrace
