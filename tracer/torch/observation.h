#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>

#include "planetrace/planetrace.h"

#pragma GCC visibility push(hidden)

namespace planetrace::agent {

// The memory of a thread's ended observations, which its next ones take. The heap would cost about
// as much as all the rest of an operator's record.
struct SpareObservations {
  struct Block {
    Block* next;
  };

  Block* first;
  uint32_t room;  // For how many more. It is 0 on a thread that would not free them when it ends.
};
extern __thread SpareObservations spare_observations __attribute__((tls_model("initial-exec")));

// Lets the calling thread keep spare observations until it ends.
void KeepSpareObservations();

// What the agent remembers of one operator. PyTorch keeps it from the operator's start to its end,
// and then deletes it as an at::ObserverContext, which has a virtual destructor and nothing else.
// That may happen on another thread.
struct Observation {
  enum class Kind : uint8_t {
    kScope,
    kForward,  // A scope that may make an autograd node, which the backward pass links to.
    kRange,    // An asynchronous operator, which may end on any thread.
  };

  static void* operator new(size_t size) noexcept {
    SpareObservations::Block* const block = spare_observations.first;
    if (block == nullptr) return malloc(size);
    spare_observations.first = block->next;
    ++spare_observations.room;
    return block;
  }
  static void operator delete(void* memory) {
    if (spare_observations.room == 0) return free(memory);
    --spare_observations.room;
    auto* const block = static_cast<SpareObservations::Block*>(memory);
    block->next = spare_observations.first;
    spare_observations.first = block;
  }
  virtual ~Observation() = default;

  planetrace_handle handle = 0;
  uint32_t start = 0;
  uint32_t scope_number = 0;  // See OperatorThread in operators.cc.
  Kind kind = Kind::kScope;
};

}  // namespace planetrace::agent

#pragma GCC visibility pop
