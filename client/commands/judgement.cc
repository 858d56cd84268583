#include "client/commands/judgement.h"

#include "absl/strings/str_cat.h"
#include "client/diagnose/diagnosis.h"
#include "client/diagnose/hangs/hangs.h"
#include "client/diagnose/number_text.h"

namespace planetrace {
namespace {

report::Report SummaryOf(const report::Profile& profile, report::Format format) {
  const report::Request request{.format = format};
  report::Report result = report::Draft(profile, request);
  report::Finish(request, /*baseline=*/nullptr, result);
  return result;
}

// From when on all its steps and collectives would fit into their lists, at the pace that those
// show. It is 0 if they do already.
int64_t StartOfLatestPs(const report::ProcessProfile& process) {
  constexpr double kShareUsed = 0.8;  // The pace may have risen.
  const auto span_of = [](const auto& list) { return list.back().end_ps - list.front().start_ps; };
  int64_t fits_ps = INT64_MAX;
  if (process.has_more_steps && !process.steps.empty()) fits_ps = span_of(process.steps);
  if (process.has_more_collectives && !process.collectives.empty()) {
    const int64_t first_ps =
        process.folding ? process.steps[0].start_ps : process.collectives[0].start_ps;
    fits_ps = std::min(fits_ps, process.collectives.back().end_ps - first_ps);
  }
  if (fits_ps == INT64_MAX) return 0;
  // The steps of a hung job end long before its samples do.
  auto end_ps = static_cast<double>(process.seen.end_ps);
  const auto count = static_cast<double>(process.step_times.count());
  const auto kept = static_cast<double>(process.steps.size());
  if (count > kept && kept > 0) {
    const int64_t last_ps =
        process.training.ps() > 0 ? process.training.end_ps : process.seen.end_ps;
    end_ps = static_cast<double>(last_ps - process.cut_step_ps);
  } else if (kept > 0 && !process.has_more_steps && process.cut_step_ps > 0) {
    end_ps = static_cast<double>(process.steps.back().end_ps);
  }
  return static_cast<int64_t>(std::max(0.0, end_ps - kShareUsed * static_cast<double>(fits_ps)));
}

// The deaths and hangs of `whole` that `latest` does not tell.
std::vector<report::Finding> StopsLeftOut(const report::Profile& whole,
                                          const report::Report& latest) {
  std::vector<report::Finding> stops = report::FindStops(whole);
  std::erase_if(stops, [&](const report::Finding& stop) {
    return std::ranges::any_of(latest.findings, [&](const report::Finding& other) {
      if (report::IsAboutHang(stop)) return report::IsAboutHang(other) && other.job == stop.job;
      return other.kind == stop.kind && other.host == stop.host && other.pid == stop.pid;
    });
  });
  return stops;
}

}  // namespace

report::Report Judge(Session& session, report::Selection selection, const report::Profile& profile,
                     report::Format format) {
  int64_t from_ps = 0;
  for (const report::ProcessProfile& process : profile.processes) {
    from_ps = std::max(from_ps, StartOfLatestPs(process));
  }
  if (from_ps <= profile.window.start_ps) return SummaryOf(profile, format);
  selection.from = absl::Nanoseconds(profile.SinceOriginNs(from_ps));
  const auto later = report::Scan(session, selection);
  if (!later.ok()) return SummaryOf(profile, format);  // Its note says what was compared.
  report::Report latest = SummaryOf(**later, format);
  const std::vector<report::Finding> stops = StopsLeftOut(profile, latest);
  // A page draws each finding from the scan that made it.
  if (!stops.empty() && format == report::Format::kHtml) return SummaryOf(profile, format);
  latest.findings.insert(latest.findings.begin(), stops.begin(), stops.end());
  latest.missing = profile.missing;
  const std::string note = absl::StrCat("Only the last ", report::TimeText(latest.duration_ns),
                                        " of ", report::TimeText(report::ToNs(profile.window.ps())),
                                        " are compared, since no more steps and collectives fit. "
                                        "Deaths and hangs are of all the time.");
  latest.notes.insert(latest.notes.begin(), note);
  latest.notes_on_findings.insert(latest.notes_on_findings.begin(), note);
  return latest;
}

}  // namespace planetrace
