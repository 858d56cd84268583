#pragma once

#include <map>
#include <optional>

#include "client/session/session.h"
#include "proto/summary/summary_reader.h"

namespace planetrace::report {

// The summaries of a session, for one scan of it. One that cannot be read becomes a warning.
class Summaries {
 public:
  Summaries(Session& session, Profile& profile) : session_(session), profile_(profile) {}

  // Whether the session has a summary of the process in place of its events.
  bool StandsFor(int host, uint32_t process_id) const;
  void Read(int host, uint32_t process_id, ProcessProfile& process);
  // Null if the host has none.
  SummaryReader* OfHost(int host);

  // What the daemons kept of each process, which is what a scan must keep to match them.
  std::optional<size_t> max_kept() const;

 private:
  Session& session_;
  Profile& profile_;
  std::map<int, std::optional<SummaryReader>> readers_;
};

}  // namespace planetrace::report
