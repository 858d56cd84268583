// The buffers that CUPTI borrows and fills with records. It may ask for and return them on any
// thread and at any time, also long after it was detached, since its callbacks cannot be
// unregistered.
//
// CUPTI keeps a buffer for as long as any record in it is unfinished. On a GPU that never rests,
// that is until the buffer is full. So buffers are only as large as the job fills in a moment.
#pragma once

#include <cupti.h>

#include <cstdint>

namespace planetrace::agent {

void CUPTIAPI LendActivityBuffer(uint8_t** buffer, size_t* size, size_t* max_records);
void CUPTIAPI TakeActivityBufferBack(CUcontext context, uint32_t stream, uint8_t* buffer,
                                     size_t size, size_t valid_size);

// Only buffers that are lent between these two calls, and return before the second, are decoded.
void BeginLendingBuffers();
void EndLendingBuffers();

// Loans are numbered in the order in which they are made.
uint64_t NewestLoan();
// Counts those that are still to be decoded, up to the loan `newest`.
int BuffersOnLoan(uint64_t newest = NewestLoan());

// Whether CUPTI ever returned a buffer that some other client had lent it.
bool SawForeignBuffer();

void ResetBuffersAfterFork();

}  // namespace planetrace::agent
