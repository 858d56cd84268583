// The buffers that CUPTI borrows. It may ask for and return them on any thread, at any time, also
// long after a capture, since its callbacks cannot be unregistered.
#pragma once

#include <cupti.h>

namespace planetrace::agent {

void CUPTIAPI LendActivityBuffer(uint8_t** buffer, size_t* size, size_t* max_records);
void CUPTIAPI TakeActivityBufferBack(CUcontext context, uint32_t stream, uint8_t* buffer,
                                     size_t size, size_t valid_size);

// Only buffers lent between these two calls are decoded. The first few are tiny, so that they are
// soon full, and come back as soon as the first traced work has run.
void BeginLendingBuffers();
void EndLendingBuffers();

int BuffersOnLoan();
// Whether CUPTI ever returned a buffer that some other client had lent it.
bool SawForeignBuffer();

void ResetBuffersAfterFork();

}  // namespace planetrace::agent
