// A view of a profile, ready for any format.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/diagnose/findings.h"
#include "client/diagnose/verdict.h"
#include "client/report/arrange.h"
#include "client/report/gate.h"
#include "client/report/heat_map.h"
#include "client/report/pictures.h"
#include "client/report/table.h"

namespace planetrace::report {

enum class Format { kText, kJson, kCsv, kHtml };

struct Request {
  std::string view = "summary";  // One of ViewNames(). A page has them all.
  Format format = Format::kText;
  bool each_step = false;
  Arrangement arrangement;
  std::optional<size_t> top;         // Else as many as suit the format.
  std::optional<double> gate_limit;  // 0.05 for --fail-if-slower 5%. It needs a baseline.
};

struct Report {
  std::string name;
  std::string view;
  std::string baseline;
  double from_ns = 0;  // Since the session's origin.
  double duration_ns = 0;
  size_t hosts = 0;
  size_t processes = 0;
  uint64_t events = 0;
  uint64_t dropped = 0;
  uint64_t samples = 0;
  size_t idle_threads = 0;  // Those that the code view leaves out.
  double steps = 0;
  std::vector<std::string> missing;
  std::vector<std::string> notes;
  std::vector<std::string> notes_on_findings;  // Those of `notes` that limit the findings.
  std::vector<Job> jobs;
  std::map<std::string, double> step_ns;  // The mean of each job that has steps, by its name.
  bool shows_gpu = false;
  std::vector<Table> tables;  // CSV takes the first.
  std::vector<Finding> findings;
  Verdict verdict;
  HeatMap heat_map;
  Pictures pictures;
  GateRun gate_run;  // These two only with a gate's limit.
  std::optional<Gate> gate;

  // "4 hosts, 32 processes, 1,234 events in 5 s, none dropped".
  std::string Headline() const;
  // "Mending it makes steps 1.9 times as fast: 85 ms to 45 ms." Empty if it has no speedup.
  std::string GainOf(const Finding& finding) const;
};

const std::vector<std::string>& ViewNames();

// Fails if --order-by names no column of the view.
absl::Status CheckRequest(const Request& request, bool has_baseline);

// Makes the report with all its rows, in no order. The profile is not needed afterwards.
Report Draft(const Profile& profile, const Request& request);

// Joins the baseline's draft, if any, then chooses and orders the rows.
void Finish(const Request& request, const Report* baseline, Report& report);

}  // namespace planetrace::report
