#pragma once

#include <vector>

#include "proto/xplane/chunk.h"
#include "server/convert/name_table.h"

namespace planetrace {

// As `_pt` and `_ct`: XProf's ContextType::kGeneric.
inline constexpr int64_t kGenericFlow = 0;

// A checked record of the wide form. It points into the record and the name table.
struct WideRecord {
  // False if `record`, which includes its head, is malformed.
  bool Parse(absl::string_view record, NameTable& names);
  // Sets the name, and the stats to its annotation's.
  void SetName(absl::string_view text);

  uint64_t id = 0;
  absl::string_view full_name;
  absl::string_view name;        // Less its "#key=value#".
  std::vector<NamedStat> stats;  // The annotation's, then the arguments.
  bool is_step = false;
  uint16_t level = 0;  // 0 unless the tracing API wrote it.
};

}  // namespace planetrace
