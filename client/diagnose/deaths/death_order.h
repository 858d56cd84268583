// Finds the process whose death brought each job down.
//
// When one rank dies, the rest soon follow: they lose their connection to it, or their launcher
// ends them. So the first to go is at fault. An exception's time is exact. A kill is known only to
// lie between the process's last sample and the moment that the daemon noticed, which for a large
// process is after its peers have. Each time is also widened by its host's clock bound.
//
//   rank 0              x            raised "Connection closed by peer"
//   rank 1                   [--]    SIGTERM
//   rank 2       [---------]         SIGKILL
//
// Ranks 0 and 2 may each have been first. Among those, a failure of the process's own comes before
// a kill, and that before what a death does to others. So rank 2 is named. If only the last kind is
// left, the cause lies elsewhere, and no rank is at fault.
//
// A scheduler's SIGTERM reaches the ranks one after another, so all that it ends count as first.
// One that alone gets it, and whose peers then lose their connection to it, is at fault.
#pragma once

#include <vector>

#include "proto/scan/profile.h"

namespace planetrace::report {

// From what is most surely a cause to what is most surely an effect.
enum class Manner { kOwnFailure, kKilled, kUnclear, kConsequence };

struct Death {
  const ProcessProfile* process;
  int64_t time_ps;
  int64_t earliest_ps;  // By its host's clock.
  int64_t bound_ps;     // Of that clock.
  Manner manner;
  bool waited_for_peers;

  const v1::Process& record() const { return process->ending->record; }
};

// By SIGTERM, or by a handler for it that exits with the shell's code for that.
bool WasTerminated(const Death& death);
bool RaisedTimeout(const Death& death);
// The same exception, which is not one that a peer's death causes.
bool RaisedAlike(const Death& a, const Death& b);

// In order of time. A worker's death counts only if its own rank then failed.
std::vector<Death> DeathsIn(const Profile& profile, const Job& job);

// The first to go, and then any others that cannot be told from it.
std::vector<const Death*> FirstToGo(const std::vector<Death>& deaths);

}  // namespace planetrace::report
