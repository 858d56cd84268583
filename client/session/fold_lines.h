// Says once what many hosts or processes have in common. It is for text that people read: JSON and
// session.json keep a line for each.
#pragma once

#include <string>
#include <vector>

#include "proto/session.pb.h"

namespace planetrace {

// Lines are alike if they differ only in their subject, and in addresses and figures. More than
// kMostUnfolded such lines become one, in the place of the first:
//
//   gpu01: failed: WHY                    gpu[01-16]: failed: WHY
//   gpu01 rank 0 (pid 41): partial: WHY   gpu[01-16] ranks 0-127: partial: WHY
//   gpu01 pid 41: 7 events dropped        gpu[01-16] 128 processes: 7 events dropped (of gpu01
//                                         pid 41; the others are alike)
//   run1/host-0.chunks is cut short       run1/host-0.chunks is cut short (and 15 more like it)
std::vector<std::string> FoldLines(const std::vector<std::string>& lines);

// "gpu01: partial: WHY" and "gpu01 rank 0 (pid 41): note: WHAT", for each reason and note.
std::vector<std::string> ReasonsAndNotesOf(const v1::Manifest& manifest);

}  // namespace planetrace
