#include "client/capture/fetch.h"

#include <deque>
#include <map>
#include <thread>

#include "absl/time/clock.h"
#include "client/capture/download.h"
#include "client/discovery/kubernetes.h"
#include "client/session/jobs.h"
#include "client/session/manifest.h"
#include "client/transport/parallel.h"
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
    std::vector<LinkedHost> dialled = dialer->Dial(TargetsAt(addresses, timeout));
    for (size_t i = 0; i < members.size(); ++i) linked[members[i]] = std::move(dialled[i]);
  }
  return linked;
}

// The client may have died before it could tell the host when the window ends.
void RepeatStop(HostLink& link, const v1::Host& host, int64_t stop_ns, absl::Duration timeout) {
  v1::StopRequest request;
  request.set_capture_id(host.stream().capture_id());
  request.set_stop_ns(ToHostNs(host.clock(), stop_ns));
  link.Stop(request, timeout).IgnoreError();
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
  for (size_t i = 0; i < hosts.size(); ++i) {
    downloads.emplace_back(*linked[i].link, TimeSource::Real(), folder, *hosts[i]);
  }
  std::atomic<bool> is_abandoned = false;
  std::atomic<bool> is_done = false;
  std::thread workers([&] {
    ForEachInParallel(hosts.size(), [&](size_t i) {
      RepeatStop(*linked[i].link, *hosts[i], manifest.stop_ns(), timeout / 2);
      downloads[i].PlanRepair();
      downloads[i].Run(
          {.timeout = timeout,
           .is_window_open =
               [&] { return ClientNowNs() < manifest.stop_ns() && downloads[i].error().ok(); },
           .is_abandoned = [&] { return is_abandoned.load(); }});
    });
    is_done = true;
  });
  const auto progress = [&] {
    std::vector<HostProgress> all;
    all.reserve(downloads.size());
    for (const Download& download : downloads) all.push_back(download.Progress());
    return all;
  };
  for (; !is_done; absl::SleepFor(absl::Milliseconds(10))) {
    const auto action = observer.OnTick({CaptureObserver::Phase::kDownloading, {}, progress});
    if (action == CaptureObserver::Action::kContinue) continue;
    is_abandoned = true;
    for (const LinkedHost& host : linked) host.link->CancelCalls();
  }
  workers.join();

  const bool lacked_ranks = TakeMissingRankWarnings(manifest);
  for (size_t i = 0; i < hosts.size(); ++i) {
    *hosts[i] = downloads[i].Outcome();
    LeaveOutUnaskedArguments(*hosts[i]);
  }
  ReconcileJobNames(manifest);
  if (lacked_ranks) AddMissingRankWarnings(manifest);
  RETURN_IF_ERROR(session.Finish(manifest));
  ForEachInParallel(hosts.size(), [&](size_t i) { downloads[i].ReleaseIfComplete(timeout); });
  return manifest;
}

absl::StatusOr<std::vector<std::string>> FetchDetail(const std::filesystem::path& folder,
                                                     const ProcessesByHost& wanted,
                                                     const std::vector<LinkedHost>& hosts,
                                                     absl::Duration timeout,
                                                     v1::Manifest& manifest) {
  const auto links = LinksByAddress(hosts);
  const std::vector<std::pair<int, std::vector<uint32_t>>> asked(wanted.begin(), wanted.end());
  std::vector<std::string> failures(asked.size());
  ForEachInParallel(asked.size(), [&](size_t i) {
    v1::Host& host = *manifest.mutable_hosts(asked[i].first);
    v1::Host extended = host;
    extended.mutable_stream()->mutable_summary()->mutable_detail()->Add(asked[i].second.begin(),
                                                                        asked[i].second.end());
    Download download(*links.at(host.address()), TimeSource::Real(), folder, extended);
    download.Run({.timeout = timeout,
                  .is_window_open = [] { return false; },
                  .is_abandoned = [] { return false; }});
    if (download.error().ok()) {
      *host.mutable_stream() = download.Outcome().stream();
    } else {
      failures[i] = absl::StrCat(host.name(), ": ", download.error().message());
      // Some of a process's events would pass for all of them.
      std::error_code ignored;
      std::filesystem::resize_file(folder / host.stream().file(), host.stream().bytes(), ignored);
    }
  });
  std::erase(failures, "");
  RETURN_IF_ERROR(SessionFolder::Reopen(folder).Save(manifest));
  return failures;
}

void ReleaseCaptures(const v1::Manifest& manifest, const std::vector<LinkedHost>& hosts,
                     absl::Duration timeout) {
  const auto links = LinksByAddress(hosts);
  ForEachInParallel(manifest.hosts_size(), [&](size_t i) {
    const v1::Host& host = manifest.hosts(static_cast<int>(i));
    if (!host.stream().has_summary() || host.stream().unfinished()) return;
    v1::ReleaseRequest request;
    request.set_capture_id(host.stream().capture_id());
    links.at(host.address())->Release(request, timeout).IgnoreError();  // The spool expires anyway.
  });
}

}  // namespace planetrace
