#pragma once

#include <vector>

#include "client/diagnose/hangs/wait_graph.h"

namespace planetrace::report::hang {

// Ranks that wait for each other, and for nobody else.
struct Circle {
  std::vector<int> members;   // In Standing::members.
  std::vector<int> meetings;  // Those that they wait in, the fullest first.
};

// Those that merely wait for a circle are in none, and neither are the members of a mismatch.
std::vector<Circle> FindCircles(const WaitGraph& graph);

// The members that are at fault: those that have left the order of their own earlier calls, or else
// those outside the one meeting that holds most of the circle, or else all.
std::vector<int> OutOfOrder(const Profile& profile, const WaitGraph& graph, const Circle& circle);

}  // namespace planetrace::report::hang
