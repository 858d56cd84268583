#pragma once

#include <list>
#include <string>
#include <vector>

#include "client/watch/incident.h"
#include "proto/base/child_process.h"

namespace planetrace {

// Runs the user's command for each incident, beside the watching. The facts are in its environment
// and never in its text, since a job chooses some of them.
class IncidentHook {
 public:
  explicit IncidentHook(std::string command) : command_(std::move(command)) {}

  absl::Status Start(const Incident& incident, int64_t now_ns);
  // Ends the commands that have run for too long. Returns a sentence for each that has failed.
  std::vector<std::string> Poll(int64_t now_ns);
  bool is_running() const { return !running_.empty(); }

 private:
  struct Running {
    ChildProcess process;
    int64_t deadline_ns;
  };

  const std::string command_;
  std::list<Running> running_;
};

}  // namespace planetrace
