// The stand-in CUPTI's knobs (see ../README.md), its clock and its log.

#ifndef TESTS_FAKES_CUPTI_CONFIG_H_
#define TESTS_FAKES_CUPTI_CONFIG_H_

#include <cupti.h>

#include <cstdint>
#include <string>

namespace fakes::cupti {

// FUNCTION[:NTH[:VALUE]]. An NTH of 0 means every use.
struct Fault {
  std::string function;
  int64_t nth = 0;
  int64_t value = 0;
};

struct Config {
  enum class Nested { kSharedId, kOwnId, kHidden };

  int release = 0;  // 1208 is 12.8.
  uint32_t api_version = 0;
  Fault fail;
  Fault hang;
  Nested nested = Nested::kSharedId;
  int64_t attach_ms = 0;
  int64_t late_ms = 0;
  bool reuse_names = false;
  bool has_borrowed_graph_ids = false;
  bool lacks_contexts = false;
  bool held = false;
  bool foreign_buffer = false;
  bool allow_early = false;
  // These count kernels launched while CONCURRENT_KERNEL is enabled; 0 is never.
  uint64_t unknown_every = 0;
  uint64_t zero_time_every = 0;
  uint64_t drop_every = 0;
  uint64_t fatal_after = 0;
  uint64_t steal_after = 0;
  uint64_t step_after = 0;
  int64_t step_ms = 0;
  decltype(&cuptiActivityGetNextRecord) real_next_record = nullptr;
  int log_fd = -1;
};

const Config& GetConfig();

// Appends "PID TID WHAT ARGUMENT" to FAKE_CUPTI_LOG.
void Log(const char* what, int64_t argument = 0);

// A time of the driver's as CUPTI reports it: the same until StepClock().
uint64_t Reported(uint64_t time_ns);
void StepClock();

void SleepMs(int64_t ms);
[[noreturn]] void Hang();

}  // namespace fakes::cupti

#endif  // TESTS_FAKES_CUPTI_CONFIG_H_
