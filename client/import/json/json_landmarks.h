// Finds where reading can resume in trace JSON that does not parse.
//
// After a stray quote nobody can tell what is inside a string, so these functions ignore strings.
// They go by the keys that only an event, or only the top level of a trace, has. In all text here,
// control characters other than NUL have become spaces.
#pragma once

#include <optional>

#include "absl/strings/string_view.h"

namespace planetrace {

// The key, if `text` starts with `"key":`. `rest` then gets what follows the colon.
std::optional<absl::string_view> JsonKeyAt(absl::string_view text,
                                           absl::string_view* rest = nullptr);

absl::string_view SkipJsonSpaces(absl::string_view text);

bool IsEventKey(absl::string_view key);
bool IsTopLevelKey(absl::string_view key);

// How many events `text` has at least, by their "ph" keys.
size_t CountEventsIn(absl::string_view text);

// The offset of the next event, or of the end of the array of events, after the broken event or
// other damage that `text` starts with. `ends_file` says that the array may close at its end.
std::optional<size_t> FindEndOfDamagedEvent(absl::string_view text, bool ends_file);

// The offset of the next event or top-level key.
std::optional<size_t> FindEventOrTopLevelKey(absl::string_view text);

}  // namespace planetrace
