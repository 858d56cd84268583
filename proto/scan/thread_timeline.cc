#include "proto/scan/thread_timeline.h"

#include <algorithm>
#include <random>
#include <span>

namespace planetrace::report {
namespace {

constexpr size_t kMaxLatestRowsKept = 256;
constexpr size_t kRowsPerTimeline = 4;  // What a timeline takes apart from its lists.

// Joins each run of rows that are shorter than `grain_ps` into rows of about that length.
std::vector<SampleRow> JoinShortRows(std::span<const SampleRow> rows, int64_t grain_ps) {
  std::mt19937_64 random(grain_ps);  // The same session must give the same report.
  std::vector<SampleRow> joined;
  bool is_open = false;
  for (const SampleRow& row : rows) {
    const bool is_short = row.ps() < grain_ps;
    if (!is_open || !is_short || row.start_ps - joined.back().start_ps >= grain_ps) {
      joined.push_back(row);
      is_open = is_short;
      continue;
    }
    SampleRow& run = joined.back();
    run.end_ps += row.ps();
    run.period_ns = static_cast<float>(ToNs(run.ps()));
    if (static_cast<int64_t>(random() % run.ps()) < row.ps()) run.key = row.key;
  }
  return joined;
}

// The highest cap on each of `sizes` under which they add up to at most `limit`.
size_t FairCap(std::vector<size_t> sizes, size_t limit) {
  std::sort(sizes.begin(), sizes.end());
  for (size_t i = 0; i < sizes.size(); ++i) {
    const size_t share = limit / (sizes.size() - i);
    if (sizes[i] > share) return share;
    limit -= sizes[i];
  }
  return SIZE_MAX;
}

}  // namespace

int64_t KeepLongestCalls(std::vector<TimedCall>& calls, size_t limit) {
  if (calls.size() <= limit) return 0;
  std::vector<int64_t> lengths;
  lengths.reserve(calls.size());
  for (const TimedCall& call : calls) lengths.push_back(call.ps());
  const auto first_dropped = lengths.begin() + static_cast<std::ptrdiff_t>(limit);
  std::nth_element(lengths.begin(), first_dropped, lengths.end(), std::greater());
  std::erase_if(calls, [&](const TimedCall& call) { return call.ps() <= *first_dropped; });
  return *first_dropped;
}

void ThinRows(std::vector<SampleRow>& rows, size_t limit) {
  limit = std::max<size_t>(limit, 2);
  if (rows.size() <= limit) return;
  const size_t latest = std::clamp<size_t>(limit / 4, 1, kMaxLatestRowsKept);
  const std::span<const SampleRow> older(rows.data(), rows.size() - latest);
  // Each try starts from the rows as they were, so that no more is lost than must be.
  int64_t sampled_ps = 0;
  for (const SampleRow& row : older) sampled_ps += row.ps();
  int64_t grain_ps = sampled_ps / static_cast<int64_t>(4 * limit) + 1;
  std::vector<SampleRow> thinned = JoinShortRows(older, grain_ps);
  while (thinned.size() + latest > limit) {
    grain_ps = grain_ps > INT64_MAX / 2 ? INT64_MAX : 2 * grain_ps;
    thinned = JoinShortRows(older, grain_ps);
  }
  thinned.insert(thinned.end(), rows.end() - static_cast<std::ptrdiff_t>(latest), rows.end());
  rows = std::move(thinned);
}

void FitTimelines(std::vector<ThreadTimeline>& threads, size_t limit) {
  const size_t max_threads = std::max<size_t>(limit / (2 * kRowsPerTimeline), 1);
  if (threads.size() > max_threads) {
    std::stable_sort(threads.begin(), threads.end(), [](const auto& a, const auto& b) {
      return std::pair(a.drives_job, a.rows.size()) > std::pair(b.drives_job, b.rows.size());
    });
    threads.resize(max_threads);
  }
  threads.shrink_to_fit();
  std::vector<size_t> sizes;
  sizes.reserve(2 * threads.size());
  for (const ThreadTimeline& thread : threads) {
    sizes.push_back(thread.rows.size());
    sizes.push_back(thread.long_calls.size());
  }
  const size_t cap =
      FairCap(std::move(sizes), limit - std::min(limit, kRowsPerTimeline * threads.size()));
  for (ThreadTimeline& thread : threads) {
    ThinRows(thread.rows, cap);
    KeepLongestCalls(thread.long_calls, cap);
    thread.rows.shrink_to_fit();
    thread.long_calls.shrink_to_fit();
  }
}

void LongestCalls::Add(const TimedCall& call) {
  calls_.push_back(call);
  if (calls_.size() == kMaxCalls) min_ps_ = KeepLongestCalls(calls_, kMaxCalls / 2) + 1;
}

}  // namespace planetrace::report
