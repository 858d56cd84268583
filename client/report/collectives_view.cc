// How fast each group moves its data. A member that comes early also waits for the others, so the
// time in transfer is that of the last one to arrive.
#include <map>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "client/diagnose/bus_bandwidth.h"
#include "client/report/views.h"
#include "client/scan/matching.h"

namespace planetrace::report {
namespace {

// Groups are each other's peers in the transfers that are alike in all of this.
struct TransferKind {
  NameId name = kNoName;
  int64_t bytes = Collective::kUnknown;
  int members = 0;
  bool is_on_device = false;

  auto operator<=>(const TransferKind&) const =
      default;  // NOLINT(modernize-use-nullptr): there is no 0.
};

struct GroupTransfers {
  std::string group;
  std::string ranks;
  size_t captured = 0;  // The most members that were seen in one of them.
  Durations times;
};

using TransfersByKind = std::map<TransferKind, std::map<uint64_t, GroupTransfers>>;

TransfersByKind TransfersOf(const Profile& profile, const Job& job) {
  const Matches matches = MatchCollectives(profile, job);
  TransfersByKind kinds;
  MemoryBudget budget;
  for (const Matches::Match& match : matches.all()) {
    const Arrival& last = matches.ArrivalsOf(match).back();
    const ProcessProfile& process = profile.processes[last.process];
    const auto found = std::ranges::lower_bound(process.groups, match.communicator, {},
                                                &analysis::Group::communicator);
    const bool is_known =
        found != process.groups.end() && found->communicator == match.communicator;
    const analysis::Group group = is_known ? *found : analysis::Group();
    const TransferKind kind{match.name, last.event->bytes,
                            group.size > 0 ? group.size : static_cast<int>(match.size),
                            match.is_on_device};
    GroupTransfers& transfers = kinds[kind][match.communicator];
    if (transfers.times.count() == 0) {
      transfers.group = group.name != kNoName     ? profile.names[group.name]
                        : match.communicator != 0 ? absl::StrFormat("%#x", match.communicator)
                                                  : "";
      transfers.ranks = profile.names[group.members];
    }
    transfers.captured = std::max(transfers.captured, match.size);
    transfers.times.Add(last.ps(), budget);
  }
  return kinds;
}

// `sorted` holds `own` too. NaN if it holds nothing else.
double MedianOfOthers(const std::vector<double>& sorted, double own) {
  if (sorted.size() < 2) return kBlank;
  const auto skipped = static_cast<size_t>(std::ranges::lower_bound(sorted, own) - sorted.begin());
  const auto other = [&](size_t i) { return sorted[i < skipped ? i : i + 1]; };
  const size_t others = sorted.size() - 1;
  return (other((others - 1) / 2) + other(others / 2)) / 2;
}

void AddTransferRows(const Profile& profile, const Job& job, const TransferKind& kind,
                     const std::map<uint64_t, GroupTransfers>& groups, Table& table) {
  const std::string& name = profile.names[kind.name];
  const auto bandwidth = [&](double ns) {
    return BusBytesPerSecond(name, kind.bytes, kind.members, ns);
  };
  std::vector<double> medians;
  medians.reserve(groups.size());
  for (const auto& [communicator, group] : groups) medians.push_back(group.times.PercentileNs(50));
  std::ranges::sort(medians);
  for (const auto& [communicator, group] : groups) {
    const Durations& times = group.times;
    // NCCL's plugin gives only the starts, unless it is asked for the ends.
    const auto known = [&](double ns) { return times.total_ns() > 0 ? ns : kBlank; };
    const double median_ns = times.PercentileNs(50);
    const double peers_ns = MedianOfOthers(medians, median_ns);
    TableRow& row = table.AddRow(
        absl::StrCat(job.label, " ", group.group, " ", group.ranks, " ", name, " ", kind.bytes),
        {name, job.name, group.group, group.ranks, kind.members, group.captured,
         kind.bytes < 0 ? kBlank : static_cast<double>(kind.bytes), times.count(),
         known(times.total_ns()), known(median_ns), known(times.max_ns()), bandwidth(median_ns),
         bandwidth(times.max_ns()), bandwidth(peers_ns), known(peers_ns),
         known(median_ns / peers_ns - 1), known(times.max_ns() / median_ns - 1)});
    row.weight = row.time_ns = times.total_ns();
  }
}

}  // namespace

Table CollectivesTable(const Profile& profile) {
  Table table{.key = "collectives",
              .title = "Collectives, from when the last member arrived",
              .why_empty =
                  "No collective was recorded on two ranks, which it takes to tell the transfer "
                  "from the wait."};
  table.columns = {{"collective", Unit::kName},
                   {"job", Unit::kText, Column::kDetail},
                   {"group", Unit::kText, Column::kPlain, /*is_optional=*/true},
                   {"ranks", Unit::kText, Column::kPlain, /*is_optional=*/true},
                   {"members", Unit::kNumber},
                   {"captured_members", Unit::kNumber, Column::kDetail},
                   {"bytes", Unit::kBytes},
                   {"count", Unit::kCount, Column::kCompared},
                   {"total", Unit::kTime},
                   {"p50", Unit::kTime, Column::kCompared},
                   {"max", Unit::kTime, Column::kDetail},
                   {"bus_bandwidth", Unit::kByteRate, Column::kCompared},
                   {"worst_bus_bandwidth", Unit::kByteRate},
                   {"peers_bus_bandwidth", Unit::kByteRate, Column::kPlain, /*is_optional=*/true},
                   {"peers_p50", Unit::kTime, Column::kDetail},
                   {"over_peers", Unit::kShareChange, Column::kPlain, /*is_optional=*/true},
                   {"max_over_p50", Unit::kShareChange}};
  for (const Job& job : profile.jobs) {
    const TransfersByKind kinds = TransfersOf(profile, job);
    if (!kinds.empty() && !table.rows.empty()) table.columns[1].use = Column::kPlain;
    for (const auto& [kind, groups] : kinds) AddTransferRows(profile, job, kind, groups, table);
  }
  return table;
}

}  // namespace planetrace::report
