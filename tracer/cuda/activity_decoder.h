#pragma once

#include <cstddef>
#include <cstdint>

namespace planetrace::agent {

// Copies a completed CUPTI buffer into the capture, names included: their pointers do not last.
void DecodeActivityBuffer(uint8_t* buffer, size_t size);

// A forced flush returns work that has not begun. Any other work without times is a loss.
void ExpectUntimedWork();

// Records CUPTI's clock beside the capture's, so that the daemon can convert and can see a step.
void WriteClockPair(uint16_t flags = 0);

// What the decoder has met since BeginDecoding.
void BeginDecoding();
bool SawFinishedKernel();
bool SawGraphNode();

// Adds the records that CUPTI has dropped since the last call to the capture's losses.
void CollectCuptiDrops();

}  // namespace planetrace::agent
