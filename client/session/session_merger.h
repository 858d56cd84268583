#pragma once

#include <map>
#include <string>

#include "client/session/host_names.h"
#include "client/session/jobs.h"
#include "client/session/session.h"

namespace planetrace {

// Makes one session of several. Adding one takes time for its own hosts alone, so there may be
// thousands.
class SessionMerger {
 public:
  // Adds its hosts with their clocks. A stream that is here already is not added twice.
  absl::Status Add(Session other);
  Session Finish() &&;

 private:
  absl::Status CheckDistance(const Session& other) const;
  void AddHosts(Session& other);
  void Remember(int index);

  Session all_;
  std::map<std::string, int> index_by_stream_;
  HostNames names_;
  KnownJobs jobs_;
  std::vector<std::string> warnings_;
  bool lacked_ranks_ = false;
  bool has_several_captures_ = false;
};

}  // namespace planetrace
