// libFuzzer's entry point. FUZZ_TARGET names the target.
#include "proto/base/contract.h"
#include "tests/fuzz/targets.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const auto target = planetrace::FuzzTargets().at(planetrace::Environment("FUZZ_TARGET"));
  target({reinterpret_cast<const char*>(data), size});
  return 0;
}
