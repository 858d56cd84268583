// Somebody else's NCCL profiler plugin, with interface v4 alone. It says on stderr when it is used.

#include <cstdint>
#include <cstdio>

namespace {

int Initialize(void** /*context*/, int* /*mask*/, const char* /*name*/, uint64_t id, int /*nodes*/,
               int /*ranks*/, int /*rank*/, void* /*logger*/) {
  std::fprintf(stderr, "the other plugin has communicator %d\n", static_cast<int>(id));
  return 0;
}

}  // namespace

// It asks for no events and keeps no context, so the rest is never called.
struct OtherPlugin {
  const char* name = "other";
  decltype(Initialize)* init = Initialize;
  void* rest[4] = {};
};

extern "C" {
constinit OtherPlugin ncclProfiler_v4;
}
