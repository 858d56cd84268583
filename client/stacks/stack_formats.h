// Groups of stacks for people and for programs. docs/stacks.md shows both.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "client/stacks/stack_groups.h"

namespace planetrace {

// The lines hold the jobs' own text as it is, so they must be made Printable for a terminal.
// Unless `with_idle`, the idle groups of each role are folded into one line.
std::vector<std::string> StacksAsLines(std::span<const StackGroup> groups, bool with_idle);

// Has every group, and also the hosts of `manifest`, which say why a process gave no stack.
std::string StacksAsJson(std::span<const StackGroup> groups, const v1::Manifest& manifest);

}  // namespace planetrace
