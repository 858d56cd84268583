#include "client/commands/progress_line.h"

#include <sys/ioctl.h>
#include <utf8.h>

#include <chrono>
#include <optional>

#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "client/commands/queued_stderr.h"
#include "proto/base/contract.h"
#include "proto/base/text.h"
#include "proto/base/units.h"
#include "proto/stream/progress.h"

namespace planetrace {
namespace {

std::string HowFar(const ProgressState& work) {
  if (!work.unit.empty()) {
    return absl::StrCat(FormatCount(work.done_bytes), " of ", Plural(work.total_bytes, work.unit));
  }
  if (work.total_bytes == 0) return FormatBytes(work.done_bytes);
  const uint64_t percent = std::min(work.done_bytes, work.total_bytes) * 100 / work.total_bytes;
  return absl::StrCat(percent, "% of ", FormatBytes(work.total_bytes));
}

// A job in the background must not write over what the user is typing.
bool IsInBackground() {
  const pid_t foreground = tcgetpgrp(STDERR_FILENO);
  return foreground > 0 && foreground != getpgrp();
}

class ProgressLine {
 public:
  void Update(const std::vector<const ProgressState*>& under_way) {
    if (under_way.empty()) return Erase();
    const absl::MutexLock lock(&mutex_);
    const Clock::time_point now = Clock::now();
    if (!began_) began_ = now;
    if (now < *began_ + kQuietStart || (is_drawn_ && now < drawn_ + kRedrawPeriod)) return;
    if (IsInBackground() || IsStderrBehind()) return;
    // The figure comes first, since a long name is cut off.
    const ProgressState& work = *under_way.back();
    const std::string line = FitToTerminal(absl::StrCat("[", HowFar(work), "] ", work.activity));
    WriteStderr(absl::StrCat("\r", line, "\033[K"));
    is_drawn_ = true;
    drawn_ = now;
  }

  void Erase() {
    const absl::MutexLock lock(&mutex_);
    if (std::exchange(is_drawn_, false)) WriteStderr("\r\033[K");
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr auto kQuietStart = std::chrono::milliseconds(500);  // Short work shows nothing.
  static constexpr auto kRedrawPeriod = std::chrono::milliseconds(100);

  absl::Mutex mutex_;
  std::optional<Clock::time_point> began_ ABSL_GUARDED_BY(mutex_);
  Clock::time_point drawn_ ABSL_GUARDED_BY(mutex_);
  bool is_drawn_ ABSL_GUARDED_BY(mutex_) = false;
};

ProgressLine progress_line;

}  // namespace

bool IsTerminalLive() { return isatty(STDERR_FILENO) != 0 && Environment("TERM") != "dumb"; }

std::string FitToTerminal(const std::string& line) {
  winsize size{};
  const int columns =
      ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
  const std::string text = Printable(line);
  auto end = text.begin();
  for (int used = 1; used < columns && end != text.end(); ++used) utf8::unchecked::next(end);
  return {text.begin(), end};
}

void ShowProgress(bool is_shown) {
  ProgressListener listener;
  if (is_shown && IsTerminalLive()) {
    listener = [](const auto& under_way) { progress_line.Update(under_way); };
  }
  SetProgressListener(std::move(listener));
  EraseProgress();
}

void EraseProgress() { progress_line.Erase(); }

}  // namespace planetrace
