#pragma once

#include <csignal>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "client/capture/capture_observer.h"
#include "client/commands/progress_line.h"
#include "client/commands/queued_stderr.h"
#include "proto/stream/progress.h"

namespace planetrace {

// Shows a capture on standard error, live if that is a terminal. It also handles signals: the
// first Ctrl-C, SIGTERM or SIGHUP stops the capture, and a second abandons the download.
class ProgressView final : public CaptureObserver {
 public:
  // `is_kept` says whether the session outlives the command.
  explicit ProgressView(int64_t not_before_ns = 0, bool is_kept = true);
  ~ProgressView() override;

  Action OnTick(const State& state) override;
  bool was_interrupted() const { return signals_seen_ > 0; }
  bool was_abandoned() const { return signals_seen_ > 1; }

 private:
  void Announce(const State& state);
  void Draw(const State& state);
  void ReportNewErrors(const std::vector<HostProgress>& hosts);
  void Say(const std::string& line);
  void Erase();

  const QueuedStderr queued_;
  const int64_t not_before_ns_;
  const bool is_kept_;
  const bool is_live_;
  std::map<int, struct sigaction> earlier_actions_;
  std::set<Phase> announced_;
  std::set<std::string> reported_hosts_;  // Those whose error has been printed.
  int signals_seen_ = 0;
  int lines_drawn_ = 0;
  int64_t next_draw_ns_ = 0;
};

// For a capture that records nothing, and so is soon over unless there are many hosts. A terminal
// then gets one line that counts them. It abandons the capture if a DeferredStop has noted a
// signal.
class BriefProgress final : public CaptureObserver {
 public:
  explicit BriefProgress(std::string activity) : activity_(std::move(activity)) {}

  Action OnTick(const State& state) override;

 private:
  const QueuedStderr queued_;
  const std::string activity_;
  const bool is_live_ = IsTerminalLive();
  int64_t next_count_ns_ = 0;
  std::optional<Progress> progress_;
  bool has_begun_ = false;  // The hosts are prepared.
};

}  // namespace planetrace
