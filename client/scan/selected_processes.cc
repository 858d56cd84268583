#include "client/scan/selected_processes.h"

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "proto/base/contract.h"

namespace planetrace::report {
namespace {

bool HasRank(const Selection& selection, int rank) {
  return selection.ranks.empty() ||
         std::any_of(selection.ranks.begin(), selection.ranks.end(),
                     [&](auto& range) { return range.first <= rank && rank <= range.second; });
}

bool IsNameOf(const std::string& name, const v1::Host& host) {
  return name == host.name() || name == host.address();
}

// A profile of another tool can have events that belong to no process.
bool HasEventsOfItsOwn(const Session& session, int host) {
  const std::vector<FrameLocation>& frames = session.stream(host).frames;
  return session.host(host).processes().empty() &&
         std::any_of(frames.begin(), frames.end(), [](auto& f) { return f.header.rows() > 0; });
}

}  // namespace

absl::Status CheckHosts(const Session& session, const Selection& selection) {
  const auto& hosts = session.manifest().hosts();
  for (const std::string& name : selection.hosts) {
    if (std::any_of(hosts.begin(), hosts.end(), [&](auto& host) { return IsNameOf(name, host); })) {
      continue;
    }
    constexpr int kMaxListed = 8;
    std::vector<std::string> known;
    for (int i = 0; i < std::min(hosts.size(), kMaxListed); ++i) known.push_back(hosts[i].name());
    if (hosts.size() > kMaxListed) known.emplace_back("...");
    return absl::NotFoundError(absl::StrCat(session.name(), " has no host '", name, "': it has ",
                                            absl::StrJoin(known, ", ")));
  }
  return absl::OkStatus();
}

std::vector<SelectedProcess> SelectProcesses(const Session& session, const Selection& selection,
                                             Profile& profile) {
  std::vector<SelectedProcess> chosen;
  for (int i = 0; i < session.host_count(); ++i) {
    const v1::Host& host = session.host(i);
    if (!selection.hosts.empty() &&
        std::none_of(selection.hosts.begin(), selection.hosts.end(),
                     [&](auto& name) { return IsNameOf(name, host); })) {
      continue;
    }
    const size_t before = chosen.size();
    const auto index = static_cast<int>(profile.hosts.size());
    for (const v1::Process& process : host.processes()) {
      if (!HasRank(selection, process.rank())) continue;
      const std::string label = process.rank() == kNoRank
                                    ? absl::StrCat(host.name(), " pid ", process.pid())
                                    : absl::StrCat("rank ", process.rank());
      chosen.push_back({i,
                        process.id(),
                        &process,
                        {.host = index,
                         .pid = process.pid(),
                         .rank = process.rank(),
                         .role = process.role(),
                         .no_agent = process.no_agent(),
                         .label = label,
                         .status = process.status(),
                         .dropped = process.dropped()}});
    }
    if (selection.ranks.empty() && HasEventsOfItsOwn(session, i)) {
      chosen.push_back(
          {.host = i, .profile = {.host = index, .label = host.name(), .status = host.status()}});
    }
    if (selection.ranks.empty() || chosen.size() > before) {
      profile.hosts.push_back(
          {host.name(), host.status(), host.reason(), host.clock().error_bound_ns()});
    }
  }
  std::stable_sort(
      chosen.begin(), chosen.end(), [](const SelectedProcess& a, const SelectedProcess& b) {
        return static_cast<unsigned>(a.profile.rank) < static_cast<unsigned>(b.profile.rank);
      });
  return chosen;
}

std::vector<const v1::Process*> UnselectedProcesses(const Session& session,
                                                    const std::vector<SelectedProcess>& chosen) {
  absl::flat_hash_set<const v1::Process*> selected;
  for (const SelectedProcess& entry : chosen) selected.insert(entry.record);
  std::vector<const v1::Process*> others;
  for (const v1::Host& host : session.manifest().hosts()) {
    for (const v1::Process& process : host.processes()) {
      if (!selected.contains(&process)) others.push_back(&process);
    }
  }
  return others;
}

}  // namespace planetrace::report
