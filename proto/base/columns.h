#pragma once

#include <string>
#include <vector>

#include "absl/strings/string_view.h"

namespace planetrace {

// A printable line for each row. `alignment` has an 'l' or an 'r' for each column.
std::vector<std::string> AlignColumns(const std::vector<std::vector<std::string>>& rows,
                                      absl::string_view alignment);

}  // namespace planetrace
