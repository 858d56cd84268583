#include <sys/ioctl.h>

#include <memory>

#include "absl/strings/match.h"
#include "client/commands/inquiry.h"
#include "client/commands/judgement.h"
#include "client/commands/reporting.h"
#include "client/commands/terminal.h"
#include "client/export/timeline.h"
#include "client/import/inputs.h"
#include "client/import/profile_search.h"
#include "client/report/formats.h"
#include "client/session/manifest.h"
#include "proto/base/status.h"
#include "proto/base/text.h"

namespace planetrace {
namespace {

constexpr absl::Duration kLongestWindow = absl::Hours(7 * 24);
constexpr size_t kWidestBrief = 100;
constexpr size_t kNarrowestBrief = 60;

struct WhyFlags {
  std::string output;
  std::string format = "text";
  std::optional<absl::Duration> duration;
  std::optional<absl::Duration> last;
  DetailFlag detail;
  ClusterFlags cluster;
};

size_t BriefWidth() {
  winsize size{};
  if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) != 0 || size.ws_col == 0) return kWidestBrief;
  return std::clamp<size_t>(size.ws_col, kNarrowestBrief, kWidestBrief);
}

// Returns the exit code.
absl::StatusOr<int> PrintAnswer(report::Report result, report::Format format) {
  ASSIGN_OR_RETURN(const std::unique_ptr<OutputFile> output, OutputFile::Create("-"));
  const std::vector<std::string> missing = result.missing;
  if (format == report::Format::kText) {
    report::WriteBrief(result, BriefWidth(), *output);
  } else {
    WriteAs(format, std::move(result), *output);
    PrintFolded(missing, "planetrace: warning: ");
  }
  RETURN_IF_ERROR(output->Commit());
  return missing.empty() ? kExitComplete : kExitPartial;
}

// No host has a slash in its name, unless it is an address like xla://node:9999.
bool CanOnlyBePath(const std::string& word) {
  std::error_code error;
  return (absl::StrContains(word, '/') && !absl::StrContains(word, ':')) ||
         std::filesystem::is_regular_file(word, error) ||
         std::filesystem::exists(std::filesystem::path(word) / kManifestName, error);
}

// Empty if the words are hosts. A folder that holds no profile may be named after its host.
std::optional<absl::StatusOr<Session>> OpenIfStored(const std::vector<std::string>& words) {
  if (std::ranges::any_of(words, CanOnlyBePath)) return OpenInputs(words);
  const auto holds_profiles = [](const std::string& word) {
    std::error_code error;
    return std::filesystem::is_directory(word, error) &&
           !absl::IsNotFound(FindProfiles(word).status());
  };
  if (std::ranges::none_of(words, holds_profiles)) return std::nullopt;
  absl::StatusOr<Session> session = OpenInputs(words);
  if (!session.ok()) {
    session = absl::InvalidArgumentError(absl::StrCat(
        session.status().message(), ". A host with the name of a folder is written NAME:PORT"));
  }
  return session;
}

absl::StatusOr<int> ExplainStored(const WhyFlags& flags, absl::StatusOr<Session> session) {
  const ClusterFlags& cluster = flags.cluster;
  if (flags.duration || flags.last || !flags.output.empty() || cluster.NamesProcesses() ||
      cluster.HasHostOptions()) {
    return UsageError(absl::StrCat(
        "'", cluster.sources.lists[0], "' is a stored capture, so only --rank and --format apply. ",
        "`planetrace report` has more filters; a host of that name is written NAME:PORT"));
  }
  const auto ranks = ParseRanges(cluster.ranks, "--rank");
  if (!ranks.ok()) return UsageError(ranks.status().message());
  RETURN_IF_ERROR(session.status());
  RETURN_IF_ERROR(HostsWithData(*session).status());
  const report::Selection selection{.ranks = *ranks};
  ASSIGN_OR_RETURN(const auto profile, report::Scan(*session, selection));
  const report::Format format = FormatNamed(flags.format);
  return PrintAnswer(Judge(*session, selection, *profile, format), format);
}

absl::StatusOr<int> ExplainRunning(const WhyFlags& flags) {
  for (const std::optional<absl::Duration>& length : {flags.duration, flags.last}) {
    if (length && (*length <= absl::ZeroDuration() || *length > kLongestWindow)) {
      return UsageError("--duration and --last must be more than 0, and at most 7 days");
    }
  }
  InquiryRequest request{.folder = flags.output,
                         .is_kept = !flags.output.empty(),
                         .last = flags.last,
                         .duration = flags.duration,
                         .detail = flags.detail,
                         .format = FormatNamed(flags.format)};
  std::optional<TemporaryFolder> scratch;
  if (request.is_kept) {
    RETURN_IF_ERROR(SessionFolder::CheckFree(request.folder));
  } else {
    ASSIGN_OR_RETURN(scratch, TemporaryFolder::Create());
    request.folder = scratch->path() / "why";  // A report is named after its folder.
  }
  const absl::StatusOr<Cluster> cluster =
      OpenCluster(flags.cluster, flags.cluster.NamesProcesses());
  if (!cluster.ok()) return UsageErrorOrFailure(cluster.status());
  ASSIGN_OR_RETURN(report::Report result, Inquire(flags.cluster, *cluster, request));
  if (request.is_kept) {
    PrintDiagnostic("Saved the evidence. Read all of it with: planetrace report " +
                    ShellWord(flags.output));
  }
  return PrintAnswer(std::move(result), request.format);
}

int Explain(const WhyFlags& flags) {
  std::optional<absl::StatusOr<Session>> stored = OpenIfStored(flags.cluster.sources.lists);
  const absl::StatusOr<int> exit_code =
      stored ? ExplainStored(flags, *std::move(stored)) : ExplainRunning(flags);
  return exit_code.ok() ? *exit_code : Failure(exit_code.status());
}

}  // namespace

void AddWhyCommand(Program& program) {
  auto flags = std::make_shared<WhyFlags>();
  Command command(
      program, "why", "Say why a job is slow, stuck or dead, and who is at fault",
      "  planetrace why\n"
      "  planetrace why 'gpu[01-16]' -o evidence    # and keep the session\n"
      "  planetrace why --slurm-job 4242 --format json\n"
      "  planetrace why --pid 4242                  # also with no agent and no daemon\n"
      "  planetrace why run1                        # a stored session or trace");
  command.Option("-o,--output", flags->output, "Keep the evidence here, as a session")
      .Placeholder("DIR")
      .Option("-f,--format", flags->format, "Text fits one screen; the others are as for `report`")
      .OneOf({"text", "json", "csv", "html"})
      .Option("--last", flags->last, "Read exactly this much of the history (5min)")
      .Option("-d,--duration", flags->duration, "Look for exactly this long from now on");
  flags->detail.AddTo(command);
  flags->cluster.AddTo(command);
  command.Run([flags] { return Explain(*flags); });
}

}  // namespace planetrace
