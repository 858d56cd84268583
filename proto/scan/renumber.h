// A ProcessProfile refers to its profile's names, trees and stacks by number. This takes one over
// into another profile, or into a summary.
#pragma once

#include <functional>

#include "proto/scan/profile.h"

namespace planetrace::report {

// Each gives the new number for an old one. All must give 0 for 0.
struct Renumbering {
  std::function<NameId(NameId)> name;
  std::function<NodeId(NodeId)> code;
  std::function<NodeId(NodeId)> scope;
  std::function<NodeId(NodeId)> kernel;
  std::function<StackId(StackId)> stack;
};

void Renumber(const Renumbering& to, ProcessProfile& process);

}  // namespace planetrace::report
