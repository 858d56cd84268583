// Turns PyTorch's operator callbacks into scopes, links and steps.
#pragma once

#include "tracer/torch/libtorch.h"

namespace planetrace::agent {

// PyTorch may call these at any time after they were added, even once they have been removed.
OwnedObservation OnOperatorStart(const RecordFunction& function);
void OnOperatorEnd(const RecordFunction& function, Observation* observation);

// Each start begins a new run, in which the operators that were open before are passed over.
void StartRecordingOperators();
void StopRecordingOperators();
void SetRecordingShapes(bool records);

}  // namespace planetrace::agent
