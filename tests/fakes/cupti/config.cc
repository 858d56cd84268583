#include "tests/fakes/cupti/config.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cinttypes>
#include <thread>

#include "tests/fakes/knobs.h"

namespace fakes::cupti {
namespace {

struct Release {
  const char* name;
  int number;
  uint32_t api_version;
};

// The real 12.1 reports 18, although cupti_version.h later gave 19 to 12.0.
constexpr Release kReleases[] = {
    {"12.1", 1201, 18},     {"12.2", 1202, 20},     {"12.3", 1203, 21},
    {"12.4", 1204, 22},     {"12.5", 1205, 23},     {"12.6", 1206, 24},
    {"12.8", 1208, 26},     {"12.9", 1209, 27},     {"13.0.0", 1300, 130000},
    {"13.0", 1300, 130001}, {"13.1", 1301, 130100}, {"13.1.1", 1301, 130101},
    {"13.2", 1302, 130200}, {"13.3", 1303, 130301}};

std::atomic<int64_t> clock_step_ns = 0;

const Release& ChooseRelease() {
  Dl_info self = {};
  dladdr(&clock_step_ns, &self);
  const bool is_12 = std::string_view(self.dli_fname).ends_with(".so.12");
  const std::string name = TextKnob("FAKE_CUPTI_VERSION", is_12 ? "12.8" : "13.0");
  for (const Release& release : kReleases) {
    if (name == release.name) return release;
  }
  Misuse("FAKE_CUPTI_VERSION names no release: " + name);
}

Fault ReadFault(const char* knob, int64_t default_value) {
  const std::vector<std::string> parts = Split(TextKnob(knob), ':');
  if (parts.empty()) return {};
  return {parts[0], parts.size() > 1 ? ToNumber(parts[1]) : 0,
          parts.size() > 2 ? ToNumber(parts[2]) : default_value};
}

uint64_t CountKnob(const char* name) { return static_cast<uint64_t>(NumberKnob(name)); }

Config ReadConfig() {
  Config config;
  const Release& release = ChooseRelease();
  config.release = release.number;
  config.api_version = release.api_version;
  config.fail = ReadFault("FAKE_CUPTI_FAIL", CUPTI_ERROR_UNKNOWN);
  config.hang = ReadFault("FAKE_CUPTI_HANG", 0);
  const std::string nested = TextKnob("FAKE_CUPTI_NESTED");
  if (nested == "own") config.nested = Config::Nested::kOwnId;
  if (nested == "hidden") config.nested = Config::Nested::kHidden;
  config.has_borrowed_graph_ids = TextKnob("FAKE_CUPTI_GRAPH_IDS") == "borrowed";
  config.lacks_contexts = NumberKnob("FAKE_CUPTI_NO_CONTEXTS") != 0;
  config.attach_ms = NumberKnob("FAKE_CUPTI_ATTACH_MS");
  config.late_ms = NumberKnob("FAKE_CUPTI_LATE_MS");
  config.reuse_names = NumberKnob("FAKE_CUPTI_REUSE_NAMES") != 0;
  config.held = NumberKnob("FAKE_CUPTI_HELD") != 0;
  config.foreign_buffer = NumberKnob("FAKE_CUPTI_FOREIGN_BUFFER") != 0;
  config.allow_early = NumberKnob("FAKE_CUPTI_ALLOW_EARLY") != 0;
  config.unknown_every = CountKnob("FAKE_CUPTI_UNKNOWN_EVERY");
  config.zero_time_every = CountKnob("FAKE_CUPTI_ZERO_TIME_EVERY");
  config.drop_every = CountKnob("FAKE_CUPTI_DROP_EVERY");
  config.fatal_after = CountKnob("FAKE_CUPTI_FATAL_AFTER");
  config.steal_after = CountKnob("FAKE_CUPTI_STEAL_AFTER");
  config.step_after = CountKnob("FAKE_CUPTI_STEP_AFTER");
  config.step_ms = NumberKnob("FAKE_CUPTI_STEP_MS", 1000);
  if (const std::string path = TextKnob("FAKE_CUPTI_REAL"); !path.empty()) {
    void* real = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (real == nullptr) Misuse(std::string("FAKE_CUPTI_REAL: ") + dlerror());
    config.real_next_record = reinterpret_cast<decltype(config.real_next_record)>(
        dlsym(real, "cuptiActivityGetNextRecord"));
  }
  if (const std::string path = TextKnob("FAKE_CUPTI_LOG"); !path.empty()) {
    config.log_fd = open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0644);
  }
  return config;
}

[[gnu::constructor]] void LogLoading() { Log("loaded"); }

}  // namespace

const Config& GetConfig() {
  static const auto* const config = new Config(ReadConfig());
  return *config;
}

void Log(const char* what, int64_t argument) {
  const int fd = GetConfig().log_fd;
  if (fd >= 0) dprintf(fd, "%d %d %s %" PRId64 "\n", getpid(), gettid(), what, argument);
}

uint64_t Reported(uint64_t time_ns) { return time_ns + static_cast<uint64_t>(clock_step_ns); }

void StepClock() { clock_step_ns = GetConfig().step_ms * 1'000'000; }

void SleepMs(int64_t ms) { std::this_thread::sleep_for(std::chrono::milliseconds(ms)); }

void Hang() {
  for (;;) pause();
}

}  // namespace fakes::cupti
