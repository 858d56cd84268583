#include "server/convert/unseen_work.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/match.h"

namespace planetrace {
namespace {

constexpr size_t kMaxEvidence = 1 << 14;
// Longer than a GPU takes to wake up, or to give another process its time slice.
constexpr int64_t kLongQueueingPs = 10 * kPsPerMs;
// A synchronization is timed on the host, whose thread may also have waited for a core.
constexpr int64_t kLongWaitPs = 100 * kPsPerMs;

}  // namespace

void UnseenWork::Add(const abi::GpuActivity& work, absl::string_view name, CuptiClock::Span span,
                     int64_t launched_ps) {
  Evidence evidence{span.start_ps, span.end_ps, launched_ps, work.stream, Evidence::kWork};
  if (work.kind == abi::GpuKind::kWait && absl::EndsWith(name, "Sync")) {
    evidence = {span.end_ps, span.end_ps, span.start_ps,
                work.stream == abi::kNoId ? 0 : work.stream,
                name == "Context Sync" ? Evidence::kWaitForAll : Evidence::kWait};
  } else if (work.kind > abi::GpuKind::kMemset && work.kind != abi::GpuKind::kQueued) {
    return;
  }
  if (earliest_.size() == kMaxEvidence) {
    if (!(evidence < earliest_.front())) return;
    std::pop_heap(earliest_.begin(), earliest_.end());
    earliest_.pop_back();
  }
  earliest_.push_back(evidence);
  std::push_heap(earliest_.begin(), earliest_.end());
}

std::optional<UnseenWork::Backlog> UnseenWork::Find() {
  std::sort_heap(earliest_.begin(), earliest_.end());
  std::optional<Backlog> backlog;
  absl::flat_hash_set<uint32_t> streams;
  int64_t busy_until_ps = -kNeverPs;
  for (const Evidence& evidence : earliest_) {
    const bool is_work = evidence.kind == Evidence::kWork;
    const bool is_first = is_work ? streams.insert(evidence.stream).second : streams.empty();
    const int64_t unexplained_ps =
        evidence.start_ps - std::max(evidence.launched_ps, busy_until_ps);
    if (is_first && unexplained_ps > (is_work ? kLongQueueingPs : kLongWaitPs)) {
      backlog = {evidence.stream, evidence.start_ps};
    }
    if (evidence.kind == Evidence::kWaitForAll) break;  // Nothing older can be left.
    busy_until_ps = std::max(busy_until_ps, evidence.end_ps);
  }
  return backlog;
}

}  // namespace planetrace
