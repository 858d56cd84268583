#include "client/diagnose/hangs/hangs.h"

#include "absl/strings/str_cat.h"
#include "client/diagnose/hangs/arrows.h"
#include "client/diagnose/hangs/hang_findings.h"
#include "client/diagnose/number_text.h"
#include "client/diagnose/untimed_samples.h"

namespace planetrace::report {
namespace {

std::string NoteOnPause(const Profile& profile, const hang::WaitGraph& graph,
                        const hang::Hang& pause) {
  const hang::Meeting& meeting = graph.meetings[pause.meetings[0]];
  const hang::Member& awaited = graph.members[pause.at_fault[0]];
  return absl::StrCat(
      "When the capture ends, ", NamesOf(profile, hang::ProcessesOf(graph, meeting.waiting)),
      meeting.waiting.size() == 1 ? " has" : " have", " waited ", TimeText(ToNs(meeting.wait_ps)),
      " for ", profile.processes[awaited.process].label,
      awaited.place.frames.empty() ? "" : ", in " + hang::LineText(profile, awaited.place),
      ". That may be an ordinary pause: look again to see whether it lasts.");
}

}  // namespace

std::vector<Finding> FindingsOnHangs(const Profile& profile, const Job& job,
                                     std::vector<std::string>* notes) {
  const hang::WaitGraph graph = hang::BuildWaitGraph(profile, job);
  const auto [hangs, pause] = hang::Judge(profile, job, graph);
  if (notes != nullptr && hangs.empty() && !pause.at_fault.empty() && !graph.ends_in_death) {
    notes->push_back(NoteOnPause(profile, graph, pause));
  }
  return hang::DescribeHangs(profile, job, graph, hangs);
}

bool IsAboutHang(const Finding& finding) {
  return finding.kind == "absent" || finding.kind == "mismatch" || finding.kind == "deadlock" ||
         finding.kind == "stalled";
}

bool CanShowHang(const Profile& profile, const Job& job) {
  size_t with_waits = 0;
  for (const int i : job.members) {
    const ProcessProfile& process = profile.processes[i];
    if (HasUntimedSamples(process)) continue;
    const auto is_on_host = [](const analysis::CollectiveSeries& series) {
      return series.last.device == Collective::kOnHost;
    };
    const bool has_counts = std::ranges::any_of(
        process.groups, [](const analysis::Group& group) { return group.last_entered >= 0; });
    if (process.is_imported && has_counts) return true;
    with_waits += has_counts || !process.code_times.empty() || !process.open.empty() ||
                  std::ranges::any_of(process.series, is_on_host);
  }
  const auto shows_steps = [&](int i) {
    const ProcessProfile& process = profile.processes[i];
    return process.samples > 0 && (!process.steps.empty() || process.cut_step_ps > 0);
  };
  return profile.window.ps() >= hang::kShortestStayPs &&
         (with_waits >= 2 || std::ranges::any_of(job.processes, shows_steps));
}

}  // namespace planetrace::report
