// Tells apart the lives of a job that was restarted, as by torchrun or Kubernetes.
//
// All its lives have one name. A life ends where a rank shows up again, so a rank that lingers on a
// lost host still belongs to the old one:
//
//   rank 0   [------x]      [---------
//   rank 1   [----------------]  [----
//            life 1         life 2
#pragma once

#include <string>
#include <vector>

#include "proto/scan/profile.h"

namespace planetrace::report {

// `ranks` are the processes of one name. The result is in the order of time. It has just one entry
// unless each rank's processes follow one another, and a rank was seen to end.
std::vector<std::vector<int>> SplitIntoLives(const std::vector<ProcessProfile>& processes,
                                             const std::vector<int>& ranks);

// Whether both were seen, and one only after the other.
bool AreApart(const ProcessProfile& a, const ProcessProfile& b);

// "life 2". The last two functions are for jobs that have no other labels yet.
std::string LifeLabel(size_t number);
bool IsLaterLife(const Job& job);
void NoteRestarts(Profile& profile);

}  // namespace planetrace::report
