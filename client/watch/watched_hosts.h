#pragma once

#include <map>
#include <string>
#include <vector>

#include "client/watch/incident_detector.h"

namespace planetrace {

// Turns the daemons' answers into one list of processes, with their jobs named alike on all hosts.
class WatchedHosts {
 public:
  // Each daemon's present counts as `now_ns`, which is right to within the time that it took to
  // ask.
  std::vector<WatchedProcess> Read(std::vector<v1::ListProcessesResponse> answers, int64_t now_ns);

 private:
  // A job's name may come from another host. It must not change while that host is lost, so this
  // has each job's name as it was when all last answered, by its host and its name there.
  std::map<std::pair<std::string, std::string>, std::string> job_names_;
};

}  // namespace planetrace
