#include "client/report/condense.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "client/report/code_columns.h"
#include "proto/xplane/sample_slices.h"
#include "re2/re2.h"

namespace planetrace::report {
namespace {

constexpr double kJobEmphasis = 8;
// For the waits of threads that run none of the job's code, such as a backend's.
constexpr double kBackgroundEmphasis = 0.2;
constexpr double kThresholdStep = 0.9;
// A row that accounts for less than this share of the longest row is not worth a line.
constexpr double kLeastThreshold = 0.01;

enum Layer { kJobLayer, kPythonLayer, kNativeLayer, kLayerCount };

struct Candidate {
  Layer layer = kPythonLayer;
  double amount_ns = 0;  // Negative if it has become faster than in the baseline.
  double emphasis = 0;   // 0 if its time should go to its caller.
  bool is_below_job = false;
  bool is_below_application =
      false;  // Below any code but the standard library's and the runtime's.
  // The first function that a reader would know since the job's code, or a thread's start.
  bool is_entry = false;
  bool awaits_entry = false;  // There has been none yet.
};

// Decorators and private helpers are not what the job's author called.
bool IsPublicFunction(const std::string& name) {
  static const LazyRE2 kPrivate = {
      R"(<locals>|contextlib\.py:|[ .](_[^_][^ .]*|wrapper|inner|decorate_context)$)"};
  return !RE2::PartialMatch(name, *kPrivate);
}

bool CallsThreadMain(const std::string& name) {
  static const LazyRE2 kRun = {R"(/(threading|multiprocessing/process)\.py:\d+ (\w+\.)?run$)"};
  return RE2::PartialMatch(name, *kRun);
}

// The daemon names a function that has no symbol after its address, or only after its library.
bool HasSymbol(const NativeName& name) {
  return name.function != kUnnamedCode && !absl::StrContains(name.function, "+0x");
}

std::vector<Candidate> CandidatesOf(const Table& table) {
  const int origin_column = table.Find("origin");
  const int share_column = table.Find("top_rank_share");
  const int running_column = table.Find("running");
  const int blocked_column = table.Find("blocked");
  std::vector<Candidate> candidates;
  candidates.reserve(table.rows.size());
  for (const TableRow& row : table.rows) {
    const bool is_root = row.parent == kNoParent;
    const Candidate caller = is_root ? Candidate() : candidates[row.parent];
    const std::string& name = table.NameOf(row);
    const std::string& origin = table.TextOf(row.cells[origin_column]);
    const bool waits = row.cells[blocked_column] > row.cells[running_column];
    Candidate one{.amount_ns = row.has_shrunk ? -row.weight : row.weight,
                  .is_below_job = caller.is_below_job || origin == kJobOrigin};
    bool is_plumbing = origin == kStandardOrigin;
    bool is_nameless = false;
    if (origin == kJobOrigin) {
      one.layer = kJobLayer;
      one.awaits_entry = true;
    } else if (origin == kNativeOrigin || (origin.empty() && !is_root)) {
      const NativeName native = SplitNativeName(name);
      one.layer = kNativeLayer;
      is_plumbing = IsRuntimeLibrary(native.library);
      is_nameless =
          !is_root &&
          (origin.empty() ||
           (!HasSymbol(native) &&
            native.library == SplitNativeName(table.NameOf(table.rows[row.parent])).library));
    } else {
      one.is_entry = (caller.awaits_entry && IsPublicFunction(name)) ||
                     (!is_root && CallsThreadMain(table.NameOf(table.rows[row.parent])));
      one.awaits_entry = caller.awaits_entry && !one.is_entry;
    }
    one.is_below_application = caller.is_below_application || !is_plumbing;
    const double share = row.cells[share_column];
    one.emphasis = std::isnan(share) ? 1 : share;
    if (one.layer == kJobLayer) one.emphasis *= kJobEmphasis;
    if (waits && !one.is_below_job) one.emphasis *= kBackgroundEmphasis;
    if (is_nameless || (is_plumbing && waits && caller.is_below_application)) one.emphasis = 0;
    candidates.push_back(one);
  }
  return candidates;
}

// Goes from the leaves up, since a row's callees come after it.
std::vector<bool> ChooseRows(const Table& table, const std::vector<Candidate>& candidates,
                             double threshold_ns) {
  struct Below {
    // What chosen rows account for, counting only those of this layer and the ones before it.
    std::array<double, kLayerCount> accounted_ns{};
    int branches = 0;        // The callees that lead to a chosen row.
    bool has_other = false;  // A chosen row that is not the job's, with none of the job's between.
  };
  std::vector<Below> belows(candidates.size());
  std::vector<bool> is_chosen(candidates.size());
  for (size_t i = candidates.size(); i-- > 0;) {
    const Candidate& row = candidates[i];
    Below& below = belows[i];
    const bool is_jobs = row.layer == kJobLayer;
    const bool is_hot =
        std::abs(row.amount_ns - below.accounted_ns[row.layer]) * row.emphasis >= threshold_ns;
    // These say how a hot row was reached.
    const bool is_context =
        is_jobs ? below.has_other || below.branches > 1 : row.is_entry && below.branches > 0;
    is_chosen[i] = is_hot || is_context;
    if (is_chosen[i]) {
      std::fill(below.accounted_ns.begin() + row.layer, below.accounted_ns.end(), row.amount_ns);
    }
    if (table.rows[i].parent == kNoParent) continue;
    Below& caller = belows[table.rows[i].parent];
    for (int layer = 0; layer < kLayerCount; ++layer) {
      caller.accounted_ns[layer] += below.accounted_ns[layer];
    }
    caller.branches += is_chosen[i] || below.branches > 0 ? 1 : 0;
    caller.has_other = caller.has_other || (!is_jobs && (is_chosen[i] || below.has_other));
  }
  return is_chosen;
}

void KeepRows(const std::vector<bool>& is_chosen, Table& table) {
  struct Place {
    int kept = kNoParent;  // Where it or its nearest kept caller went.
    int skipped = 0;       // The frames since that one.
  };
  std::vector<Place> places(table.rows.size());
  std::vector<TableRow> kept;
  for (size_t i = 0; i < table.rows.size(); ++i) {
    TableRow& row = table.rows[i];
    const Place caller = row.parent == kNoParent ? Place() : places[row.parent];
    places[i] = {caller.kept, caller.skipped + 1};
    if (!is_chosen[i]) continue;
    row.parent = caller.kept;
    row.skipped_frames = std::min<int>(caller.skipped, UINT16_MAX);
    places[i] = {static_cast<int>(kept.size())};
    kept.push_back(std::move(row));
  }
  table.omitted += table.rows.size() - kept.size();
  table.rows = std::move(kept);
}

}  // namespace

void Condense(size_t max_rows, Table& table) {
  const std::vector<Candidate> candidates = CandidatesOf(table);
  double longest_ns = 0;
  for (const Candidate& row : candidates) {
    longest_ns = std::max(longest_ns, std::abs(row.amount_ns) * row.emphasis);
  }
  const double least_ns = kLeastThreshold * longest_ns / kJobEmphasis;
  std::vector<bool> best;
  size_t best_count = 0;
  double threshold_ns = longest_ns;
  while (threshold_ns > least_ns) {
    std::vector<bool> is_chosen = ChooseRows(table, candidates, threshold_ns);
    const size_t count = std::count(is_chosen.begin(), is_chosen.end(), true);
    if (count > max_rows) break;
    best = std::move(is_chosen);
    best_count = count;
    threshold_ns *= kThresholdStep;
  }
  if (best_count > 0) KeepRows(best, table);
}

}  // namespace planetrace::report
