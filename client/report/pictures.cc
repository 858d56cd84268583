#include "client/report/pictures.h"

#include <set>

#include "client/report/picture_data.h"

namespace planetrace::report {
namespace {

constexpr size_t kFindingsWithPictures = 3;

}  // namespace

std::vector<bool> WhoIsAtFault(const Profile& profile, const Finding& finding) {
  std::vector<bool> is_at_fault(profile.processes.size());
  const auto is_named = [&](const ProcessProfile& process) {
    return process.rank == kNoRank ? process.label == finding.process
                                   : std::ranges::binary_search(finding.ranks, process.rank);
  };
  for (const int i : finding.culprits) {
    is_at_fault[i] = finding.stage.has_value() || is_named(profile.processes[i]);
  }
  if (finding.culprits.empty()) return is_at_fault;
  for (const int i : profile.jobs[profile.processes[finding.culprits[0]].job].members) {
    if (is_named(profile.processes[i])) is_at_fault[i] = true;
  }
  return is_at_fault;
}

Pictures MakePictures(const Profile& profile, const std::vector<Finding>& findings) {
  Pictures all;
  std::set<std::string> jobs_with_timeline;
  for (size_t i = 0; i < std::min(findings.size(), kFindingsWithPictures); ++i) {
    const Finding& finding = findings[i];
    FindingPictures pictures{.kind = finding.kind,
                             .job = finding.job,
                             .summary = finding.summary,
                             .timeline = MakeRankTimeline(profile, finding),
                             .waits = MakeWaitGraph(profile, finding),
                             .flames = CompareFlames(profile, finding)};
    if (pictures.timeline && !pictures.timeline->incident) {
      // With nobody to highlight, it would only repeat the typical steps that are drawn above.
      const bool is_first = jobs_with_timeline.insert(finding.job).second;
      if (!is_first && finding.ranks.empty()) pictures.timeline.reset();
    }
    if (!pictures.timeline && !pictures.waits && pictures.flames.empty()) continue;
    all.push_back(std::make_shared<FindingPictures>(std::move(pictures)));
  }
  return all;
}

const FindingPictures* PicturesOf(const Pictures& pictures, const Finding& finding) {
  for (const auto& entry : pictures) {
    if (entry->kind == finding.kind && entry->job == finding.job &&
        entry->summary == finding.summary) {
      return entry.get();
    }
  }
  return nullptr;
}

}  // namespace planetrace::report
