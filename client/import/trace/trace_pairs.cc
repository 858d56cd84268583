#include "client/import/trace/trace_pairs.h"

#include <algorithm>
#include <set>

#include "proto/base/status.h"

namespace planetrace {
namespace {

constexpr size_t kMaxWaitingHalves = 1 << 17;
constexpr size_t kMaxHalfBytes = 128 << 20;  // For those that wait, and again for the open ones.
constexpr ptrdiff_t kMaxAsyncSearch = 1024;

size_t SizeOfHalf(const TraceHalf& half) {
  size_t bytes = sizeof half + half.key.size() + half.name.size();
  for (const TraceHalf::OwnedStat& stat : half.stats) {
    bytes += sizeof stat + stat.key.size() + stat.text.size();
  }
  return bytes;
}

}  // namespace

absl::Status TracePairs::Add(TraceHalf half) {
  waiting_bytes_ += SizeOfHalf(half);
  waiting_.push_back(std::move(half));
  const bool is_full = waiting_.size() >= kMaxWaitingHalves || waiting_bytes_ >= kMaxHalfBytes;
  return is_full ? PairEarliest((waiting_.size() + 1) / 2) : absl::OkStatus();
}

absl::Status TracePairs::PairEarliest(size_t count) {
  std::stable_sort(waiting_.begin(), waiting_.end(),
                   [](const TraceHalf& a, const TraceHalf& b) { return a.time_ps < b.time_ps; });
  for (TraceHalf& half : std::span(waiting_).first(count)) {
    const size_t bytes = SizeOfHalf(half);
    waiting_bytes_ -= bytes;
    if (!half.is_begin) {
      RETURN_IF_ERROR(End(half));
    } else if (open_bytes_ >= kMaxHalfBytes) {
      ++dropped_;
    } else {
      open_bytes_ += bytes;
      std::vector<TraceHalf>& begins = open_[half.key];
      begins.push_back(std::move(half));
    }
  }
  waiting_.erase(waiting_.begin(), waiting_.begin() + static_cast<ptrdiff_t>(count));
  return absl::OkStatus();
}

absl::Status TracePairs::End(TraceHalf& end) {
  const auto found = open_.find(end.key);
  if (found == open_.end()) {
    ++lone_ends_;
    return absl::OkStatus();
  }
  std::vector<TraceHalf>& begins = found->second;
  auto begin = begins.rbegin();
  if (end.is_async) {
    const auto oldest = begin + std::min(std::ssize(begins), kMaxAsyncSearch);
    const auto match = std::find_if(begin, oldest, [&](const TraceHalf& half) {
      return half.place.pid == end.place.pid && (end.name.empty() || half.name == end.name);
    });
    if (match != oldest) begin = match;
  }
  open_bytes_ -= SizeOfHalf(*begin);
  // Of two arguments with one name, the end's counts.
  std::set<absl::string_view> replaced;
  for (const TraceHalf::OwnedStat& stat : end.stats) replaced.insert(stat.key);
  std::erase_if(begin->stats, [&](const auto& stat) { return replaced.contains(stat.key); });
  std::move(end.stats.begin(), end.stats.end(), std::back_inserter(begin->stats));
  RETURN_IF_ERROR(sink_(*begin, end.time_ps));
  begins.erase(std::next(begin).base());
  if (begins.empty()) open_.erase(found);
  return absl::OkStatus();
}

absl::Status TracePairs::Finish() {
  RETURN_IF_ERROR(PairEarliest(waiting_.size()));
  for (const auto& [key, begins] : open_) {
    for (const TraceHalf& begin : begins) RETURN_IF_ERROR(sink_(begin, std::nullopt));
  }
  return absl::OkStatus();
}

}  // namespace planetrace
