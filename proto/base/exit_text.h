// How a process ended: what counts as a failure, and how it is put into words.
#pragma once

#include <string>

#include "proto/session.pb.h"

namespace planetrace {

bool IsStatusKnown(const v1::Exit& exit);
// Whether it has raised an exception that ends it, or ended by a signal or a code other than 0.
bool HasFailed(const v1::Process& process);
// Whether it has failed in a way that matters to its job. Launchers, workers and helpers end in all
// sorts of ways while the job is well. `is_rank` also holds for a lone process that makes steps.
bool IsDeath(const v1::Process& process, bool is_rank, bool job_has_ranks);
// By Ctrl-C.
bool WasInterrupted(const v1::Exit& exit);
// Whether its exception says that another process has gone or does not answer.
bool RaisedOverPeer(const v1::Exit& exit);

// What follows the process's name in a sentence, like "was killed by SIGKILL". The first gives its
// code or signal, and the second the first line of its exception instead, if it has one.
std::string StatusText(const v1::Process& process);
std::string ExitText(const v1::Process& process);

}  // namespace planetrace
