// Decides what `why` looks at: how much of the past, and whether that is enough.
#pragma once

#include <optional>
#include <set>
#include <span>
#include <string>

#include "absl/time/time.h"
#include "client/diagnose/findings.h"
#include "proto/profiler.pb.h"

namespace planetrace {

// It takes about this many steps to tell a fault from the job's noise.
inline constexpr int64_t kStepsToJudge = 10;

struct PastChoice {
  absl::Duration last;
  // How long ago the latest failure was that `last` leaves out, since other jobs run now.
  std::optional<absl::Duration> older_failure;
};

// Five minutes, or longer if steps are long, or if a death that matters lies further back.
// `answers` are those of ListProcesses with `progress`. If daemons will send summaries that keep
// `summary_kept` steps, it is no longer than those hold.
PastChoice ChoosePast(std::span<const v1::ListProcessesResponse> answers,
                      uint32_t summary_kept = 0);

// Whether the finding is one that a short look from now on could miss.
bool IsIncident(const report::Finding& finding);

struct LiveLook {
  std::string reason;  // Why the history is not enough, like "The history holds only 3 steps".
  // Set if the history shows the jobs' pace. Otherwise the look lasts until it has seen steps.
  std::optional<absl::Duration> duration;
  bool needs_past = true;  // Whether it is judged together with the history.
};

// Empty if the history says all that there is to say. `profile` and `findings` are the history's.
std::optional<LiveLook> ChooseLiveLook(const report::Profile& profile,
                                       std::span<const report::Finding> findings);

// CUPTI attaches to some jobs only between two steps, so a look must allow for the longest steps.
absl::Duration TimeToAttach(std::span<const v1::ListProcessesResponse> answers);

// With very many hosts, reading all histories only to find that a GPU job needs a look from now on
// would double the wait. So if every job is making steps, a few hosts are read first.
struct Scouts {
  std::set<std::string> addresses;  // Empty if it is not worth it, or something may have stopped.
  absl::Duration gpu_look;          // Long enough for the job with the longest steps.
};
Scouts ChooseScouts(std::span<const v1::ListProcessesResponse> answers);

// For a look without findings. If a job stands still at its end, but not yet for as long as some
// hangs take to be judged, this says what would settle it. Otherwise it is empty.
std::string DoubtAboutHang(const report::Profile& profile);

}  // namespace planetrace
