// Finds hangs, deaths and slow steps in what the daemons say of their processes' progress.
//
// What is usual comes from the job itself. With steps of 100 ms and a checkpoint of 15 s now and
// then:
//
//   a step of 2 s            a slow step: three times the usual, and a second more
//   the first checkpoint     a slow step; the later ones are its repeats
//   20 s with no progress    nothing yet, since the job has stood still for 15 s before
//   30 s with no progress    a hang, unless a rank is compiling or its Python code is moving
//   10 min with no progress  a hang, unless the job has stood still for half as long twice before
//
// What follows from an incident is counted as a repeat of it: the other ranks' deaths after the
// first, their hang, a timeout that ends a hang, or the long step with which the job recovers.
#pragma once

#include <map>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "client/watch/incident.h"
#include "proto/profiler.pb.h"

namespace planetrace {

// A process as one daemon has just described it, with all times moved to the client's clock.
struct WatchedProcess {
  std::string key;  // The same in every listing, and for no other process.
  std::string host;
  v1::Process process;
  v1::Progress progress;
};

class IncidentDetector {
 public:
  // What was over before `began_ns` is left alone.
  explicit IncidentDetector(int64_t began_ns) : began_ns_(began_ns) {}

  // Returns the incidents that are new, and those whose `repeats` has grown.
  std::vector<Incident> Observe(std::span<const WatchedProcess> processes, int64_t now_ns);

 private:
  using Processes = std::vector<const WatchedProcess*>;
  // A hang or death, until the job makes progress again.
  struct Trouble {
    uint64_t incident = 0;  // 0 for an interrupt by the user, which is no incident.
    int64_t time_ns = 0;
    int64_t noticed_ns = 0;
    bool is_death = false;
  };
  struct Job {
    std::optional<Trouble> trouble;
    int64_t steps_judged_until_ns = 0;
    int64_t seen_ns = 0;
  };
  // An incident that later ones may be just like.
  struct Precedent {
    Incident incident;
    std::string cause;    // Of a death.
    int64_t step_ns = 0;  // Of a slow step.
    int64_t last_ns = 0;
  };

  void JudgeDeaths(const std::string& name, Job& job, const Processes& processes, int64_t now_ns);
  void JudgeDeath(const std::string& name, Job& job, const WatchedProcess& dead, int64_t now_ns);
  void JudgeSteps(const std::string& name, Job& job, const Processes& processes);
  void JudgeStandstill(const std::string& name, Job& job, const Processes& living, int64_t now_ns);
  Precedent& Open(IncidentKind kind, const std::string& job, int64_t time_ns, std::string summary);
  void Repeat(uint64_t id);
  void Forget(int64_t now_ns);

  const int64_t began_ns_;
  std::map<std::string, Job> jobs_;
  std::map<std::string, int64_t> judged_deaths_;  // By key: when it was last listed.
  std::map<uint64_t, Precedent> precedents_;      // By the incident's id.
  uint64_t last_id_ = 0;
  std::set<uint64_t> changed_;
};

}  // namespace planetrace
