// Chooses the events that NCCL reports. NCCL has one activation mask for the whole process, which
// the plugin may change at any time, and which NCCL reads at the start of every call.
//
// Most bits only add callbacks, and are set during captures alone. kKernelChannel, the only one
// that tells when a collective ends, is never switched. NCCL numbers each channel's work on the GPU
// and on the host, and its proxy thread waits for the GPU to publish the host's number, which the
// GPU does only for work that was called with the bit set. Graphs, sends and fused groups can put
// the two numbers apart. If the bit is then switched, the proxy thread may wait for a number that
// never comes, and ncclCommDestroy waits for that thread.
//
// So in a job that was started with PLANETRACE_NCCL_ENDS=1 the bit is set from the first
// communicator on, for the job's life. In any other job it is never set.
#pragma once

namespace planetrace::agent {

// Takes charge of the mask of one copy of NCCL, which must stay mapped. Returns whether it has
// kKernelChannel set. A copy beyond the fourth reports nothing.
bool AdoptActivationMask(int* bits, int interface);
bool AnyMaskIsAdopted();

// Turns the reporting of collectives on or off, in every copy of NCCL.
void SwitchActivationMasks(bool on);

}  // namespace planetrace::agent
