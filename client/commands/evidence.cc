#include "client/commands/evidence.h"

#include <set>

#include "absl/strings/str_cat.h"
#include "client/commands/deferred_stop.h"
#include "client/commands/judgement.h"
#include "client/commands/terminal.h"
#include "client/diagnose/wanted_detail.h"
#include "proto/base/status.h"
#include "proto/base/units.h"
#include "proto/scan/scanner.h"

namespace planetrace {
namespace {

// Up to here all events are cheap enough, and make the better evidence.
constexpr size_t kMostHostsInDetail = 8;
// With the events of some ranks, others may turn out to be needed.
constexpr int kMostRoundsOfDetail = 2;
constexpr size_t kMostRanksInRound = 24;

// A rank with its workers, or a process that has no rank: its host, rank and pid.
using Family = std::tuple<int, int, int>;

Family FamilyOf(int host, int rank, int pid) { return {host, rank, rank == kNoRank ? pid : 0}; }

// `asked` has the families that were asked for before, and gains these.
ProcessesByHost ChooseDetail(const v1::Manifest& manifest, const Judged& judged,
                             std::set<Family>& asked) {
  ProcessesByHost chosen;
  const size_t most = asked.size() + kMostRanksInRound;
  for (const int i : report::WantedDetail(*judged.profile, judged.report.findings)) {
    const report::ProcessProfile& process = judged.profile->processes[i];
    const Family family = FamilyOf(process.host, process.rank, process.pid);
    if (asked.size() == most || !asked.insert(family).second) continue;
    for (const v1::Process& member : manifest.hosts(process.host).processes()) {
      if (FamilyOf(process.host, member.rank(), member.pid()) != family) continue;
      chosen[process.host].push_back(member.id());
    }
  }
  return chosen;
}

}  // namespace

void DetailFlag::AddTo(Command& command) {
  command
      .Option("--detail", choice_,
              "Whose events to download: all, or after summaries the suspects' (auto: all from up "
              "to 8 hosts)")
      .OneOf({"auto", "all", "suspects"});
}

bool DetailFlag::WantsSummaries(const Cluster& cluster) const {
  if (choice_ != "auto") return choice_ == "suspects";
  return cluster.hosts.size() > kMostHostsInDetail;
}

uint32_t DetailFlag::SummaryKept(const Cluster& cluster,
                                 std::span<const v1::ListProcessesResponse> answers) const {
  if (!WantsSummaries(cluster)) return 0;
  size_t processes = 0;
  for (const v1::ListProcessesResponse& answer : answers) {
    processes += std::ranges::count_if(answer.host().processes(), report::MayStep);
  }
  // Processes that have ended, or have no agent, are not listed.
  return report::MaxKeptOfEach(std::max(processes, cluster.hosts.size()));
}

absl::StatusOr<Judged> JudgeSession(const std::filesystem::path& folder, const std::string& name,
                                    report::Format format) {
  ASSIGN_OR_RETURN(Session session, Session::Open(folder));
  session.set_name(name);
  Judged judged;
  ASSIGN_OR_RETURN(judged.profile, report::Scan(session));
  judged.report = Judge(session, {}, *judged.profile, format);
  RETURN_IF_ERROR(DeferredStop::Check());
  return judged;
}

absl::StatusOr<Judged> JudgeWithDetail(const std::filesystem::path& folder,
                                       const v1::Manifest& manifest, Judged judged,
                                       report::Format format, const DetailFetcher& fetch) {
  std::set<Family> asked;
  std::vector<std::string> failures;
  for (int round = 0; round < kMostRoundsOfDetail; ++round) {
    const ProcessesByHost chosen = ChooseDetail(manifest, judged, asked);
    if (chosen.empty()) break;
    ASSIGN_OR_RETURN(const std::vector<std::string> failed, fetch(chosen));
    failures.insert(failures.end(), failed.begin(), failed.end());
    if (failed.size() == chosen.size()) break;
    const std::string name = judged.profile->name;
    judged = {};  // A profile of many ranks is large.
    ASSIGN_OR_RETURN(judged, JudgeSession(folder, name, format));
  }
  if (const size_t left = report::WantedDetail(*judged.profile, judged.report.findings).size();
      left > 0 && failures.empty()) {
    judged.report.notes_on_findings.push_back(
        absl::StrCat("What ", Plural(left, "more process", "more processes"),
                     " did is known from summaries alone: --detail all gets their events."));
  }
  for (const std::string& failure : failures) {
    judged.report.missing.push_back("the events behind a summary, of " + failure);
  }
  return judged;
}

Evidence::Evidence(std::filesystem::path folder, v1::Manifest manifest, const Cluster& cluster,
                   absl::Duration timeout)
    : folder_(std::move(folder)),
      manifest_(std::move(manifest)),
      cluster_(cluster),
      timeout_(timeout) {}

Evidence::~Evidence() { ReleaseCaptures(manifest_, cluster_.hosts, timeout_, kept_folder_); }

absl::StatusOr<Judged> Evidence::AddDetail(Judged judged, report::Format format) {
  const auto fetch = [this](const ProcessesByHost& chosen) {
    size_t count = 0;
    for (const auto& [host, ids] : chosen) count += ids.size();
    PrintDiagnostic(absl::StrCat("Fetching the events of ", Plural(count, "process", "processes"),
                                 " on ", Plural(chosen.size(), "host"), "."));
    return FetchDetail(folder_, chosen, cluster_.hosts, timeout_, manifest_);
  };
  return JudgeWithDetail(folder_, manifest_, std::move(judged), format, fetch);
}

}  // namespace planetrace
