// Finds ranks that stand still at the end of a capture, and the ranks that they wait for.
#pragma once

#include <string>
#include <vector>

#include "client/diagnose/findings.h"

namespace planetrace::report {

// Ranks that make no progress, all in one place.
struct Hang {
  std::vector<int> stuck;
  std::vector<int> absent;  // Those that they can be waiting for. It may be empty.
  std::string place;
  double ns = 0;  // How long they have been there.
};

// At most one for each communicator.
std::vector<Hang> FindHangs(const Profile& profile, const Job& job);

std::vector<Finding> FindingsOnHangs(const Profile& profile, const Job& job);

// Whether enough of the job was recorded that a hang would have been found.
bool CanShowHang(const Profile& profile, const Job& job);

}  // namespace planetrace::report
