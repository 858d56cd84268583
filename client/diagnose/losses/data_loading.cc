#include "client/diagnose/losses/data_loading.h"

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "client/diagnose/number_text.h"
#include "proto/base/units.h"

namespace planetrace::report {
namespace {

constexpr double kMinLoaderShare = 0.15;
// A function explains the waits for batches only if it takes this share of their time.
constexpr double kMinLoaderCauseShare = 0.25;
// Workers that make batches for this share of their time are what the job waits for.
constexpr double kBusyWorkerShare = 0.6;

double LoaderShareOf(const ProcessProfile& process) {
  const TimeUse& use = process.in_training;
  return ToNs(std::max<int64_t>(0, use.loader_ps - process.own_cost.loading_ps)) /
         ToNs(use.wall_ps);
}

// Where samples found batches being made for a PyTorch DataLoader.
struct BatchMaking {
  int workers = 0;
  double worker_ns = 0;  // All of their main threads' time. The next three are parts of it.
  double making_ns = 0;
  double blocked_ns = 0;
  double without_core_ns = 0;
  double in_ranks_ns = 0;  // The time that the ranks took to make batches themselves.
  // How long workers, and ranks in the loader, waited for a core outside the making of batches.
  double held_up_ns = 0;
};

BatchMaking SampleBatchMaking(const Profile& profile, const Job& job, const Interval& training) {
  const SampledStacks& stacks = profile.samples;
  std::vector<bool> makes_batch(stacks.size());
  std::vector<bool> is_in_loader(stacks.size());
  for (StackId id = kNoStack + 1; id < stacks.size(); ++id) {
    makes_batch[id] = makes_batch[stacks[id].caller] ||
                      absl::StrContains(profile.names[stacks[id].name], "/_utils/fetch.py:");
    is_in_loader[id] = is_in_loader[stacks[id].caller] ||
                       absl::StrContains(profile.names[stacks[id].name], "/torch/utils/data/");
  }
  BatchMaking all;
  for (const int i : job.processes) {
    const ProcessProfile& process = profile.processes[i];
    BatchMaking own;
    for (const ThreadTimeline& thread : process.threads) {
      for (const SampleRow& row : thread.rows) {
        // A worker's other threads hand the batches over.
        const bool is_for_batches = is_in_loader[row.key.stack] || process.role == kWorkerRole;
        if (is_for_batches && !makes_batch[row.key.stack] &&
            row.key.activity == ThreadActivity::kWaitingForCore) {
          all.held_up_ns += ToNs(training.OverlapPs(row.start_ps, row.end_ps));
        }
      }
      if (!thread.drives_job) continue;
      for (const SampleRow& row : thread.rows) {
        const double ns = ToNs(training.OverlapPs(row.start_ps, row.end_ps));
        own.worker_ns += ns;
        if (!makes_batch[row.key.stack]) continue;
        own.making_ns += ns;
        if (row.key.activity == ThreadActivity::kBlocked) own.blocked_ns += ns;
        if (row.key.activity == ThreadActivity::kWaitingForCore) own.without_core_ns += ns;
      }
    }
    if (CanShowLoading(process)) {
      all.in_ranks_ns += own.making_ns;
    } else if (own.making_ns > 0) {  // Other helpers, as of a compiler, make none.
      ++all.workers;
      all.worker_ns += own.worker_ns;
      all.making_ns += own.making_ns;
      all.blocked_ns += own.blocked_ns;
      all.without_core_ns += own.without_core_ns;
    }
  }
  return all;
}

void AdviseOnLoading(const std::string& loader, const BatchMaking& making, double waited_ns,
                     const std::string& function, Finding& finding) {
  const std::string code = function.empty() ? "each sample" : function;
  if (absl::StrContains(loader, "IteratorGetNext")) {
    finding.advice =
        "End the tf.data pipeline with prefetch(), and give its map() calls num_parallel_calls.";
    return;
  }
  if (absl::StrContains(loader, "SingleProcess") || making.in_ranks_ns >= waited_ns / 2) {
    finding.evidence.emplace_back(
        "The loader has no workers: the training loop makes its batches.");
    finding.advice =
        "Give the DataLoader workers (num_workers), so that batches are made while the job trains.";
    return;
  }
  if (making.held_up_ns >= waited_ns / 2 && making.making_ns < kBusyWorkerShare * waited_ns) {
    finding.cause = RootCause::kCpuContention;
    finding.evidence.push_back(absl::StrCat("Handing the batches over waits about ",
                                            TimeText(making.held_up_ns), " for a core."));
    finding.advice = "Find what else runs on the job's cores, and give it more of them.";
    return;
  }
  if (making.workers == 0) {
    finding.advice =
        absl::StrCat("Give the DataLoader more workers (num_workers), or make ", code, " cheaper.");
    return;
  }
  const double busy = making.making_ns / making.worker_ns;
  std::string state = absl::StrCat(Plural(making.workers, "worker makes", "workers make"),
                                   " batches for ", PercentText(busy), " of the time");
  if (busy < kBusyWorkerShare) {
    finding.advice =
        "The workers have time to spare, so try persistent_workers=True, a higher prefetch_factor, "
        "and batches of fewer and smaller tensors.";
  } else if (making.without_core_ns >= making.making_ns / 3) {
    absl::StrAppend(&state, ", with no core for ",
                    PercentText(making.without_core_ns / making.making_ns), " of that");
    finding.advice = absl::StrCat("Give the job more cores, or make ", code,
                                  " cheaper: more workers would not help.");
  } else if (making.blocked_ns >= making.making_ns / 2) {
    absl::StrAppend(&state, ", blocked for ", PercentText(making.blocked_ns / making.making_ns),
                    " of that");
    finding.advice = absl::StrCat("Raise num_workers, since ", code,
                                  " mostly waits, or move the data to faster storage.");
  } else {
    finding.advice =
        absl::StrCat("Raise num_workers if cores are free, or make ", code, " cheaper.");
  }
  finding.evidence.push_back(state + ".");
}

}  // namespace

bool CanShowLoading(const ProcessProfile& process) {
  return process.in_training.loader_calls > 0 && process.in_training.wall_ps > 0;
}

std::optional<Finding> FindSlowLoading(const Profile& profile, const Job& job) {
  std::vector<int> loading;
  double waited_ns = 0;
  int64_t calls = 0;
  for (const int i : job.processes) {
    const ProcessProfile& process = profile.processes[i];
    if (!CanShowLoading(process)) continue;
    loading.push_back(i);
    waited_ns += LoaderShareOf(process) * ToNs(process.in_training.wall_ps);
    calls += process.in_training.loader_calls;
  }
  if (loading.empty()) return std::nullopt;
  const auto share_of = [&](int i) { return LoaderShareOf(profile.processes[i]); };
  std::ranges::stable_sort(loading, std::greater(), share_of);
  const double share = share_of(loading[loading.size() / 2]);
  if (share < kMinLoaderShare) return std::nullopt;

  const ProcessProfile& worst = profile.processes[loading[0]];
  const std::string& loader = profile.names[worst.loader];
  Finding finding{
      .kind = "data_loading",
      .summary =
          absl::StrCat("Getting the next batch takes ", PercentText(share), " of the step time"),
      .evidence = {absl::StrCat(loader, ": ", Plural(calls, "call"), ", ",
                                TimeText(waited_ns / static_cast<double>(calls)), " on average.")},
      .cause = RootCause::kLoader,
      .cost = share};
  std::erase_if(loading, [&](int i) { return share_of(i) < kMinLoaderShare; });
  finding.culprits = std::move(loading);
  const std::optional<Cause> cause =
      FindLoaderCause(profile, {&profile.processes[job.processes[0]], job.processes.size()});
  std::string function;
  // Else the wait is not for the batches to be made, but for them to be handed over.
  if (cause && cause->own_ns >= kMinLoaderCauseShare * waited_ns) {
    function = ShortFrameName(cause->name);
    absl::StrAppend(&finding.summary, ", in ", function);
    finding.evidence.push_back(absl::StrCat(
        "Making the batches takes ", cause->is_sampled ? "about " : "", TimeText(cause->own_ns),
        ", over all processes, in ", DescribeStack(cause->stack), "."));
    finding.causes = {*cause};
  }
  AdviseOnLoading(loader, SampleBatchMaking(profile, job, worst.training), waited_ns, function,
                  finding);
  return finding;
}

}  // namespace planetrace::report
