// Reads a session's processes on several threads.
//
// The processes, in the order of their ranks, are cut into batches. Each batch is read into a
// profile of its own, and those are merged in order. The cuts depend on the session alone, so the
// result is the same on any number of threads, down to its ids and the rounding of its sums.
//
//   ranks      0 1 2 | 3 4 5 | 6 7
//   thread 1   read, into the whole    read, merge
//   thread 2           read, merge
#pragma once

#include <span>

#include "client/scan/scan.h"
#include "client/scan/summaries.h"
#include "proto/scan/scanner.h"

namespace planetrace::report {

// Where the session has a process.
struct ProcessSource {
  int host = 0;
  const v1::Process* record = nullptr;
};

// Fills in `profile.processes`, which `sources` matches. Of each, `is_summary` must be set already,
// and what Scanner::ScanProcess needs.
void ReadInBatches(Session& session, Summaries& summaries, std::span<const ProcessSource> sources,
                   const Scanner::Options& options, const Parallelism& parallelism,
                   Profile& profile);

}  // namespace planetrace::report
