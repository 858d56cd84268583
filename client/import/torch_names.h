// How PyTorch spells element types and lists of ranks, in its traces and its flight recorder.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"

namespace planetrace {

// Reports read no larger group.
inline constexpr int kMaxTorchRanks = 1 << 18;

// Of a send or a receive: the other end's rank in the group.
inline constexpr absl::string_view kPeerStatName = "peer";

struct ElementType {
  std::string name;   // As Python spells it: "float32".
  int64_t bytes = 0;  // 0 if it is not known.
};

// `name` is as C++ spells it: "Float".
ElementType ElementTypeOf(absl::string_view name);

// Reads "[0, 4, 8]". Empty if the text is anything else, or lists too many.
std::vector<int> ParseTorchRanks(absl::string_view text);

// The text of the stat `group_ranks`.
std::string GroupRanksText(std::span<const int> ranks);

// -1 if it is no member.
int IndexInGroup(std::span<const int> members, int64_t rank);

}  // namespace planetrace
