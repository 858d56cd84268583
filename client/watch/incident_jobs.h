#pragma once

#include <cstdint>
#include <set>
#include <string>

#include "client/watch/incident.h"
#include "proto/scan/profile.h"

namespace planetrace {

// The names that a report gives to the job of an incident. A session may hold several lives of a
// job that was restarted, as NAME, "NAME #2" and so on, and the incident is in only one of them.
// `origin_ns` is the session's.
std::set<std::string> JobsOfIncident(const Incident& incident, const report::Profile& profile,
                                     int64_t origin_ns);

}  // namespace planetrace
