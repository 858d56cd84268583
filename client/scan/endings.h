// How the processes of a session ended, on the profile's timeline.
#pragma once

#include "client/session/session.h"
#include "proto/scan/profile.h"

namespace planetrace::report {

// Fills in the process's `ending`, unless that lies outside the selected time.
void NoteEnding(const Session& session, int host_index, const v1::Process& record,
                const Profile& profile, const Interval& selected, ProcessProfile& process);

// Fills in `faults_before` for the processes of one host that failed. `host_index` is the host's in
// the session, and `host` that in the profile.
void NoteFaultsBeforeFailures(Session& session, int host_index, int host, Profile& profile);

}  // namespace planetrace::report
