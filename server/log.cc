#include "server/log.h"

#include <chrono>
#include <cstdio>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"

namespace planetrace {
namespace {

std::string LogValue(absl::string_view text) {
  const std::string escaped = absl::Utf8SafeCEscape(text);
  const bool is_bare = !text.empty() && escaped.find_first_of(" =\\") == std::string::npos;
  return is_bare ? escaped : absl::StrCat("\"", escaped, "\"");
}

}  // namespace

void Log(Severity severity, absl::string_view message,
         std::initializer_list<std::pair<absl::string_view, std::string>> fields) {
  constexpr const char* kLevels[] = {"info", "warning", "error"};
  std::string line = absl::StrCat(
      "time=", absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ", absl::Now(), absl::UTCTimeZone()),
      " level=", kLevels[static_cast<int>(severity)], " msg=", LogValue(message));
  for (const auto& [key, value] : fields) absl::StrAppend(&line, " ", key, "=", LogValue(value));
  line += '\n';
  fputs(line.c_str(), stderr);
}

bool LogLimiter::IsDue() {
  const int64_t now_ns =
      std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
  int64_t due_ns = due_ns_;
  return now_ns >= due_ns && due_ns_.compare_exchange_strong(due_ns, now_ns + pause_ns_);
}

}  // namespace planetrace
