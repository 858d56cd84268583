#include "server/convert/launch_index.h"

#include <numeric>

#include "absl/strings/match.h"

namespace planetrace {
namespace {

constexpr int kSlotBits = 24;
constexpr size_t kLaunchMemoryBytes = 4 << 20;
constexpr size_t kRememberedGraphLaunches = 1 << 16;
constexpr int64_t kNsPerMicrosecond = 1000;

// A call's slot in the file is the low bits of its id.
struct StoredCall {
  uint32_t high_id_bits : 32 - kSlotBits;
  uint32_t microseconds_to_return : kSlotBits;
  uint32_t thread_id;
  int64_t time_ns;
};
static_assert(sizeof(StoredCall) == 16);

}  // namespace

LaunchIndex::LaunchIndex(const std::filesystem::path& scratch_folder)
    : calls_(scratch_folder, sizeof(StoredCall) << kSlotBits, kLaunchMemoryBytes),
      graph_launches_(kRememberedGraphLaunches) {}

Launch LaunchIndex::Add(const abi::ApiCall& call, absl::string_view name, Span span) {
  const Launch launch{call.thread_id, std::midpoint(span.start_ns, span.end_ns), span.end_ns};
  if (absl::StrContains(name, "GraphLaunch")) {
    // A driver call inside a runtime call shares its id, and is the same launch.
    const GraphLaunch* other = graph_launches_.Find(call.correlation);
    const bool is_ambiguous =
        other != nullptr &&
        (other->is_ambiguous || other->launch.thread_id != call.thread_id ||
         other->span.end_ns < span.start_ns || span.end_ns < other->span.start_ns);
    graph_launches_.Put(call.correlation, {launch, span, is_ambiguous});
    return launch;
  }
  const int64_t to_return =
      std::min<int64_t>((span.end_ns - launch.time_ns) / kNsPerMicrosecond, (1 << kSlotBits) - 1);
  const StoredCall stored{call.correlation >> kSlotBits, static_cast<uint32_t>(to_return),
                          call.thread_id, launch.time_ns};
  calls_.Write(uint64_t{call.correlation} * sizeof stored, &stored, sizeof stored);
  return launch;
}

std::optional<Launch> LaunchIndex::Find(const abi::GpuActivity& work) {
  if (work.graph == 0) {
    StoredCall stored{};
    calls_.Read(uint64_t{work.correlation} * sizeof stored, &stored, sizeof stored);
    if (stored.thread_id != 0 && stored.high_id_bits == work.correlation >> kSlotBits) {
      return Launch{stored.thread_id, stored.time_ns,
                    stored.time_ns + stored.microseconds_to_return * kNsPerMicrosecond};
    }
    // Memory that a graph allocates has the id of its launch, and no graph of its own.
    if (work.kind <= abi::GpuKind::kMemset) return std::nullopt;
  }
  const GraphLaunch* graph = graph_launches_.Find(work.correlation);
  return graph == nullptr || graph->is_ambiguous ? std::nullopt : std::optional(graph->launch);
}

}  // namespace planetrace
