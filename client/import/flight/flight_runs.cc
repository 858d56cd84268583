#include "client/import/flight/flight_runs.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "client/import/imported_jobs.h"
#include "proto/base/units.h"
#include "proto/xplane/time_base.h"

namespace planetrace {
namespace {

using FlightDumps = std::vector<FlightDump*>;

// How far a file server's clock may be off, and how long PyTorch may take to write a dump.
constexpr int64_t kFileTimeSlackNs = int64_t{60} * 1'000'000'000;
constexpr int64_t kShortestStandstillNs = 1'000'000'000;
// The root of a few small broadcasts can finish them into buffers before the others come.
constexpr int64_t kMostFinishedAlone = 8;

// How far some dumps have come in each group.
class FlightFront {
 public:
  // `is_exact` also trusts a lead of one collective.
  void Add(const FlightDump& dump, bool is_exact) {
    for (const FlightGroup& group : dump.groups) {
      if (group.last_entered == kNotInDump || group.counts_transfers) continue;
      Range& range = ranges_[{group.name, group.members.get()}];
      range.entered = std::min(range.entered, group.last_entered);
      range.finished = std::max({range.finished, group.last_finished - kMostFinishedAlone,
                                 is_exact ? group.last_finished_by_all : kNotInDump});
    }
  }

  // Whether one side has finished what some member on the other has not entered.
  bool Contradicts(const FlightFront& other) const {
    return std::any_of(ranges_.begin(), ranges_.end(), [&](const auto& own) {
      const auto theirs = other.ranges_.find(own.first);
      return theirs != other.ranges_.end() && (own.second.finished > theirs->second.entered ||
                                               theirs->second.finished > own.second.entered);
    });
  }

 private:
  struct Range {
    int64_t entered = INT64_MAX;    // By all.
    int64_t finished = kNotInDump;  // By one, who needed all.
  };

  absl::flat_hash_map<std::pair<std::string, const FlightMembers*>, Range> ranges_;
};

// 0 if it does not list the default group.
int32_t StatedWorldSize(const FlightDump& dump) {
  for (const FlightGroup& group : dump.groups) {
    if (group.is_default && group.members != nullptr) return group.members->highest + 1;
  }
  return 0;
}

// A dump with no entries has no time, so it takes that of the newest beside it with a like name.
void DateEmptyDumps(FlightRun dumps) {
  const auto keys_of = [](const FlightDump& dump) {
    std::string name = dump.path.filename();
    std::erase_if(name, absl::ascii_isdigit);
    return std::vector<std::string>{dump.path.parent_path() / name, name, "/"};
  };
  absl::flat_hash_map<std::string, const FlightDump*> newest;
  for (const FlightDump* dump : dumps) {
    if (dump->stop_ns == 0) continue;
    for (const std::string& key : keys_of(*dump)) {
      const FlightDump*& known = newest[key];
      if (known == nullptr || known->stop_ns < dump->stop_ns) known = dump;
    }
  }
  for (FlightDump* dump : dumps) {
    for (const std::string& key : keys_of(*dump)) {
      if (dump->stop_ns != 0 || !newest.contains(key)) continue;
      dump->start_ns = dump->stop_ns = newest[key]->stop_ns;
      dump->backend = newest[key]->backend;
    }
    if (dump->stop_ns == 0) dump->start_ns = dump->stop_ns = dump->file_ns;
  }
}

// PyTorch overwrites the dumps of the run before, so that of a rank which wrote none this time is
// left among the new ones. It lies apart in time, as one from a host with a wrong clock does too,
// but it has also come to another point.
void DivideByProgress(FlightDumps dumps, std::vector<FlightDumps>& runs) {
  std::stable_sort(dumps.begin(), dumps.end(),
                   [](const auto* a, const auto* b) { return a->start_ns < b->start_ns; });
  FlightFront front;
  int64_t first_ns = dumps[0]->start_ns;
  runs.emplace_back();
  for (auto next = dumps.begin(); next != dumps.end();) {
    const auto begin = next;
    FlightFront together;
    int64_t stop_ns = (*begin)->stop_ns;
    for (; next != dumps.end() && (*next)->start_ns <= stop_ns + kFileTimeSlackNs; ++next) {
      stop_ns = std::max(stop_ns, (*next)->stop_ns);
      together.Add(**next, /*is_exact=*/false);
    }
    if (together.Contradicts(front) || (*begin)->start_ns - first_ns > kDayNs + kTimelineNs / 2) {
      runs.emplace_back();
      front = {};
      first_ns = (*begin)->start_ns;
    }
    for (auto dump = begin; dump != next; ++dump) front.Add(**dump, /*is_exact=*/false);
    runs.back().insert(runs.back().end(), begin, next);
  }
}

// There is no answer if the file seems to be a copy.
std::optional<int64_t> TimeOfWriting(const FlightDump& dump) {
  if (dump.was_written_at_stop) return dump.stop_ns;
  const bool is_original = dump.file_ns >= dump.stop_ns - kFileTimeSlackNs &&
                           dump.file_ns - kFileTimeSlackNs <= dump.deadline_ns;
  return is_original ? std::optional(std::max(dump.file_ns, dump.stop_ns)) : std::nullopt;
}

}  // namespace

std::vector<FlightDumps> DivideFlightRuns(FlightRun dumps) {
  DateEmptyDumps(dumps);
  std::vector<JobClues> clues;
  clues.reserve(dumps.size());
  for (const FlightDump* dump : dumps) {
    clues.push_back({.rank = dump->rank,
                     .process_groups = absl::StrCat(dump->backend, " ", StatedWorldSize(*dump)),
                     .path = dump->path,
                     .start_ns = dump->start_ns,
                     .stop_ns = dump->stop_ns});
  }
  const std::vector<std::string> names = NameJobs(clues);
  std::map<std::string, std::map<int32_t, FlightDumps>> jobs;  // Then by world size.
  for (size_t i = 0; i < dumps.size(); ++i) {
    jobs[names[i]][StatedWorldSize(*dumps[i])].push_back(dumps[i]);
  }
  std::vector<FlightDumps> runs;
  for (auto& [name, worlds] : jobs) {
    if (worlds.size() > 1 && worlds.contains(0)) {
      FlightDumps& largest = worlds.rbegin()->second;
      largest.insert(largest.end(), worlds[0].begin(), worlds[0].end());
      worlds.erase(0);
    }
    for (auto& [size, world] : worlds) DivideByProgress(std::move(world), runs);
  }
  // The newest is the one that is asked about.
  std::stable_sort(runs.begin(), runs.end(), [](const auto& a, const auto& b) {
    return a.back()->start_ns > b.back()->start_ns;
  });
  for (FlightDumps& run : runs) {
    std::stable_sort(run.begin(), run.end(),
                     [](const auto* a, const auto* b) { return a->rank < b->rank; });
  }
  return runs;
}

FlightEnding EndingOfFlightRun(FlightRun run) {
  FlightEnding ending{.start_ns = INT64_MAX};
  FlightFront front;
  int64_t still_ns = 0;
  int64_t deadline_ns = INT64_MAX;
  int64_t written_ns = 0;
  int64_t usual_pause_ns = 0;
  int dated_less_undated = 0;
  bool has_failure = false;
  for (const FlightDump* dump : run) {
    ending.start_ns = std::min(ending.start_ns, dump->start_ns);
    ending.stop_ns = std::max(ending.stop_ns, dump->stop_ns);
    usual_pause_ns = std::max(usual_pause_ns, dump->usual_pause_ns);
    front.Add(*dump, /*is_exact=*/true);
    if (dump->deadline_ns == INT64_MAX) continue;
    deadline_ns = std::min(deadline_ns, dump->deadline_ns);
    has_failure = has_failure || dump->has_failure;
    const std::optional<int64_t> time_ns = TimeOfWriting(*dump);
    written_ns = std::max(written_ns, time_ns.value_or(0));
    still_ns = std::max(still_ns, time_ns.value_or(0) - dump->stop_ns);
    dated_less_undated += time_ns ? 1 : -1;
  }
  if (deadline_ns == INT64_MAX) return ending;
  if (!has_failure && front.Contradicts(front)) {
    ending.note =
        "the job ran on between its dumps, since one has finished a collective that another has "
        "not entered, so their open entries are not taken as waits";
    return ending;
  }
  const bool is_dated = dated_less_undated > 0;
  if (!has_failure && is_dated && still_ns <= std::max(2 * usual_pause_ns, kShortestStandstillNs)) {
    ending.note = absl::StrCat(
        "the job was running: no rank with an open entry had been still for over ",
        FormatNanoseconds(static_cast<double>(still_ns)), " when its dump was written");
    return ending;
  }
  if (!has_failure && !is_dated) {
    ending.note =
        "dumps record no time of writing, and the files' own times are not the job's, so open "
        "entries are taken to have lasted until their timeout: if the job was running, copy the "
        "files with their times (cp -p)";
  }
  ending.stop_ns = std::max(is_dated ? written_ns : deadline_ns, ending.stop_ns);
  ending.stands_still = true;
  return ending;
}

}  // namespace planetrace
