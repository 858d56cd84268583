// The notes in which a scan says what its figures cover, and where it met a limit.
#pragma once

#include "client/session/session.h"
#include "proto/scan/scanner.h"

namespace planetrace::report {

// The profile's processes must have been read, and its window set.
void NoteWhatWasScanned(Session& session, const Scanner::Options& options, Profile& profile);

}  // namespace planetrace::report
