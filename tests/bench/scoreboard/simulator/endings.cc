#include "tests/bench/scoreboard/simulator/endings.h"

#include <csignal>
#include <optional>

#include "absl/strings/str_cat.h"
#include "proto/base/contract.h"
#include "tests/bench/scoreboard/simulator/dice.h"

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

}  // namespace

int64_t StillSince(const Job& job) {
  int64_t still_ns = 0;
  for (const Rank& rank : job.ranks) still_ns = std::max(still_ns, LastMoveOf(rank));
  return still_ns;
}

void EndIfDead(const Plan& plan, const Job& job, Window& window, v1::Process& process) {
  const Fault* fatal = plan.Fatal();
  if (fatal == nullptr || fatal->type != FaultType::kDeath) return;
  const int64_t death_ns = LastMoveOf(job.ranks[fatal->rank]) + 15'000'000;
  std::optional<v1::Exit> exit = ExitOf(plan, *fatal, death_ns, process.rank());
  if (!exit) return;
  window.stop_ns = exit->time_ns();
  window.ends_by_exit = true;
  exit->set_time_ns(window.host_start_ns + window.OnHost(exit->time_ns()));
  if (!exit->exception().empty()) exit->set_exception_time_ns(exit->time_ns());
  if (exit->signal() != 0) {
    process.set_status(kPartial);
    process.set_reason("it was killed during the capture; its events up to then are kept");
  }
  *process.mutable_exit() = *std::move(exit);
}

}  // namespace planetrace::simulator
