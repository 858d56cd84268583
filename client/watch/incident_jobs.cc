#include "client/watch/incident_jobs.h"

#include <algorithm>
#include <limits>
#include <map>

namespace planetrace {

std::set<std::string> JobsOfIncident(const Incident& incident, const report::Profile& profile,
                                     int64_t origin_ns) {
  const auto at_ns = static_cast<double>(incident.time_ns - origin_ns);
  // By how far the incident is from the time in which a process of theirs was seen.
  std::map<double, std::set<std::string>> jobs;
  for (const report::ProcessProfile& process : profile.processes) {
    const report::Job& job = profile.jobs[process.job];
    if (job.shared_name != incident.job) continue;
    // A launcher lives through all of a job's lives, and is counted with the first.
    if (process.role != kRankRole && process.steps.empty() && process.pid != incident.pid) continue;
    const bool is_another_process =
        incident.pid != 0 &&
        (process.pid != incident.pid || profile.hosts[process.host].name != incident.host);
    if (is_another_process) continue;
    // A restarted container has the same pids again, so the time decides for a death too.
    const double distance_ns =
        process.seen.end_ps < process.seen.start_ps
            ? std::numeric_limits<double>::max()
            : std::max({0.0, profile.SinceOriginNs(process.seen.start_ps) - at_ns,
                        at_ns - profile.SinceOriginNs(process.seen.end_ps)});
    jobs[distance_ns].insert(job.name);
  }
  return jobs.empty() ? std::set{incident.job} : jobs.begin()->second;
}

}  // namespace planetrace
