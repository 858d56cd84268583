#pragma once

#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "proto/xplane/chunk.h"

namespace planetrace {

// Appends each row as "name START-END key=value...", with its times in `unit_ns` from `origin_ns`.
inline void AppendRowTexts(const Chunk& chunk, int64_t origin_ns, int64_t unit_ns,
                           std::vector<std::string>& texts) {
  for (const Run& run : chunk.runs) {
    const auto time = [&](int64_t ps) {
      return (run.line.timestamp_ns + ps / 1000 - origin_ns + unit_ns / 2) / unit_ns;
    };
    for (const Row& row : run.rows) {
      std::string& text = texts.emplace_back(absl::StrCat(
          chunk.types[row.type].name, " ", time(row.start_ps), "-", time(row.end_ps())));
      chunk.ForEachStat(row, [&](const NamedStat& stat) {
        absl::StrAppend(&text, " ", stat.key, "=", stat.value.ToString());
      });
    }
  }
}

}  // namespace planetrace
