#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "proto/scan/profile.h"

namespace planetrace::report {

// Something that one process spends more time in than its peers, or than it usually does.
struct Cause {
  std::string view;                // kernels, workers, threads, gil, pauses, code or scopes.
  std::string name;                // In Python, the innermost function of the job's own, if any.
  std::vector<std::string> stack;  // Outermost first. It can go on below `name`.
  double own_ns = 0;
  double peers_ns = 0;      // Their median.
  bool is_sampled = false;  // The two are estimates.
};

// Where the job's processes spend most of the time that they take to make batches for a PyTorch
// DataLoader. There is none if no stacks show that.
std::optional<Cause> FindLoaderCause(const Profile& profile,
                                     std::span<const ProcessProfile> processes);

// The labels from the root down to `node`.
std::vector<std::string> StackOf(const Profile& profile, const Tree& tree, NodeId node);

// The frame of a stack that a finding names. The job's own code is what a user can change, and the
// standard library's frames mostly show only how it waits.
std::string MostTellingFrame(std::span<const std::string> stack);

// Its innermost few, as "... > a > b > c".
std::string DescribeStack(const std::vector<std::string>& stack);

}  // namespace planetrace::report
