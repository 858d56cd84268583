#pragma once

#include "absl/status/statusor.h"
#include "proto/chunk.pb.h"
#include "proto/xplane/stack_table.h"

namespace planetrace {

void EncodeStackTable(const StackTable& table, v1::EncodedChunk::Stacks& encoded);
// Every index of the result is in range, and no stack is its own caller.
absl::StatusOr<StackTable> DecodeStackTable(const v1::EncodedChunk::Stacks& encoded);

}  // namespace planetrace
