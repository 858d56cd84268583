// Judges a session twice: from all its events, and from summaries and the detail that they call
// for. It writes the reports to FOLDER/events.json and FOLDER/summaries.json, and prints what the
// second took as JSON. Each process keeps MAX_KEPT steps and collectives, as in a job of 1.5
// million / MAX_KEPT ranks. Usage: both_verdicts SESSION MAX_KEPT FOLDER
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "client/commands/judgement.h"
#include "client/report/formats.h"
#include "proto/base/status.h"
#include "tests/support/summed_up.h"

namespace planetrace {
namespace {

absl::Status WriteReport(const report::Report& report, const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const std::unique_ptr<OutputFile> output, OutputFile::Create(path));
  report::WriteJson(report, *output);
  return output->Commit();
}

absl::Status JudgeBothWays(const std::filesystem::path& input, uint32_t max_kept,
                           const std::filesystem::path& folder) {
  ASSIGN_OR_RETURN(Session session, Session::Open(input));
  SummedUp summed_up(session, max_kept);
  ASSIGN_OR_RETURN(const Judged judged, summed_up.Judge());
  // Once all of a small job is fetched, no summary sets a limit any more.
  report::Selection selection;
  if (std::ranges::any_of(judged.profile->processes, &report::ProcessProfile::is_summary)) {
    selection.max_kept = max_kept;
  }
  ASSIGN_OR_RETURN(const auto profile, report::Scan(session, selection));
  RETURN_IF_ERROR(WriteReport(Judge(session, selection, *profile, report::Format::kJson),
                              folder / "events.json"));
  absl::PrintF("{\"summary_bytes\": %d, \"rank_steps\": %d, \"in_detail\": %d}\n",
               summed_up.summary_bytes(), judged.profile->step_times.count(),
               summed_up.processes_in_detail());
  return WriteReport(judged.report, folder / "summaries.json");
}

}  // namespace
}  // namespace planetrace

int main(int argc, char** argv) {
  uint32_t max_kept = 0;
  if (argc != 4 || !absl::SimpleAtoi(argv[2], &max_kept)) {
    fputs("usage: both_verdicts SESSION MAX_KEPT FOLDER\n", stderr);
    return 2;
  }
  const absl::Status status = planetrace::JudgeBothWays(argv[1], max_kept, argv[3]);
  if (!status.ok()) absl::FPrintF(stderr, "%s\n", status.ToString());
  return status.ok() ? 0 : 1;
}
