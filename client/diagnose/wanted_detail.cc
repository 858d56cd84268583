#include "client/diagnose/wanted_detail.h"

#include "absl/container/flat_hash_set.h"
#include "client/scan/jobs.h"

namespace planetrace::report {
namespace {

constexpr size_t kCulpritsInDetail = 8;  // Of one finding.
constexpr size_t kFewInDetail = 3;

// At most `count`, spread evenly.
void AppendSome(const std::vector<int>& all, size_t count, std::vector<int>& chosen) {
  count = std::min(count, all.size());
  for (size_t i = 0; i < count; ++i) chosen.push_back(all[i * all.size() / count]);
}

}  // namespace

std::vector<int> WantedDetail(const Profile& profile, std::span<const Finding> findings) {
  std::vector<int> wanted;
  for (const Finding& finding : findings) AppendSome(finding.culprits, 1, wanted);
  wanted.insert(wanted.end(), profile.missed_detail.begin(), profile.missed_detail.end());
  for (const Finding& finding : findings) {
    if (!finding.ranks.empty()) AppendSome(finding.culprits, kCulpritsInDetail, wanted);
    AppendSome(finding.peers, 1, wanted);
    if (!finding.waits.empty()) AppendSome(finding.waits[0].waiting, 1, wanted);
  }
  absl::flat_hash_set<int> chosen(wanted.begin(), wanted.end());
  for (const Job& job : profile.jobs) {
    const std::vector<int>& all = MembersOrAll(job);
    const size_t in_detail = std::ranges::count_if(
        all, [&](int i) { return !profile.processes[i].is_summary || chosen.contains(i); });
    if (in_detail < kFewInDetail) AppendSome(all, kFewInDetail, wanted);
  }
  chosen.clear();
  std::erase_if(
      wanted, [&](int i) { return !profile.processes[i].is_summary || !chosen.insert(i).second; });
  return wanted;
}

}  // namespace planetrace::report
