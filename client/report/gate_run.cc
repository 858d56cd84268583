#include "client/report/gate_run.h"

#include <filesystem>

#include "absl/strings/str_cat.h"
#include "client/diagnose/diagnosis.h"
#include "client/report/views.h"
#include "client/scan/jobs.h"
#include "proto/analysis/code_origin.h"
#include "proto/analysis/stable_names.h"

namespace planetrace::report {
namespace {

// Gives the nodes of one tree the names under which two runs are compared.
class CostNames {
 public:
  CostNames(const Profile& profile, const Tree& tree) : profile_(profile), tree_(tree) {}

  const std::string& Of(NodeId node) {
    const auto [entry, is_new] = names_.try_emplace(node);
    if (is_new) entry->second = &tree_ == &profile_.code ? OfCode(node) : Label(node);
    return entry->second;
  }

 private:
  std::string Label(NodeId node) const { return profile_.LabelOf(tree_[node]); }

  // The job's own innermost function, and the library's function that it is in. Lines are left
  // out, since the change under test moves them. Empty for a loader's worker that waits for work.
  std::string OfCode(NodeId node) const {
    constexpr int kMaxLibraryFrames = 256;
    std::string callee;
    NodeId at = node;
    for (int depth = 0; at != kRoot && depth < kMaxLibraryFrames; ++depth, at = tree_[at].parent) {
      const analysis::FrameName frame = analysis::ParseFrameName(Label(at));
      if (frame.file.empty()) continue;
      if (frame.function == "_worker_loop") return "";
      const std::string file = std::filesystem::path(frame.file).filename();
      if (analysis::OriginOfPythonFile(frame.file) == analysis::CodeOrigin::kJob) {
        return absl::StrCat(frame.function, " (", file, ")", callee.empty() ? "" : " in ", callee);
      }
      callee = frame.function;
    }
    return analysis::ParseFrameName(Label(node)).function;
  }

  const Profile& profile_;
  const Tree& tree_;
  std::map<NodeId, std::string> names_;
};

void AddCosts(const Profile& profile, const std::vector<const ProcessProfile*>& ranks,
              const char* view, const Tree& tree, SelfTimes ProcessProfile::*times, GateJob& job) {
  CostNames names(profile, tree);
  absl::flat_hash_map<absl::string_view, double> most_ns;
  for (const ProcessProfile* rank : ranks) {
    const double steps = static_cast<double>(rank->step_times.count()) +
                         ToNs(rank->cut_step_ps) / rank->step_times.mean_ns();
    absl::flat_hash_map<absl::string_view, double> own_ns;
    for (const auto& [node, ps] : rank->*times) own_ns[names.Of(node)] += ToNs(ps) / steps;
    for (const auto& [name, ns] : own_ns) most_ns[name] = std::max(most_ns[name], ns);
  }
  most_ns.erase("");
  for (const auto& [name, ns] : most_ns) {
    StepCost& cost = job.costs[{view, analysis::StableName(std::string(name))}];
    cost = {std::max(cost.name, std::string(name)), cost.ns + ns};
  }
}

void AddStepTimes(const std::vector<const ProcessProfile*>& ranks, GateJob& job) {
  std::vector<double> counts;
  std::vector<double> gaps_ns;
  for (const ProcessProfile* rank : ranks) {
    const std::span<const Step> steps =
        std::span(rank->steps).subspan(rank->first_step_is_start_up ? 1 : 0);
    counts.resize(std::max(counts.size(), steps.size()));
    job.step_ns.resize(counts.size());
    for (size_t i = 0; i < steps.size(); ++i) {
      job.step_ns[i] += (ToNs(std::max<int64_t>(steps[i].ps(), 1)) - job.step_ns[i]) / ++counts[i];
      if (i > 0) gaps_ns.push_back(ToNs(steps[i].start_ps - steps[i - 1].end_ps));
    }
  }
  job.between_steps_ns = analysis::Median(std::move(gaps_ns));
}

}  // namespace

GateRun GateRunOf(const Profile& profile) {
  GateRun run;
  const Table parts = StepPartsTable(profile);
  for (const Job& job : profile.jobs) {
    std::vector<const ProcessProfile*> ranks;
    for (const int i : MembersOrAll(job)) {
      if (!profile.processes[i].steps.empty()) ranks.push_back(&profile.processes[i]);
    }
    if (ranks.empty()) continue;
    GateJob& own = run.jobs.emplace_back(GateJob{job.name, job.label, ranks.size()});
    AddStepTimes(ranks, own);
    AddCosts(profile, ranks, "code", profile.code, &ProcessProfile::code_times, own);
    AddCosts(profile, ranks, "workers", profile.code, &ProcessProfile::worker_times, own);
    AddCosts(profile, ranks, "scopes", profile.scopes, &ProcessProfile::scope_times, own);
    AddCosts(profile, ranks, "kernels", profile.kernels, &ProcessProfile::kernel_times, own);
    for (const TableRow& row : parts.rows) {
      const std::string& part = parts.TextOf(row.cells[parts.Find("part")]);
      if (row.identity != job.label + part) continue;
      own.costs[{"step_parts", part}] = {part, row.cells[parts.Find("time")]};
    }
  }
  if (const std::vector<Finding> stops = FindStops(profile); !stops.empty()) {
    run.incident = stops[0].summary;
  }
  return run;
}

}  // namespace planetrace::report
