// Picks the processes of a session that a Selection asks for.
#pragma once

#include <vector>

#include "client/scan/scan.h"

namespace planetrace::report {

struct SelectedProcess {
  int host = 0;
  uint32_t id = 0;  // 0 is the host itself.
  const v1::Process* record = &v1::Process::default_instance();
  ProcessProfile profile;
};

// Fails if the selection names a host that the session does not have.
absl::Status CheckHosts(const Session& session, const Selection& selection);

// In the order of their ranks, and then those with none. It adds their hosts to the profile.
std::vector<SelectedProcess> SelectProcesses(const Session& session, const Selection& selection,
                                             Profile& profile);

std::vector<const v1::Process*> UnselectedProcesses(const Session& session,
                                                    const std::vector<SelectedProcess>& chosen);

}  // namespace planetrace::report
