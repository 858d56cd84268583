// Explains lost time by what was timed: kernels, Python calls and scopes. These do not show a
// thread's state, so samples are asked first where there are any.
#pragma once

#include <optional>

#include "client/diagnose/explain/comparison.h"

namespace planetrace::report::explain {

struct KernelExcess {
  Cause cause;
  bool is_more_work = false;  // The process runs other kernels than its peers, or more of them.
  double ratio = 0;           // The time of all its kernels, over theirs.
};

// Both give an answer only if it explains half of `lost_ns`. Communication never counts.
std::optional<KernelExcess> FindSlowKernels(const Profile& profile, const Comparison& with_peers,
                                            double lost_ns);
std::optional<KernelExcess> FindStalledKernel(const Profile& profile, const Stall& stall);

// The best explanation that each tree offers, best first.
//
// Whole steps are compared, not the moments in which the peers wait: by then a rank that was held
// up in loading its data is busy with its backward pass, as they were just before.
std::vector<Cause> FindSlowCalls(const Profile& profile, const Comparison& with_peers,
                                 double lost_ns);
std::vector<Cause> FindStalledCalls(const Profile& profile, const Comparison& with_other_steps,
                                    double lost_ns);

}  // namespace planetrace::report::explain
