#include "client/import/nsight/nsight_steps.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "proto/analysis/names.h"
#include "proto/base/status.h"
#include "proto/xplane/training_stats.h"
#include "proto/xplane/vocabulary.h"
#include "re2/re2.h"

namespace planetrace {
namespace {

constexpr size_t kMaxStepRanges = 1 << 20;
constexpr size_t kMaxStepSeries = 1 << 14;
constexpr size_t kLongestStepName = 64;

}  // namespace

void NsightSteps::Add(const TracePlace& place, int64_t start_ns, int64_t end_ns,
                      absl::string_view name) {
  static const LazyRE2 kUnnumbered = {"(?i)(train(ing)?[ _-]?)?iter(ation)?|train(ing)?[ _-]?step"};
  if (name.size() > kLongestStepName || start_ns <= -kLatestImportNs || end_ns >= kLatestImportNs ||
      end_ns <= start_ns) {
    return;
  }
  std::string text(name);
  const std::optional<int64_t> number = analysis::StepNumberIn(text);
  if (!number && !RE2::FullMatch(text, *kUnnumbered)) return;
  if (++range_count_ > kMaxStepRanges || series_.size() == kMaxStepSeries) return;
  std::erase_if(text, absl::ascii_isdigit);
  series_[{place.pid, place.line, text}].push_back({start_ns, end_ns, number});
}

int64_t NsightSteps::TimeAsSteps(std::vector<Range>& ranges) {
  std::sort(ranges.begin(), ranges.end(),
            [](const Range& a, const Range& b) { return a.start_ns < b.start_ns; });
  int64_t covered_ns = ranges[0].end_ns - ranges[0].start_ns;
  size_t rises = 0;
  for (size_t i = 1; i < ranges.size(); ++i) {
    if (ranges[i].start_ns < ranges[i - 1].end_ns) return 0;
    covered_ns += ranges[i].end_ns - ranges[i].start_ns;
    rises += !ranges[i].number || ranges[i].number > ranges[i - 1].number ? 1 : 0;
  }
  // Numbers may start over with each epoch.
  return 2 * rises >= ranges.size() ? covered_ns : 0;
}

absl::Status NsightSteps::Write(NsightTrace& trace) {
  if (range_count_ > kMaxStepRanges) {
    trace.trace().notes.emplace_back("only its first million ranges with a step's name are steps");
  }
  std::map<int, std::pair<int64_t, const SeriesKey*>> best;  // By process.
  for (auto& [key, ranges] : series_) {
    const int process = std::get<0>(key);
    const int64_t covered_ns = marked_.contains(process) ? 0 : TimeAsSteps(ranges);
    if (covered_ns > 0 && covered_ns > best[process].first) best[process] = {covered_ns, &key};
  }
  for (const auto& [process, chosen] : best) {
    const TracePlace place{
        .pid = process, .line = std::get<1>(*chosen.second), .kind = LineKind::kSteps};
    int64_t count = 0;
    for (const Range& range : series_[*chosen.second]) {
      std::vector<NamedStat> stats = {
          {stat::kIsRoot, StatValue::Int(1)},
          {stat::kStepNumber, StatValue::Int(range.number.value_or(count++))},
          {stat::kStepOrigin, StatValue::Text(kNumberedRangeOrigin)}};
      if (!range.number) stats.push_back({stat::kCountedFrom, StatValue::Text("capture")});
      RETURN_IF_ERROR(trace.Write(place, range.start_ns, range.end_ns, "step", stats));
    }
  }
  return absl::OkStatus();
}

}  // namespace planetrace
