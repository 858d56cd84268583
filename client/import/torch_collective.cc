#include "client/import/torch_collective.h"

#include "absl/strings/match.h"
#include "proto/xplane/frame.h"
#include "proto/xplane/vocabulary.h"

namespace planetrace {
namespace {

// 0 if it is not known.
int64_t ElementBytes(absl::string_view dtype) {
  if (dtype == "ComplexDouble") return 16;
  if (dtype == "Double" || dtype == "Long" || dtype == "UInt64" || dtype == "ComplexFloat")
    return 8;
  if (dtype == "Float" || dtype == "Int" || dtype == "UInt32") return 4;
  if (dtype == "Half" || dtype == "BFloat16" || dtype == "Short" || dtype == "UInt16") return 2;
  return dtype == "Byte" || dtype == "Char" || dtype == "Bool" || absl::StartsWith(dtype, "Float8");
}

}  // namespace

void AddCollectiveStats(absl::FunctionRef<std::optional<StatValue>(absl::string_view)> find,
                        std::vector<NamedStat>& stats) {
  const auto text = [&](absl::string_view key) {
    const std::optional<StatValue> value = find(key);
    return value ? value->ToString() : "";
  };
  if (const std::optional<StatValue> name = find(kCollectiveNameArgument)) {
    stats.push_back({stat::kCollective, *name});
  }
  // Kineto has no communicator id, but every member knows the group by its name and ranks.
  if (const std::string group = text("Process Group Name"); !group.empty()) {
    stats.push_back(
        {stat::kCommunicator, StatValue::Int(Crc32(text("Process Group Ranks"), Crc32(group)))});
  }
  for (const auto& [key, to] : {std::pair{"Seq", stat::kCollectiveSequence},
                                {"Group size", stat::kCommunicatorSize},
                                {"Rank", stat::kCommunicatorRank}}) {
    const std::optional<StatValue> value = find(key);
    if (value && !value->is_text() && value->AsInt() >= 0)
      stats.push_back({to, StatValue::Int(value->AsInt())});
  }
  // The whole buffer, as in a live capture: an all-gather's input is only one rank's share.
  const int64_t elements = std::max(find("In msg nelems").value_or(StatValue()).AsInt(),
                                    find("Out msg nelems").value_or(StatValue()).AsInt());
  int64_t bytes = 0;
  if (!__builtin_mul_overflow(elements, ElementBytes(text("dtype")), &bytes) && bytes > 0) {
    stats.push_back({stat::kCollectiveBytes, StatValue::Int(bytes)});
  }
}

}  // namespace planetrace
