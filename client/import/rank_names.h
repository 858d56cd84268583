// Ranks that only a name gives.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace planetrace {

// From "rank 3", "rank-3.json" or SGLang's "TP03".
std::optional<int32_t> RankInText(const std::string& text);

// For each input, the rank in the name of its file or folder, if that number can mean nothing else.
// In "qlora_rank64.json" it is the size of a matrix. An empty path has none.
std::vector<std::optional<int32_t>> RanksFromNames(const std::vector<std::filesystem::path>& paths);

}  // namespace planetrace
