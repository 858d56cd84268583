// Turns PyTorch's operator callbacks into scopes and links.
#pragma once

#include "tracer/torch/libtorch.h"

namespace planetrace::agent {

// PyTorch may call these at any time after they were added, even once they have been removed.
OwnedObservation OnOperatorStart(const RecordFunction& function);
void OnOperatorEnd(const RecordFunction& function, Observation* observation);

// After each start, the operators that were open before it are passed over.
void StartRecordingOperators();
void StopRecordingOperators();
void SetRecordingShapes(bool records);

}  // namespace planetrace::agent
