#pragma once

#include <csignal>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "client/capture/cluster_capture.h"

namespace planetrace {

// Shows a capture on standard error, live if that is a terminal, and turns signals into wishes:
// the first Ctrl-C, SIGTERM or SIGHUP stops, and a second abandons the download.
class ProgressView final : public CaptureObserver {
 public:
  explicit ProgressView(int64_t not_before_ns = 0);
  ~ProgressView() override;

  Wish OnTick(const Moment& moment) override;
  bool was_interrupted() const { return signals_seen_ > 0; }

 private:
  void Announce(const Moment& moment);
  void Draw(const Moment& moment);
  void Say(const std::string& line);
  void Erase();

  const int64_t not_before_ns_;
  const bool is_live_;
  std::map<int, struct sigaction> earlier_actions_;
  std::set<Phase> announced_;
  std::set<std::string> troubled_;
  int signals_seen_ = 0;
  int lines_drawn_ = 0;
  int64_t next_draw_ns_ = 0;
};

}  // namespace planetrace
