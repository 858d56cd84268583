#pragma once

#include <atomic>
#include <initializer_list>
#include <string>
#include <utility>

#include "absl/strings/string_view.h"
#include "absl/time/time.h"

namespace planetrace {

enum class Severity { kInfo, kWarning, kError };

// Writes one logfmt line to standard error: time, level, msg, then the fields.
void Log(Severity severity, absl::string_view message,
         std::initializer_list<std::pair<absl::string_view, std::string>> fields = {});

// For a line that strangers or a lasting fault could otherwise fill the log with.
class LogLimiter {
 public:
  explicit LogLimiter(absl::Duration pause) : pause_ns_(absl::ToInt64Nanoseconds(pause)) {}

  // True at most once in each pause, whichever threads ask.
  bool IsDue();

 private:
  const int64_t pause_ns_;
  std::atomic<int64_t> due_ns_ = 0;
};

}  // namespace planetrace
