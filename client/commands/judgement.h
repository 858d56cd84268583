// Makes the answer of `why` from a session.
#pragma once

#include "client/report/report.h"
#include "client/scan/scan.h"

namespace planetrace {

// The finished summary of `profile`, which is the scan of `selection`.
//
// A scan keeps only so many steps and collectives of each process, and those are the earliest. But
// whoever asks why means the job as it is now. So where there are more, this scans again for the
// latest that fit, and keeps the deaths and hangs of the whole.
report::Report Judge(Session& session, report::Selection selection, const report::Profile& profile,
                     report::Format format);

}  // namespace planetrace
