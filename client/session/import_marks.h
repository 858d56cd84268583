// What importers record in a manifest for reports and exports to read, and what exports write for
// importers to read back.
#pragma once

#include "proto/session.pb.h"

namespace planetrace {

// In Process.counts: how long nothing was recorded between the windows of one process.
inline constexpr char kUnrecordedNsCount[] = "nanoseconds between its windows";

// In Process.counts: only the name of its file or folder gives its rank.
inline constexpr char kRankFromNameCount[] = "ranks taken from a name";
inline bool HasRankFromName(const v1::Process& process) {
  return process.counts().contains(kRankFromNameCount);
}

// How planetrace's exports say what their capture lacks: an XSpace by warnings that begin with the
// mark, and trace JSON under the key.
inline constexpr char kShortfallMark[] = "planetrace's capture is partial: ";
inline constexpr char kShortfallsKey[] = "planetraceShortfalls";

// An XSpace's own errors and warnings become its host's notes, after these words.
inline constexpr char kProfilerErrorNote[] = "its profiler reported an error: ";
inline constexpr char kProfilerWarningNote[] = "its profiler warned: ";

}  // namespace planetrace
