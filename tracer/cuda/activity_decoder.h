#pragma once

#include <cstddef>
#include <cstdint>

namespace planetrace::agent {

// Copies a completed CUPTI buffer into the shared memory. Names are copied too, since CUPTI's
// pointers to them do not last.
void DecodeActivityBuffer(uint8_t* buffer, size_t size);

// Set it around a forced flush, which returns work that has not begun and so has no times. At any
// other moment, work without times is a loss.
void ExpectUntimedWork(bool expects);

// Records CUPTI's clock beside the agent's. With these pairs the daemon converts CUPTI's times, and
// notices when that clock jumps.
void WriteClockPair(uint16_t flags = 0);

// What the decoder has met since BeginDecoding.
void BeginDecoding();
bool SawFinishedKernel();
bool SawGraphNode();
void ForgetFinishedKernels();

// Adds the records that CUPTI has dropped since the last call to the captures' losses.
void CollectCuptiDrops();

}  // namespace planetrace::agent
