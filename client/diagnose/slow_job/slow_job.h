// Says why a job is slow, by mending one part after another in its replay
// (client/replay/job_graph.h).
//
//   Part                       Made ideal as                    Finding
//   planetrace's own cost      nothing                          none
//   a rank that is always slow its peers in the same step       straggler
//   a rank's starved transfers its peers' waits for a core      straggler
//   a group's transfers        those of like groups             slow_link
//   garbage collections        the rank's usual ones            slow_steps
//   a rank's rare long steps   its usual step                   slow_steps
//   work that varies by rank   the mean of its stage            uneven_work
//   a stage                    the mean of all stages           uneven_stages
//
// A part makes a finding if it stands out from the job's own noise, and mending it gains enough.
#pragma once

#include <string>
#include <vector>

#include "client/diagnose/slow_job/mending.h"

namespace planetrace::report {

struct SlowJob {
  std::vector<Finding> findings;
  std::vector<std::string> notes;
  size_t processes = 0;  // These two are what was replayed.
  int steps = 0;
  bool has_peers = false;        // Some of the processes do the same work.
  bool sees_links = false;       // Transfers between hosts were timed.
  size_t with_enough_steps = 0;  // The processes in which slow steps were looked for.
};

// `losses` are the job's findings from elsewhere. It gives those that it can their speedup.
SlowJob ReplayJob(const Profile& profile, const Job& job, std::span<Finding> losses);

// The checks, in their order. Each keeps what it finds mended.
void FindSlowRanks(Mending& mending, std::vector<Finding>& findings);
void FindStarvedRank(Mending& mending, std::vector<Finding>& findings);
// Returns whether there was anything to judge.
bool FindSlowLinks(Mending& mending, std::vector<Finding>& findings);
void FindSlowSteps(Mending& mending, std::vector<Finding>& findings);
void FindUnevenWork(Mending& mending, std::vector<Finding>& findings);
void FindUnevenStages(Mending& mending, std::vector<Finding>& findings);

// Whether the work of a job with these times would make a finding of uneven work.
bool IsWorkUneven(const JobGraph& graph, const Times& times);

// Who waits for `lanes`, who waits for those, and so on.
std::vector<Wait> WaitsBehind(const Mending& mending, std::span<const int> lanes);

}  // namespace planetrace::report
