// The stand-in libnvidia-ml. Its types follow NVML's manual, since not every toolkit has nvml.h.

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstdio>
#include <fstream>

#include "tests/fakes/cuda/cards.h"

namespace fakes {
namespace {

enum Result : int {
  kSuccess = 0,
  kUninitialized = 1,
  kInvalidArgument = 2,
  kNotSupported = 3,
  kNotFound = 6,
  kInsufficientSize = 7,
  kDriverNotLoaded = 9,
};

std::atomic<int> init_count = 0;
// A device handle points to one of these: a card, or past kMaxCards an instance of one.
constexpr unsigned kMaxCards = 256;
char cards[kMaxCards * (1 + kMigInstances)];

unsigned Index(const char* device) { return static_cast<unsigned>(device - cards) % kMaxCards; }
int Instance(const char* device) { return static_cast<int>((device - cards) / kMaxCards) - 1; }

bool Unsupported(const char* function) {
  while (std::string(TextKnob("FAKE_NVML_HANG")) == function) pause();
  const std::vector<std::string> names = Split(TextKnob("FAKE_NVML_UNSUPPORTED"), ',');
  return std::count(names.begin(), names.end(), function) != 0;
}

Result Check(const char* function, const char* device = cards) {
  if (init_count == 0) return kUninitialized;
  if (device < cards || device >= std::end(cards) ||
      Index(device) >= static_cast<unsigned>(std::max(CardCount(), 1))) {
    return kInvalidArgument;
  }
  const std::string_view name = function;
  const bool is_for_instances = name == "nvmlDeviceGetUUID" || name == "nvmlDeviceGetMemoryInfo" ||
                                name == "nvmlDeviceGetComputeRunningProcesses_v2";
  if (Instance(device) >= 0 && !is_for_instances) return kInvalidArgument;
  if (UsesMig() && name == "nvmlDeviceGetUtilizationRates") return kNotSupported;
  return Unsupported(function) ? kNotSupported : kSuccess;
}

Result CopyText(const std::string& text, char* out, unsigned size) {
  if (text.size() >= size) return kInsufficientSize;
  std::snprintf(out, size, "%s", text.c_str());
  return kSuccess;
}

}  // namespace

struct Utilization {
  unsigned gpu_percent;
  unsigned memory_percent;
};

struct Memory {
  uint64_t total;
  uint64_t free;
  uint64_t used;
};

struct ProcessV2 {
  unsigned pid;
  uint64_t used_bytes;
  unsigned gpu_instance;
  unsigned compute_instance;
};

extern "C" {

int nvmlInit_v2() {
  if (Unsupported(__func__)) return kDriverNotLoaded;
  ++init_count;
  return kSuccess;
}

int nvmlShutdown() {
  if (init_count == 0) return kUninitialized;
  --init_count;
  return kSuccess;
}

const char* nvmlErrorString(int result) {
  switch (result) {
    case kSuccess:
      return "Success";
    case kUninitialized:
      return "Uninitialized";
    case kInvalidArgument:
      return "Invalid Argument";
    case kNotSupported:
      return "Not Supported";
    case kInsufficientSize:
      return "Insufficient Size";
    case kDriverNotLoaded:
      return "Driver Not Loaded";
    default:
      return "Unknown Error";
  }
}

int nvmlSystemGetDriverVersion(char* version, unsigned size) {
  if (const Result error = Check(__func__)) return error;
  return CopyText("580.65.06", version, size);
}

int nvmlDeviceGetCount_v2(unsigned* count) {
  if (const Result error = Check(__func__)) return error;
  *count = static_cast<unsigned>(CardCount());
  return kSuccess;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, const char** device) {
  if (const Result error = Check(__func__)) return error;
  if (index >= static_cast<unsigned>(CardCount())) return kInvalidArgument;
  *device = cards + index;
  return kSuccess;
}

int nvmlDeviceGetMaxMigDeviceCount(const char* device, unsigned* count) {
  if (const Result error = Check(__func__, device)) return error;
  *count = 7;
  return kSuccess;
}

int nvmlDeviceGetMigDeviceHandleByIndex(const char* device, unsigned slot, const char** instance) {
  if (const Result error = Check(__func__, device)) return error;
  if (!UsesMig() || slot >= kMigInstances) return kNotFound;
  *instance = device + size_t{kMaxCards} * (1 + slot);
  return kSuccess;
}

int nvmlDeviceGetUUID(const char* device, char* uuid, unsigned size) {
  if (const Result error = Check(__func__, device)) return error;
  const auto card = static_cast<int>(Index(device));
  const int instance = Instance(device);
  std::string text = instance < 0 ? "GPU" : "MIG";
  int position = 0;
  for (const uint8_t byte : instance < 0 ? CardUuid(card) : InstanceUuid(card, instance)) {
    if (position == 0 || (position >= 4 && position <= 10 && position % 2 == 0)) text += '-';
    text += "0123456789abcdef"[byte >> 4];
    text += "0123456789abcdef"[byte & 15];
    ++position;
  }
  return CopyText(text, uuid, size);
}

int nvmlDeviceGetName(const char* device, char* name, unsigned size) {
  if (const Result error = Check(__func__, device)) return error;
  return CopyText(kCardName, name, size);
}

int nvmlDeviceGetUtilizationRates(const char* device, Utilization* utilization) {
  if (const Result error = Check(__func__, device)) return error;
  *utilization = {80 + Index(device), 40 + Index(device)};
  return kSuccess;
}

int nvmlDeviceGetMemoryInfo(const char* device, Memory* memory) {
  if (const Result error = Check(__func__, device)) return error;
  const uint64_t used = Instance(device) < 0
                            ? uint64_t{1 + Index(device)} << 30
                            : static_cast<uint64_t>(1 + Instance(device)) * (100 << 20);
  *memory = {kCardMemoryBytes, kCardMemoryBytes - used, used};
  return kSuccess;
}

int nvmlDeviceGetPowerUsage(const char* device, unsigned* milliwatts) {
  if (const Result error = Check(__func__, device)) return error;
  *milliwatts = (300 + Index(device)) * 1000;
  return kSuccess;
}

int nvmlDeviceGetTemperature(const char* device, int sensor, unsigned* celsius) {
  if (const Result error = Check(__func__, device)) return error;
  if (sensor != 0) return kInvalidArgument;
  *celsius = 60 + Index(device);
  return kSuccess;
}

int nvmlDeviceGetClockInfo(const char* device, unsigned clock, unsigned* megahertz) {
  constexpr unsigned kMegahertz[] = {1980, 1980, 2619, 1755};  // Graphics, SM, memory, video.
  if (const Result error = Check(__func__, device)) return error;
  if (clock >= std::size(kMegahertz)) return kInvalidArgument;
  *megahertz = kMegahertz[clock];
  return kSuccess;
}

int nvmlDeviceGetCurrentClocksThrottleReasons(const char* device, uint64_t* reasons) {
  if (const Result error = Check(__func__, device)) return error;
  *reasons = static_cast<uint64_t>(NumberKnob("FAKE_NVML_THROTTLE"));
  return kSuccess;
}

int nvmlDeviceGetComputeRunningProcesses_v2(const char* device, unsigned* count,
                                            ProcessV2* processes) {
  if (const Result error = Check(__func__, device)) return error;
  const unsigned room = *count;
  *count = 0;
  std::ifstream listed(TextKnob("FAKE_NVML_PROCESSES"));
  for (unsigned card = 0, pid = 0; listed >> card >> pid;) {
    if (card == Index(device) && ++*count <= room) *processes++ = {pid, 1 << 30, ~0U, ~0U};
  }
  return *count > room ? kInsufficientSize : kSuccess;
}

}  // extern "C"

}  // namespace fakes
