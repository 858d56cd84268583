// Tells the daemon how much the process has read and written: see abi/exit_page.h.
#pragma once

namespace planetrace::agent {

bool CanReadIoTotals();
// For the control thread. It does nothing if it has just done so.
void PublishIoTotals();

}  // namespace planetrace::agent
