#include "proto/xplane/sample.h"

#include "absl/algorithm/container.h"
#include "proto/xplane/vocabulary.h"

namespace planetrace {
namespace {

constexpr absl::string_view kActivityNames[] = {"running", "waiting for a core",
                                                "waiting for the GIL", "blocked"};

}  // namespace

absl::string_view NameOf(ThreadActivity activity) {
  return kActivityNames[static_cast<size_t>(activity)];
}

std::optional<Sample> ReadSample(const Chunk& chunk, const Row& row) {
  const absl::string_view* name = absl::c_find(kActivityNames, chunk.types[row.type].name);
  if (name == std::end(kActivityNames)) return std::nullopt;
  Sample sample{.activity = static_cast<ThreadActivity>(name - kActivityNames)};
  uint64_t stack = 0;
  chunk.ForEachStat(row, [&](const NamedStat& one) {
    if (one.key == stat::kStack) stack = one.value.bits;
    if (one.key == stat::kSampleCount) sample.count = one.value.bits;
    if (one.key == stat::kSystemCall) sample.system_call = one.value.text;
    if (one.key == stat::kGilHolder) sample.gil_holder = static_cast<uint32_t>(one.value.bits);
  });
  if (!chunk.stacks.Has(stack)) return std::nullopt;
  sample.stack = static_cast<uint32_t>(stack);
  return sample;
}

std::vector<NamedStat> StatsOf(const Sample& sample) {
  std::vector<NamedStat> stats = {{stat::kStack, StatValue::Uint(sample.stack)},
                                  {stat::kSampleCount, StatValue::Uint(sample.count)}};
  if (!sample.system_call.empty()) {
    stats.push_back({stat::kSystemCall, StatValue::Text(sample.system_call)});
  }
  if (sample.gil_holder != 0) {
    stats.push_back({stat::kGilHolder, StatValue::Uint(sample.gil_holder)});
  }
  return stats;
}

uint64_t CountSamples(const Chunk& chunk) {
  uint64_t count = 0;
  for (const Run& run : chunk.runs) {
    for (const Row& row : run.rows) {
      if (const std::optional<Sample> sample = ReadSample(chunk, row)) count += sample->count;
    }
  }
  return count;
}

}  // namespace planetrace
