#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "client/scan/profile.h"

namespace planetrace::report {

// Something that one process spends more time in than its peers.
struct Cause {
  std::string view;                // kernels, workers, gil, code or scopes.
  std::string name;                // In Python, the innermost frame outside the standard library.
  std::vector<std::string> stack;  // Outermost first. It can go on below `name`.
  double own_ns = 0;
  double peers_ns = 0;      // Their median.
  bool is_sampled = false;  // The two are estimates.
};

// The best explanation that each tree offers for `process` losing `lost_ns`, best first.
//
// Whole steps are compared, not the moments in which the peers wait: by then a rank that was held
// up in loading its data is busy with its backward pass, as they were just before.
std::vector<Cause> FindCauses(const Profile& profile, int process, const std::vector<int>& peers,
                              double lost_ns);

// Where the job's processes spend most of the time that they take to make batches for a PyTorch
// DataLoader. There is none if no stacks show that.
std::optional<Cause> FindLoaderCause(const Profile& profile,
                                     std::span<const ProcessProfile> processes);

// The labels from the root down to `node`.
std::vector<std::string> StackOf(const Profile& profile, const Tree& tree, NodeId node);

// Its innermost few, as "... > a > b > c".
std::string DescribeStack(const std::vector<std::string>& stack);

}  // namespace planetrace::report
