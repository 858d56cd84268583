#include "client/diagnose/findings.h"

#include "absl/strings/str_cat.h"
#include "client/scan/ranks_text.h"

namespace planetrace::report {
namespace {

std::vector<int> RanksOf(const Profile& profile, const std::vector<int>& processes) {
  std::vector<int> ranks;
  for (const int i : processes) {
    if (profile.processes[i].rank != kNoRank) ranks.push_back(profile.processes[i].rank);
  }
  std::ranges::sort(ranks);
  ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
  return ranks;
}

}  // namespace

const char* NameOf(RootCause cause) {
  constexpr const char* kNames[] = {"unknown",        "code", "loader",  "gc",     "gil",
                                    "cpu_contention", "io",   "compile", "memory", "gpu",
                                    "network"};
  return kNames[static_cast<int>(cause)];
}

Finding FindingAbout(const Profile& profile, const std::vector<int>& processes, const char* kind) {
  const ProcessProfile& worst = profile.processes[processes[0]];
  return {.kind = kind,
          .job = profile.jobs[worst.job].name,
          .process = worst.label,
          .host = profile.hosts[worst.host].name,
          .rank = worst.rank,
          .pid = worst.pid,
          .ranks = RanksOf(profile, processes),
          .culprits = processes};
}

std::string NamesOf(const Profile& profile, const std::vector<int>& processes) {
  if (const std::vector<int> ranks = RanksOf(profile, processes); !ranks.empty()) {
    return RanksText(ranks);
  }
  const std::string& label = profile.processes[processes[0]].label;
  return processes.size() == 1 ? label
                               : absl::StrCat(label, " and ", processes.size() - 1, " more");
}

std::string SubjectOf(const Profile& profile, const std::vector<int>& processes) {
  const ProcessProfile& worst = profile.processes[processes[0]];
  std::string subject = NamesOf(profile, processes);
  if (worst.rank == kNoRank) return subject;
  subject[0] = 'R';
  const std::string& job = profile.jobs[worst.job].label;
  if (!job.empty()) absl::StrAppend(&subject, " of ", job);
  const auto shares_host = [&](int i) { return profile.processes[i].host == worst.host; };
  if (std::ranges::all_of(processes, shares_host)) {
    absl::StrAppend(&subject, " on ", profile.hosts[worst.host].name);
  }
  return subject;
}

}  // namespace planetrace::report
