// The job's PyTorch, as far as its operator callbacks go: ATen/record_function.h without the
// header.
//
// That is a C++ interface, and its fields move between releases and with the string ABI. So no
// offset is taken from a version number: each is found in an object that the library itself has
// just built, and a library whose objects look different is unsupported.
#pragma once

#include <cstdint>
#include <cstring>

#include "tracer/agent/libraries.h"

#pragma GCC visibility push(hidden)

namespace planetrace::agent {

inline constexpr char kTorchLibrary[] = "libtorch_cpu.so";

struct RecordFunction;
struct Observation;

// Stands for the std::unique_ptr that a start callback returns. The empty destructor makes the
// compiler return it through memory, as it does that.
struct OwnedObservation {
  Observation* observation;
  ~OwnedObservation() {}
};

inline OwnedObservation ObserveNothing(const RecordFunction& /*function*/) { return {nullptr}; }

enum class RecordScope : uint8_t { kFunction = 0, kBackward = 1, kUser = 7 };

// As at::RecordFunctionCallback, which the library takes by value.
struct RecordFunctionCallback {
  OwnedObservation (*start)(const RecordFunction&);
  void (*end)(const RecordFunction&, Observation*);
  double sampling_probability = 1;
  bool scopes[10] = {true, true, true, true, true, true, true, true, true, true};
  bool needs_inputs = false;
  bool needs_outputs = false;
  bool needs_ids = false;
  char room_for_later_fields[27] = {};
};

struct Libtorch {
  uint64_t (*add_global_callback)(RecordFunctionCallback);
  void (*remove_callback)(uint64_t);
  const char* (*name)(const RecordFunction*);
  int64_t (*next_sequence_number)();

  // Offsets in at::RecordFunction.
  int thread_at, scope_at, sequence_at, inputs_at, forward_thread_at, is_async_at;
  // Offsets in c10::TensorImpl. `rank_at` is 0 if shapes cannot be read.
  int rank_at, dtype_at;
  const void* undefined_tensor;
};
extern Libtorch libtorch;

// Fills in `libtorch`. Returns what is wrong with the library, or null.
const char* ProbeLibtorch(void* library);
// Fills in only what concerns tensors. It calls nothing in the library.
void FindTensorFields(void* library);

}  // namespace planetrace::agent

#pragma GCC visibility pop
