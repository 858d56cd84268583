// Chooses the few rows of the code view that a terminal shows.
//
// A framework's stacks are a hundred frames deep, and nearly all of those only pass a call on. The
// rows with the longest totals would be just these. So a row is chosen for the time that *no chosen
// row below it accounts for*, and the threshold for that is lowered until the screen is full:
//
//   total                                           total
//   9 s  train                                      9 s  train
//   6 s   Module._call_impl                         6 s   (+2) Net.forward
//   6 s    DistributedDataParallel.forward   -->    3 s   augment
//   6 s     Net.forward                             3 s    (+1) deflate
//   3 s   augment
//   3 s    zlib_compress
//   3 s     deflate
//
// Three layers are accounted for apart, so that one hot path can show a row of each: the job's own
// code, other Python code, and native code. The job's own needs far less time to be chosen. Time is
// that of the rank with the most, so what one rank does alone is not drowned by what all do.
#pragma once

#include "client/report/table.h"

namespace planetrace::report {

// `table` is the code view, depth first. It is left with at most `max_rows`, each under its nearest
// caller that is kept. Nothing changes if not even the hottest path fits.
void Condense(size_t max_rows, Table& table);

}  // namespace planetrace::report
