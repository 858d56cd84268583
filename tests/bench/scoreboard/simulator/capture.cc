#include "tests/bench/scoreboard/simulator/capture.h"

#include "absl/strings/str_format.h"
#include "tests/bench/scoreboard/simulator/dice.h"
#include "tests/bench/scoreboard/simulator/endings.h"
#include "tests/bench/scoreboard/simulator/recorder.h"
#include "tests/support/session_builder.h"

namespace planetrace::simulator {
namespace {

Window WindowOf(const Plan& plan, const Job& job) {
  const auto margin_ns = static_cast<int64_t>(0.02 * plan.compute_ns + plan.clock_error_ns);
  int64_t start_ns = kNever;
  for (const Rank& rank : job.ranks) {
    start_ns = std::min(start_ns, rank.operations[rank.steps[kStepsBefore].first].start_ns);
  }
  start_ns -= margin_ns;
  if (plan.Fatal() == nullptr) return {start_ns, EndOfStep(job, plan.last_step()) + margin_ns};

  const int64_t still_ns = StillSince(job);
  Dice dice({plan.seed, 7});
  const auto after = [&](double least_s, double most_s) {
    return still_ns + static_cast<int64_t>(dice.Between(least_s, most_s) * 1e9);
  };
  if (!plan.is_captured_late) return {start_ns, after(20, 60)};
  start_ns = after(30, 300);
  return {start_ns, start_ns + 5'000'000'000};
}

// Returns the window as the host has it: a clock that is off opens it too early or too late.
Window AddHost(const Plan& plan, int index, Window window, SessionBuilder& session) {
  Dice dice({plan.seed, index, 9});
  const double bound_ns = index == 0 ? 0 : plan.clock_error_ns;
  const auto error_ns = static_cast<int64_t>(dice.Between(-bound_ns, bound_ns));
  const auto offset_ns = index == 0 ? 0 : static_cast<int64_t>(dice.Between(-2e9, 2e9));
  v1::HostClock& clock = *session.AddHost(absl::StrFormat("node%03d", index)).mutable_clock();
  clock.set_method(index == 0 ? "reference" : "client");
  clock.set_offset_ns(offset_ns);
  clock.set_reference_ns(SessionBuilder::kStartNs);
  clock.set_error_bound_ns(plan.knows_clock_bound ? static_cast<int64_t>(bound_ns) : kUnknownBound);
  return {window.start_ns - error_ns, window.stop_ns - error_ns,
          SessionBuilder::kStartNs + offset_ns};
}

}  // namespace

absl::Status WriteSession(const Plan& plan, const Job& job, const std::filesystem::path& folder) {
  const Window common = WindowOf(plan, job);
  SessionBuilder session;
  session.manifest().set_stop_ns(SessionBuilder::kStartNs + common.stop_ns - common.start_ns);
  Window of_host;
  for (int rank = 0; rank < plan.ranks; ++rank) {
    const int host = rank / kRanksPerHost;
    if (rank % kRanksPerHost == 0) of_host = AddHost(plan, host, common, session);
    v1::Process& process = session.AddProcess(PidOf(rank), rank);
    process.MergeFrom(DescribeRank(plan, rank));
    Window window = of_host;
    EndIfDead(plan, job, window, process);
    if (process.status() != kComplete) {
      session.manifest().mutable_hosts(host)->set_status(kPartial);
      session.manifest().mutable_hosts(host)->set_reason("some processes are not complete");
    }
    const auto add = [&](const Chunk& chunk) { session.AddChunk(chunk); };
    RecordEvents(plan, job, rank, window, add);
    RecordSamples(plan, job, rank, window, add);
  }
  return session.Open().SaveAs(folder);
}

}  // namespace planetrace::simulator
