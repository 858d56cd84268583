#include "client/report/idle_view.h"

#include "absl/strings/str_cat.h"
#include "client/diagnose/losses/host_while_idle.h"
#include "client/scan/gpu_time.h"

namespace planetrace::report {

Table HostWhileIdleTable(const Profile& profile) {
  Table table{.key = "host_while_idle", .title = "The host while the GPU idles"};
  table.columns = {{"host_work"},
                   {"time", Unit::kTime, Column::kCompared},
                   {"share", Unit::kShare, Column::kCompared},
                   {"time_in_place", Unit::kTime, Column::kPlain, /*is_optional=*/true},
                   {"place", Unit::kFrame}};
  const int gpus = SplitWorkingGpuTime(profile, profile.processes).gpus;
  table.why_empty = gpus > 0                 ? "No GPU was ever idle."
                    : profile.is_all_history ? "The history holds no GPU work."
                                             : "No GPU work was recorded.";
  if (gpus > 1) absl::StrAppend(&table.title, ", mean of ", gpus, " GPUs");
  for (const IdlePart& part : SplitIdleTime(profile, profile.processes)) {
    const char* work = PhraseFor(part.work);
    TableRow& row =
        table.AddRow(work, {work, part.ns, part.share, part.place ? part.place->own_ns : kBlank,
                            part.place ? part.place->name : std::string()});
    row.is_estimate = part.place && part.place->is_sampled;
    row.time_ns = row.weight = part.ns;
  }
  return table;
}

}  // namespace planetrace::report
