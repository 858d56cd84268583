#include "client/scan/scan_notes.h"

#include "absl/strings/str_cat.h"
#include "proto/base/contract.h"
#include "proto/base/units.h"

namespace planetrace::report {
namespace {

void NoteTrainingTime(Profile& profile) {
  constexpr int64_t kPartWorthANote = 10;
  int64_t longest_ps = 0;
  bool skips_first_step = false;
  for (const ProcessProfile& process : profile.processes) {
    longest_ps = std::max(longest_ps, process.in_training.wall_ps);
    skips_first_step = skips_first_step || process.first_step_is_start_up;
  }
  const int64_t window_ps = profile.window.ps();
  if (longest_ps == 0 || window_ps - longest_ps < window_ps / kPartWorthANote) return;
  profile.notes.push_back(
      absl::StrCat("Shares are of training time, which is ", FormatNanoseconds(ToNs(longest_ps)),
                   " of the ", FormatNanoseconds(ToNs(window_ps)),
                   ". The rest is before the first step, after the last, or "
                   "not recorded.",
                   skips_first_step ? " A slow first step counts as start-up." : ""));
}

void NoteHistory(Profile& profile) {
  // The hosts' clocks are fitted anew after the window is set, so its end may differ by a little.
  constexpr int64_t kClockSlackPs = 10'000'000'000;
  int64_t earliest_ps = INT64_MAX;
  int64_t latest_ps = 0;
  for (const ProcessProfile& process : profile.processes) {
    earliest_ps = std::min(earliest_ps, process.history_until_ps);
    latest_ps = std::max(latest_ps, process.history_until_ps);
  }
  if (latest_ps == 0) return;
  profile.is_all_history = earliest_ps > 0 && earliest_ps + kClockSlackPs >= profile.window.end_ps;
  if (profile.is_all_history) {
    profile.notes.emplace_back(
        "All of this comes from the history, which has no kernels, NVTX, operators or Python "
        "calls.");
    return;
  }
  profile.notes.push_back(
      absl::StrCat(earliest_ps == latest_ps ? "The first " : "On some hosts, up to the first ",
                   FormatNanoseconds(profile.SinceOriginNs(latest_ps)),
                   " come from the history, which has no kernels, NVTX, operators or Python calls. "
                   "Those, and GPU time, count only from there on."));
}

void NoteWhatIsListed(const Scanner::Options& options, Profile& profile) {
  const auto any = [&](auto test) { return std::ranges::any_of(profile.processes, test); };
  const std::string count = FormatCount(options.max_kept);
  if (any([](auto& process) { return process.has_more_steps || process.has_more_collectives; })) {
    profile.notes.push_back(absl::StrCat(
        "Only the first ", count, " steps and collectives of each process are compared",
        options.keeps_latest ? "." : ": --from chooses later ones."));
  } else if (options.keeps_latest && any([](auto& process) {
               return process.step_times.count() > std::ssize(process.steps);
             })) {
    profile.notes.push_back(
        absl::StrCat("Only the last ", count, " steps of each process are compared, at most."));
  }
  if (any([](auto& process) { return process.folding.has_value(); })) {
    profile.notes.push_back(absl::StrCat("Of each process, at most the last ", count,
                                         " collectives are listed. Of earlier steps, only the "
                                         "time that it waited in each is kept."));
  }
}

void NoteLimits(Profile& profile) {
  const auto trees = profile.trees();
  const auto any_tree = [&](bool (Tree::*test)() const) {
    return std::any_of(trees.begin(), trees.end(), [&](Tree* tree) { return (tree->*test)(); });
  };
  if (profile.names.overflowed()) {
    profile.notes.emplace_back(
        "There are too many distinct names to keep: the later ones count as (other names).");
  }
  if (any_tree(&Tree::overflowed)) {
    profile.notes.push_back(absl::StrCat("A tree is full at ", FormatCount(Tree::kMaxNodes),
                                         " paths: later ones count as their parent's self time."));
  }
  if (profile.samples.overflowed()) {
    profile.notes.emplace_back(
        "There are too many distinct stacks to keep: later frames count as their caller's self "
        "time.");
  }
  if (any_tree(&Tree::is_coarse)) {
    profile.notes.emplace_back("There are so many rows that some percentiles are rough.");
  }
  if (std::any_of(profile.processes.begin(), profile.processes.end(),
                  [](const ProcessProfile& process) { return process.runs_ahead_of_gpu; })) {
    profile.notes.emplace_back(
        "The host runs ahead of the GPU, so each step lasts until its GPU work ends.");
  }
  if (profile.hosts.size() > 1 &&
      std::any_of(profile.hosts.begin(), profile.hosts.end(), [](const HostProfile& host) {
        return host.clock_bound_ns == kUnknownBound && host.status != kFailed;
      })) {
    profile.notes.emplace_back(
        "Some hosts are aligned by their recorded start times: no clock bound is known.");
  }
}

}  // namespace

void NoteWhatWasScanned(Session& session, const Scanner::Options& options, Profile& profile) {
  NoteWhatIsListed(options, profile);
  const std::string clock_note = session.ClockNote();  // NoteLimits has its own.
  for (std::string& note : session.ImportNotes()) {
    if (note != clock_note) profile.notes.push_back(std::move(note));
  }
  NoteHistory(profile);
  NoteLimits(profile);
  NoteTrainingTime(profile);
}

}  // namespace planetrace::report
