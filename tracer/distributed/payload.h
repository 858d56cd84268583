// The size and element type of what a collective carries.
#pragma once

#include <cstdint>
#include <optional>

#pragma GCC visibility push(hidden)

namespace planetrace::agent {

struct Payload {
  std::optional<uint64_t> bytes;
  const char* type;  // As in "torch.float32". Null if unknown, or if the tensors differ in it.
};

// The C++ type of the argument that holds the tensors.
enum class TensorArgument : uint8_t { kNone, kTensor, kList, kListOfLists };

// Once, with libtorch_cpu.so. False if its tensors cannot be read, and payloads are then empty.
bool PrepareToReadPayloads(void* library);

// It runs none of PyTorch's code, which for a tensor subclass could be the job's.
Payload ReadPayload(TensorArgument form, const void* argument);

}  // namespace planetrace::agent

#pragma GCC visibility pop
