#include "client/import/json/json_landmarks.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "client/import/imported_host.h"

namespace planetrace {
namespace {

constexpr size_t kMaxJsonKeyBytes = 200;

// Follows a scan through the text, and says where an event began once its "ph" proves it to be one.
class EventStartFinder {
 public:
  explicit EventStartFinder(absl::string_view text) : text_(text) {}

  std::optional<size_t> Visit(size_t at) {
    if (text_[at] == '{' && OpensEvent(at)) start_ = at;
    const bool is_phase = text_[at] == '"' && absl::StartsWith(text_.substr(at), "\"ph\"") &&
                          JsonKeyAt(text_.substr(at));
    return is_phase ? start_ : std::nullopt;
  }

 private:
  bool OpensEvent(size_t at) const {
    if (!IsEventKey(JsonKeyAt(SkipJsonSpaces(text_.substr(at + 1))).value_or(""))) return false;
    // The arguments of a metadata event start with "name" too.
    absl::string_view before = absl::StripTrailingAsciiWhitespace(text_.substr(0, at));
    return !absl::ConsumeSuffix(&before, ":") ||
           !absl::EndsWith(absl::StripTrailingAsciiWhitespace(before), "\"args\"");
  }

  absl::string_view text_;
  std::optional<size_t> start_;
};

absl::string_view SkipJsonComma(absl::string_view text) {
  return SkipJsonSpaces(absl::StripPrefix(SkipJsonSpaces(text), ","));
}

bool FollowsEvent(absl::string_view text) {
  text = SkipJsonComma(text);
  if (absl::StartsWith(text, "]")) return true;
  if (!absl::ConsumePrefix(&text, "{")) return false;
  text = SkipJsonSpaces(text);
  return absl::StartsWith(text, "}") || IsEventKey(JsonKeyAt(text).value_or(""));
}

bool FollowsEventArray(absl::string_view text, bool ends_file) {
  if (IsTopLevelKey(JsonKeyAt(SkipJsonComma(text)).value_or(""))) return true;
  return ends_file && SkipJsonSpaces(absl::StripPrefix(SkipJsonSpaces(text), "}")).empty();
}

}  // namespace

absl::string_view SkipJsonSpaces(absl::string_view text) {
  size_t count = 0;
  while (count < text.size() && text[count] == ' ') ++count;
  return text.substr(count);
}

std::optional<absl::string_view> JsonKeyAt(absl::string_view text, absl::string_view* rest) {
  if (!absl::ConsumePrefix(&text, "\"")) return std::nullopt;
  const size_t size = text.substr(0, kMaxJsonKeyBytes).find('"');
  if (size == absl::string_view::npos) return std::nullopt;
  absl::string_view after = SkipJsonSpaces(text.substr(size + 1));
  if (!absl::ConsumePrefix(&after, ":")) return std::nullopt;
  if (rest != nullptr) *rest = SkipJsonSpaces(after);
  return text.substr(0, size);
}

bool IsEventKey(absl::string_view key) {
  static constexpr absl::string_view kKeys[] = {"ph",  "cat",  "name",  "pid", "tid",  "ts",
                                                "dur", "args", "id",    "id2", "s",    "bp",
                                                "tts", "tdur", "cname", "sf",  "scope"};
  return std::find(std::begin(kKeys), std::end(kKeys), key) != std::end(kKeys);
}

bool IsTopLevelKey(absl::string_view key) {
  static constexpr absl::string_view kKeys[] = {
      "traceEvents",     "schemaVersion", "deviceProperties", "distributedInfo",
      "displayTimeUnit", "traceName",     "host_name",        "baseTimeNanoseconds"};
  return std::find(std::begin(kKeys), std::end(kKeys), key) != std::end(kKeys) ||
         key == kShortfallsKey || absl::StartsWith(key, "PT_PROFILER_JOB_");
}

size_t CountEventsIn(absl::string_view text) {
  size_t count = 0;
  for (size_t at = 0; (at = text.find("\"ph\"", at)) != absl::string_view::npos; ++at) {
    count += JsonKeyAt(text.substr(at)) ? 1 : 0;
  }
  return count;
}

std::optional<size_t> FindEndOfDamagedEvent(absl::string_view text, bool ends_file) {
  EventStartFinder finder(text);
  const bool starts_event = absl::StartsWith(text, "{");
  int64_t depth = 1;
  for (size_t at = 1; at < text.size(); ++at) {
    if (const std::optional<size_t> start = finder.Visit(at)) return start;
    const char c = text[at];
    if (c == '{') ++depth;
    if (c == '}' && --depth <= 0 && starts_event && FollowsEvent(text.substr(at + 1))) {
      return at + 1;
    }
    if (c == ']' && FollowsEventArray(text.substr(at + 1), ends_file)) return at;
  }
  return std::nullopt;
}

std::optional<size_t> FindEventOrTopLevelKey(absl::string_view text) {
  EventStartFinder finder(text);
  for (size_t at = 0; at < text.size(); ++at) {
    if (const std::optional<size_t> start = finder.Visit(at)) return start;
    if (text[at] == '"' && IsTopLevelKey(JsonKeyAt(text.substr(at)).value_or(""))) return at;
  }
  return std::nullopt;
}

}  // namespace planetrace
