#include "tests/bench/scoreboard/simulator/capture.h"

#include <csignal>
#include <optional>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "tests/bench/scoreboard/simulator/dice.h"
#include "tests/bench/scoreboard/simulator/recorder.h"

namespace planetrace::simulator {
namespace {

// When the rank last started or ended anything.
int64_t LastMoveOf(const Rank& rank) {
  int64_t last_ns = 0;
  for (const Operation& operation : rank.operations) {
    for (const int64_t ns : {operation.start_ns, operation.end_ns}) {
      if (ns != kNever) last_ns = std::max(last_ns, ns);
    }
  }
  return last_ns;
}

Window WindowOf(const Plan& plan, const Job& job) {
  const auto margin_ns = static_cast<int64_t>(0.02 * plan.compute_ns + plan.clock_error_ns);
  int64_t start_ns = kNever;
  for (const Rank& rank : job.ranks) {
    start_ns = std::min(start_ns, rank.operations[rank.steps[kStepsBefore].first].start_ns);
  }
  start_ns -= margin_ns;
  if (plan.Fatal() == nullptr) return {start_ns, EndOfStep(job, plan.last_step()) + margin_ns};

  int64_t still_ns = 0;
  for (const Rank& rank : job.ranks) still_ns = std::max(still_ns, LastMoveOf(rank));
  Dice dice({plan.seed, 7});
  const auto after = [&](double least_s, double most_s) {
    return still_ns + static_cast<int64_t>(dice.Between(least_s, most_s) * 1e9);
  };
  if (!plan.is_captured_late) return {start_ns, after(20, 60)};
  start_ns = after(30, 300);
  return {start_ns, start_ns + 5'000'000'000};
}

void Raise(v1::Exit& exit, absl::string_view exception, absl::string_view frame) {
  exit.set_code(1);
  exit.set_exception(std::string(exception));
  exit.set_traceback(absl::StrCat("Traceback (most recent call last):\n",
                                  "  File \"/job/train.py\", line 60, in <module>\n  File ", frame,
                                  "\n", exception, "\n"));
}

// How a rank ends after the death that the plan holds, with `time_ns` in the simulation's time.
std::optional<v1::Exit> ExitOf(const Plan& plan, const Fault& death, int64_t death_ns, int rank) {
  v1::Exit exit;
  Dice dice({plan.seed, rank, 8});
  const auto follow = [&](double least_ns, double most_ns) {
    exit.set_time_ns(death_ns + static_cast<int64_t>(dice.Between(least_ns, most_ns)));
  };
  if (rank == death.rank) {
    exit.set_time_ns(death_ns);
    if (death.variant % 3 == 0) {
      Raise(exit, "IndexError: index 512 is out of bounds",
            "\"/job/data.py\", line 17, in mix_examples");
    } else {
      exit.set_signal(death.variant % 3 == 1 ? SIGKILL : SIGSEGV);
      exit.set_out_of_memory(death.variant % 6 == 1);
    }
  } else if (!plan.has_gpu) {
    follow(2e6, 500e6);
    Raise(exit, "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer",
          "\"/job/train.py\", line 45, in train");
  } else if (rank / kRanksPerHost == death.rank / kRanksPerHost) {
    follow(100e6, 110e6);  // Their launcher ends them.
    exit.set_signal(SIGTERM);
  } else if (death.variant % 2 == 0) {
    follow(2e9, 10e9);  // NCCL's watchdog does. In the other jobs they still hang at the stop.
    exit.set_signal(SIGABRT);
  } else {
    return std::nullopt;
  }
  return exit;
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

void EndProcess(v1::Exit exit, Window& window, v1::Process& process, v1::Host& host) {
  window.stop_ns = exit.time_ns();
  window.ends_by_exit = true;
  exit.set_time_ns(window.host_start_ns + exit.time_ns() - window.start_ns);
  if (!exit.exception().empty()) exit.set_exception_time_ns(exit.time_ns());
  if (exit.signal() != 0) {
    process.set_status(kPartial);
    process.set_reason("it was killed during the capture; its events up to then are kept");
    host.set_status(kPartial);
    host.set_reason("some processes are not complete");
  }
  *process.mutable_exit() = std::move(exit);
}

}  // namespace

absl::Status WriteSession(const Plan& plan, const Job& job, const std::filesystem::path& folder) {
  const Window common = WindowOf(plan, job);
  const Fault* fatal = plan.Fatal();
  const bool has_death = fatal != nullptr && fatal->type == FaultType::kDeath;
  const int64_t death_ns = has_death ? LastMoveOf(job.ranks[fatal->rank]) + 15'000'000 : kNever;

  SessionBuilder session;
  session.manifest().set_stop_ns(SessionBuilder::kStartNs + common.stop_ns - common.start_ns);
  Window of_host;
  for (int rank = 0; rank < plan.ranks; ++rank) {
    const int host = rank / kRanksPerHost;
    if (rank % kRanksPerHost == 0) of_host = AddHost(plan, host, common, session);
    const int pid = 4000 + rank % kRanksPerHost;
    v1::Process& process = session.AddProcess(pid, rank);
    process.set_job("simulated");
    process.set_role(kRankRole);
    process.set_command("python train.py");
    process.set_world_size(plan.ranks);
    process.set_local_rank(rank % kRanksPerHost);
    Window window = of_host;
    if (const auto exit = has_death ? ExitOf(plan, *fatal, death_ns, rank) : std::nullopt) {
      EndProcess(*exit, window, process, *session.manifest().mutable_hosts(host));
    }
    RecordEvents(plan, job, rank, pid, window, session);
    RecordSamples(plan, job, rank, pid, window, session);
  }
  return session.Open().SaveAs(folder);
}

}  // namespace planetrace::simulator
