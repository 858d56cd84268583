#include "server/convert/unseen_work.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/match.h"

namespace planetrace {
namespace {

constexpr size_t kMaxEvidence = 1 << 14;
// Longer than a GPU takes to wake up, or to give another process its time slice.
constexpr int64_t kLongQueueingNs = 10 * kNsPerMs;
// A synchronization is timed on the host, whose thread may also have waited for a core.
constexpr int64_t kLongWaitNs = 100 * kNsPerMs;

}  // namespace

void UnseenWork::Add(const abi::GpuActivity& work, absl::string_view name, Span span,
                     int64_t launched_ns) {
  Evidence evidence{span.start_ns, span.end_ns, launched_ns, work.stream, Evidence::kWork};
  if (work.kind == abi::GpuKind::kWait && absl::EndsWith(name, "Sync")) {
    evidence = {span.end_ns, span.end_ns, span.start_ns,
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

std::optional<UnseenWork::Backlog> UnseenWork::Find() const {
  std::vector<Evidence> in_order = earliest_;
  std::sort_heap(in_order.begin(), in_order.end());
  std::optional<Backlog> backlog;
  absl::flat_hash_set<uint32_t> streams;
  int64_t busy_until_ns = -kNeverNs;
  for (const Evidence& evidence : in_order) {
    const bool is_work = evidence.kind == Evidence::kWork;
    const bool is_first = is_work ? streams.insert(evidence.stream).second : streams.empty();
    const int64_t unexplained_ns =
        evidence.start_ns - std::max(evidence.launched_ns, busy_until_ns);
    if (is_first && unexplained_ns > (is_work ? kLongQueueingNs : kLongWaitNs)) {
      backlog = {evidence.stream, evidence.start_ns};
    }
    if (evidence.kind == Evidence::kWaitForAll) break;  // Nothing older can be left.
    busy_until_ns = std::max(busy_until_ns, evidence.end_ns);
  }
  return backlog;
}

}  // namespace planetrace
