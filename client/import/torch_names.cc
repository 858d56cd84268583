#include "client/import/torch_names.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "tracer/abi/rank_list.h"

namespace planetrace {

ElementType ElementTypeOf(absl::string_view name) {
  static constexpr struct {
    absl::string_view in_cpp;
    const char* in_python;
    int64_t bytes;
  } kTypes[] = {{"Float", "float32", 4},
                {"BFloat16", "bfloat16", 2},
                {"Half", "float16", 2},
                {"Double", "float64", 8},
                {"Long", "int64", 8},
                {"Int", "int32", 4},
                {"Short", "int16", 2},
                {"Char", "int8", 1},
                {"Byte", "uint8", 1},
                {"Bool", "bool", 1},
                {"UInt16", "uint16", 2},
                {"UInt32", "uint32", 4},
                {"UInt64", "uint64", 8},
                {"ComplexHalf", "complex32", 4},
                {"ComplexFloat", "complex64", 8},
                {"ComplexDouble", "complex128", 16}};
  for (const auto& type : kTypes) {
    if (name == type.in_cpp) return {type.in_python, type.bytes};
  }
  return {absl::AsciiStrToLower(name), absl::StartsWith(name, "Float8") ? 1 : 0};
}

std::vector<int> ParseTorchRanks(absl::string_view text) {
  if (!absl::ConsumePrefix(&text, "[") || !absl::ConsumeSuffix(&text, "]")) return {};
  std::vector<int> ranks;
  for (const absl::string_view item : absl::StrSplit(text, ',')) {
    int rank = 0;
    if (!absl::SimpleAtoi(item, &rank) || rank < 0 || rank >= kMaxTorchRanks ||
        std::ssize(ranks) == kMaxTorchRanks) {
      return {};
    }
    ranks.push_back(rank);
  }
  return ranks;
}

std::string GroupRanksText(std::span<const int> ranks) {
  constexpr size_t kMostBytesOfRank = 12;
  std::string text(ranks.size() * kMostBytesOfRank + abi::kMostBytesOfRankRange, '\0');
  return std::string(abi::FormatRankList(ranks, text));
}

int IndexInGroup(std::span<const int> members, int64_t rank) {
  const auto found = std::find(members.begin(), members.end(), rank);
  return found == members.end() ? -1 : static_cast<int>(found - members.begin());
}

}  // namespace planetrace
