#include "absl/strings/str_cat.h"
#include "client/report/views.h"
#include "proto/xplane/faults.h"

namespace planetrace::report {
namespace {

// Errors come first, then what only slows a job, then the faults of cards that may be others'.
double WeightOfFault(const FaultTally::Kind& kind, const FaultTally::Sum& sum) {
  if (!sum.concerns_job) return 0;
  const bool only_slows = kind.name == fault::kGpuThrottled || kind.name == fault::kCpuThrottled ||
                          kind.name == fault::kMemoryPressure || kind.name == fault::kIoPressure;
  return only_slows ? 1 : 2;
}

std::string WhomFaultConcerns(const FaultTally::Sum& sum) {
  if (!sum.concerns_job) return "maybe another job";
  if (sum.processes <= 1) return sum.first_process;
  return absl::StrCat(sum.first_process, " and ", sum.processes - 1, " more");
}

}  // namespace

Table FaultsTable(const Profile& profile) {
  Table table{.key = "faults", .title = "Faults of the machines"};
  table.why_empty = "None was seen.";
  table.columns = {{"host"},
                   {"fault"},
                   {"source"},
                   {"first", Unit::kTime},
                   {"count", Unit::kCount},
                   {"lasted", Unit::kTime},
                   {"concerns"},
                   {"reason"},
                   {"xid", Unit::kNumber, Column::kDetail}};
  for (const auto& [kind, sum] : profile.faults.sums()) {
    const std::string reason =
        kind.xid ? absl::StrCat("Xid ", *kind.xid, ": ", kind.reason) : kind.reason;
    const int64_t lasted_ps = sum.amount.lasted_ps;
    TableRow& row =
        table.AddRow("", {profile.hosts[kind.host].name, kind.name, kind.source,
                          profile.SinceOriginNs(sum.first_ps), sum.amount.count,
                          lasted_ps > 0 ? ToNs(lasted_ps) : kBlank, WhomFaultConcerns(sum), reason,
                          kind.xid ? static_cast<double>(*kind.xid) : kBlank});
    row.weight = WeightOfFault(kind, sum);
  }
  return table;
}

}  // namespace planetrace::report
