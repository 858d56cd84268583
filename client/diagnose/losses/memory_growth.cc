#include "client/diagnose/losses/memory_growth.h"

#include <cmath>
#include <map>

#include "absl/strings/str_cat.h"
#include "client/diagnose/losses/lone_code.h"
#include "client/diagnose/losses/recompilation.h"
#include "client/diagnose/losses/steady_growth.h"
#include "client/diagnose/number_text.h"
#include "proto/base/units.h"

namespace planetrace::report {
namespace {

constexpr double kMinSecondsWithSteps = 2.5;
// Without steps, nothing else tells a leak from loading a model.
constexpr double kMinSecondsWithoutSteps = 30;
constexpr double kMinGrownMebibytes = 16;
// Resident memory takes in planetrace's buffer, as far as events have been written to it.
constexpr double kOwnBufferMebibytes = 32;
constexpr double kMebibytesPerEvent = 128.0 / (1 << 20);
// The cost falls from the first to the second as the time that is left grows between these.
constexpr double kMostLeakCost = 0.15;
constexpr double kLeastLeakCost = 0.02;
constexpr double kSoonSeconds = 600;
constexpr double kFarSeconds = 7 * 24 * 3600;
// A peer is flat if it grows by less than this share of what the leaking ones do.
constexpr double kFlatShare = 0.25;

struct MemoryTrend : Trend {
  int process = 0;
  const MemorySeries* series = nullptr;
  const ProcessProfile* pacer = nullptr;

  // Until it reaches the limit, or where none is known, until it has doubled.
  double SecondsLeft() const {
    const double limit = series->limit_mebibytes > 0 ? series->limit_mebibytes : 2 * last_mebibytes;
    return std::max(0.0, limit - last_mebibytes) / mebibytes_per_second;
  }
};

// `pacer` is the process whose steps say when the job trains.
std::optional<Trend> TrendInTraining(const MemorySeries& series, const ProcessProfile& pacer) {
  const bool has_steps = pacer.training.ps() > 0;
  if (has_steps && pacer.step_times.count() < kEnoughSteps) return std::nullopt;
  const std::optional<Trend> trend =
      TrendOf(series.points, has_steps ? pacer.training : Interval{0, INT64_MAX});
  const double min_seconds = has_steps ? kMinSecondsWithSteps : kMinSecondsWithoutSteps;
  if (!trend || trend->seconds() < min_seconds) return std::nullopt;
  // A leak may begin part of the way through.
  for (const int parts : {2, 4}) {
    if (trend->is_steady || (has_steps && pacer.step_times.count() < parts * kEnoughSteps)) break;
    const Interval end{trend->time.end_ps - trend->time.ps() / parts, trend->time.end_ps};
    std::optional<Trend> late = TrendOf(series.points, end);
    if (!late || !late->is_steady || late->seconds() < min_seconds) continue;
    // One tooth of a slow sawtooth rises steadily too, but no higher than the one before.
    const bool is_new_height = std::ranges::none_of(series.points, [&](const auto& point) {
      return point.time_ps >= trend->time.start_ps && point.time_ps < end.start_ps &&
             point.mebibytes > late->last_mebibytes - late->grown_mebibytes() / 2;
    });
    if (!is_new_height) continue;
    late->is_late = true;
    return late;
  }
  return trend;
}

bool IsLeak(const Profile& profile, const MemoryTrend& trend) {
  const ProcessProfile& process = profile.processes[trend.process];
  const double own_mebibytes =
      trend.series->gpu.empty()
          ? std::min(kOwnBufferMebibytes, kMebibytesPerEvent * static_cast<double>(process.events))
          : 0;
  return trend.is_steady && trend.grown_mebibytes() >= kMinGrownMebibytes + own_mebibytes &&
         trend.SecondsLeft() <= kFarSeconds &&
         // A compiler keeps all that it has made, and that has a finding of its own.
         !(trend.series->gpu.empty() && FindRecompilation(profile, {.processes = {trend.process}}));
}

std::string MebibytesText(double mebibytes) {
  return FormatBytes(static_cast<uint64_t>(std::clamp(mebibytes, 0.0, 1e12) * (1 << 20)));
}

std::string RoughTimeText(double seconds) {
  const auto in = [&](double unit, const char* name) {
    return Plural(std::llround(seconds / unit), name);
  };
  if (seconds < 120) return in(1, "second");
  if (seconds < 2 * 3600) return in(60, "minute");
  return seconds < 48 * 3600 ? in(3600, "hour") : in(24 * 3600, "day");
}

enum class MemoryKind : uint8_t {
  kResident,
  kCard,
  kSharedCard,  // Any of the jobs on its host may be the one that uses it.
};

class GrowthJudge {
 public:
  GrowthJudge(const Profile& profile, const Job& job) : profile_(profile), job_(job) {
    for (const int i : job.processes) {
      if (profile.processes[i].training.ps() > 0) pacers_.try_emplace(PlaceOf(i), i);
      for (const MemorySeries& series : profile.processes[i].signs.memory) {
        if (!series.is_own) has_other_jobs_[profile.processes[i].host] = false;
      }
    }
    if (has_other_jobs_.empty()) return;
    for (const ProcessProfile& process : profile.processes) {
      const auto host = has_other_jobs_.find(process.host);
      if (host != has_other_jobs_.end() && process.job != profile.processes[job.processes[0]].job) {
        host->second = true;
      }
    }
  }

  std::optional<Finding> Judge(MemoryKind kind) const {
    std::vector<MemoryTrend> leaks;
    std::vector<MemoryTrend> others;
    for (const int i : job_.processes) {
      // A launcher grows only while it imports, which can take a minute on a busy host.
      const bool is_launcher = profile_.processes[i].role == kLauncherRole;
      for (const MemorySeries& series : profile_.processes[i].signs.memory) {
        if (KindOf(i, series) != kind || (is_launcher && series.gpu.empty())) continue;
        const ProcessProfile& pacer = kind == MemoryKind::kSharedCard ? without_steps_ : PacerOf(i);
        const std::optional<Trend> trend = TrendInTraining(series, pacer);
        if (!trend) continue;
        const MemoryTrend one{*trend, i, &series, &pacer};
        (IsLeak(profile_, one) ? leaks : others).push_back(one);
      }
    }
    if (leaks.empty()) return std::nullopt;
    std::ranges::stable_sort(leaks, {}, &MemoryTrend::SecondsLeft);
    // A peer is flat only if it is so in the time of the leak.
    for (MemoryTrend& other : others) {
      if (!leaks[0].is_late) break;
      const std::optional<Trend> late = TrendOf(other.series->points, leaks[0].time);
      other.mebibytes_per_second = late ? late->mebibytes_per_second : INFINITY;
    }
    Finding finding = Describe(leaks, FlatPeersOf(leaks, others));
    if (kind == MemoryKind::kSharedCard) {
      finding.host = profile_.hosts[profile_.processes[leaks[0].process].host].name;
      absl::StrAppend(&finding.summary, " on ", leaks[0].series->gpu, " of ", finding.host);
    }
    return finding;
  }

 private:
  MemoryKind KindOf(int process, const MemorySeries& series) const {
    if (series.gpu.empty()) return MemoryKind::kResident;
    const bool is_shared = !series.is_own && has_other_jobs_.at(profile_.processes[process].host);
    return is_shared ? MemoryKind::kSharedCard : MemoryKind::kCard;
  }

  std::pair<int, int> PlaceOf(int process) const {
    return {profile_.processes[process].host, profile_.processes[process].rank};
  }

  // A loader worker has no steps, and goes by its rank's.
  const ProcessProfile& PacerOf(int i) const {
    const ProcessProfile& process = profile_.processes[i];
    const auto pacer = pacers_.find(PlaceOf(i));
    const bool is_helper = process.role == kWorkerRole && process.training.ps() == 0;
    return is_helper && pacer != pacers_.end() ? profile_.processes[pacer->second] : process;
  }

  // The like processes of other ranks. It is empty unless most of those do not grow.
  std::vector<int> FlatPeersOf(const std::vector<MemoryTrend>& leaks,
                               const std::vector<MemoryTrend>& others) const {
    std::vector<int> ranks;
    double slowest = INFINITY;
    for (const MemoryTrend& leak : leaks) {
      ranks.push_back(profile_.processes[leak.process].rank);
      if (ranks.back() == kNoRank || !leak.series->is_own || job_.is_ambiguous) return {};
      slowest = std::min(slowest, leak.mebibytes_per_second);
    }
    std::ranges::sort(ranks);
    std::vector<int> flat;
    size_t peers = 0;
    for (const MemoryTrend& other : others) {
      const ProcessProfile& process = profile_.processes[other.process];
      if (process.role != profile_.processes[leaks[0].process].role || !other.series->is_own ||
          std::ranges::binary_search(ranks, process.rank)) {
        continue;
      }
      ++peers;
      if (other.mebibytes_per_second < kFlatShare * slowest) flat.push_back(other.process);
    }
    const bool most_are_flat = 2 * flat.size() > peers;
    flat.erase(std::unique(flat.begin(), flat.end()), flat.end());
    return most_are_flat ? flat : std::vector<int>();
  }

  Finding Describe(const std::vector<MemoryTrend>& leaks, const std::vector<int>& flat) const {
    const MemoryTrend& worst = leaks[0];
    const ProcessProfile& process = profile_.processes[worst.process];
    const bool is_gpu = !worst.series->gpu.empty();
    std::vector<int> culprits;
    std::vector<bool> is_listed(profile_.processes.size());
    for (const MemoryTrend& leak : leaks) {
      if (leak.series->is_own && !is_listed[leak.process]) culprits.push_back(leak.process);
      is_listed[leak.process] = true;
    }
    Finding finding{.kind = "memory_growth", .culprits = culprits};
    const std::string memory = is_gpu ? "GPU memory" : "host memory";
    if (flat.empty()) {
      finding.summary = absl::StrCat("The use of ", memory, " grows by ", RateText(worst));
    } else {
      finding = FindingAbout(profile_, culprits, "memory_growth");
      finding.summary =
          absl::StrCat(SubjectOf(profile_, culprits), finding.ranks.size() > 1 ? " use " : " uses ",
                       "ever more ", memory, ": ", RateText(worst));
      finding.peers = flat;
    }
    finding.cause = RootCause::kMemory;
    const double lateness = std::log(std::max(worst.SecondsLeft(), kSoonSeconds) / kSoonSeconds) /
                            std::log(kFarSeconds / kSoonSeconds);
    finding.cost = std::lerp(kMostLeakCost, kLeastLeakCost, lateness);
    AddGrowthEvidence(worst, culprits.size(), flat.size(), finding);

    const std::optional<Cause> cause = FindLoneCode(profile_, process, flat);
    if (cause) {
      const std::string name = ShortFrameName(cause->name);
      absl::StrAppend(&finding.summary, ", perhaps in ", name);
      finding.evidence.push_back(
          absl::StrCat("Only this rank was seen to run ", DescribeStack(cause->stack), "."));
      finding.advice = absl::StrCat("Look for what ", name, " keeps from one step to the next.");
      finding.causes = {*cause};
    } else if (is_gpu) {
      finding.advice =
          "Look for tensors that are kept from step to step, such as losses with their graphs; "
          "torch.cuda.memory._record_memory_history() shows where they were made.";
    } else {
      finding.advice =
          "Look for a list or cache that gains an entry in every step, with memray or tracemalloc; "
          "a data set that is mapped from a file grows like this too, and does no harm.";
    }
    return finding;
  }

  static std::string RateText(const MemoryTrend& trend) {
    const ProcessProfile& pacer = *trend.pacer;
    if (pacer.training.ps() == 0)
      return MebibytesText(60 * trend.mebibytes_per_second) + " a minute";
    const double step_seconds =
        ToNs(pacer.training.ps()) / 1e9 / static_cast<double>(pacer.step_times.count());
    return MebibytesText(step_seconds * trend.mebibytes_per_second) + " a step";
  }

  void AddGrowthEvidence(const MemoryTrend& worst, size_t leaking, size_t flat,
                         Finding& finding) const {
    const ProcessProfile& process = profile_.processes[worst.process];
    const MemorySeries& series = *worst.series;
    const std::string subject = series.gpu.empty()
                                    ? "The resident memory of " + process.label
                                    : absl::StrCat("What all processes hold on ", series.gpu,
                                                   " of ", profile_.hosts[process.host].name);
    finding.evidence.push_back(absl::StrCat(
        subject, " grew steadily by ", MebibytesText(worst.grown_mebibytes()), " in ",
        TimeText(ToNs(worst.time.ps())), ", to ", MebibytesText(worst.last_mebibytes), "."));
    finding.evidence.push_back(absl::StrCat(
        "At this rate it ",
        series.limit_mebibytes > 0 ? "fills the card's " + MebibytesText(series.limit_mebibytes)
                                   : "doubles",
        " in ", RoughTimeText(worst.SecondsLeft()), "."));
    if (flat > 0) {
      finding.evidence.push_back(
          absl::StrCat("That of ", Plural(flat, "peer does", "peers does"), " not grow."));
    } else if (leaking > 1) {
      finding.evidence.push_back(absl::StrCat("It grows in ", leaking, " processes."));
    }
  }

  const Profile& profile_;
  const Job& job_;
  std::map<std::pair<int, int>, int> pacers_;  // Those with steps, by host and rank.
  std::map<int, bool> has_other_jobs_;         // By host, for those with cards of unknown users.
  const ProcessProfile without_steps_{};
};

}  // namespace

bool CanShowMemoryGrowth(const ProcessProfile& process) {
  return std::ranges::any_of(process.signs.memory, [&](const MemorySeries& series) {
    return TrendInTraining(series, process).has_value();
  });
}

bool IsAboutSharedCard(const Finding& finding) {
  return finding.kind == "memory_growth" && !finding.host.empty() && finding.process.empty();
}

std::vector<Finding> FindMemoryGrowth(const Profile& profile, const Job& job) {
  const GrowthJudge judge(profile, job);
  std::vector<Finding> findings;
  for (const MemoryKind kind :
       {MemoryKind::kCard, MemoryKind::kSharedCard, MemoryKind::kResident}) {
    if (std::optional<Finding> finding = judge.Judge(kind)) findings.push_back(*std::move(finding));
  }
  return findings;
}

}  // namespace planetrace::report
