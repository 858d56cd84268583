// The stand-in libnvidia-ml. Its types follow NVML's manual, since not every toolkit has nvml.h.

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <fstream>
#include <sstream>
#include <string>
#include <vector>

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
  kTimeout = 10,
  kGpuIsLost = 15,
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

// A line of the file FAKE_NVML_FAULTS: a word, a card, and some numbers.
struct Planted {
  unsigned card = 0;
  std::vector<uint64_t> numbers;
};

std::vector<Planted> AllPlanted(const std::string& kind) {
  std::vector<Planted> all;
  std::ifstream file(TextKnob("FAKE_NVML_FAULTS"));
  for (std::string line; std::getline(file, line) && !file.eof();) {
    std::istringstream words(line);
    std::string word;
    Planted planted;
    if (!(words >> word >> planted.card) || word != kind) continue;
    for (uint64_t number = 0; words >> number;) planted.numbers.push_back(number);
    all.push_back(planted);
  }
  return all;
}

// The value that the last such line gives, after the numbers of `key`.
uint64_t PlantedValue(const std::string& kind, unsigned card, const std::vector<uint64_t>& key,
                      uint64_t value) {
  for (const auto& [planted_card, numbers] : AllPlanted(kind)) {
    if (planted_card == card && numbers.size() == key.size() + 1 &&
        std::equal(key.begin(), key.end(), numbers.begin())) {
      value = numbers.back();
    }
  }
  return value;
}

constexpr unsigned kNvlinks = 4;

Result Check(const char* function, const char* device = cards) {
  if (init_count == 0) return kUninitialized;
  if (device < cards || device >= std::end(cards) ||
      Index(device) >= static_cast<unsigned>(std::max(CardCount(), 1))) {
    return kInvalidArgument;
  }
  const std::string_view name = function;
  if (name.starts_with("nvmlDevice") && name != "nvmlDeviceGetCount_v2" &&
      name != "nvmlDeviceGetHandleByIndex_v2" && PlantedValue("lost", Index(device), {}, 0) != 0) {
    return kGpuIsLost;
  }
  const bool is_for_instances = name == "nvmlDeviceGetGpuInstanceId" ||
                                name == "nvmlDeviceGetUUID" || name == "nvmlDeviceGetMemoryInfo" ||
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

struct PciInfo {
  char legacy_bus_id[16];
  unsigned domain, bus, device, device_id, subsystem_id;
  char bus_id[32];
};

struct EventSet {
  std::vector<unsigned> cards;
  size_t next = 0;  // Among the planted Xid errors.
};

struct Event {
  const char* device;
  uint64_t type;
  uint64_t data;
  unsigned gpu_instance, compute_instance;
};

struct FieldValue {
  unsigned id, scope;
  int64_t timestamp_us, latency_us;
  int type, result;
  uint64_t value;
};

struct GpmSupport {
  unsigned version, is_supported;
};

struct GpmSample {
  unsigned card = 0;
  std::chrono::steady_clock::time_point time;
};

struct GpmQuery {
  unsigned version, count;
  const GpmSample* earlier;
  const GpmSample* later;
  struct {
    unsigned id;
    int result;
    double value;
    const char* names[3];
  } metrics[210];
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
  *reasons = PlantedValue("throttle", Index(device), {},
                          static_cast<uint64_t>(NumberKnob("FAKE_NVML_THROTTLE")));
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

int nvmlDeviceGetPciInfo_v3(const char* device, PciInfo* pci) {
  if (const Result error = Check(__func__, device)) return error;
  *pci = {};
  pci->bus = 0x1a + Index(device);
  return kSuccess;
}

int nvmlEventSetCreate(EventSet** set) {
  if (const Result error = Check(__func__)) return error;
  *set = new EventSet{{}, AllPlanted("xid").size()};
  return kSuccess;
}

int nvmlEventSetFree(EventSet* set) {
  delete set;
  return kSuccess;
}

int nvmlDeviceRegisterEvents(const char* device, uint64_t types, EventSet* set) {
  if (const Result error = Check(__func__, device)) return error;
  if ((types & 0x8) != 0) set->cards.push_back(Index(device));
  return kSuccess;
}

int nvmlEventSetWait_v2(EventSet* set, Event* event, unsigned /*timeout_ms*/) {
  if (const Result error = Check(__func__)) return error;
  for (const std::vector<Planted> xids = AllPlanted("xid"); set->next < xids.size();) {
    const Planted& xid = xids[set->next++];
    if (std::count(set->cards.begin(), set->cards.end(), xid.card) == 0) continue;
    *event = {cards + xid.card, 0x8, xid.numbers.at(0), ~0U, ~0U};
    return kSuccess;
  }
  return kTimeout;
}

int nvmlDeviceGetNvLinkState(const char* device, unsigned link, int* state) {
  if (const Result error = Check(__func__, device)) return error;
  if (link >= kNvlinks) return kInvalidArgument;
  *state = static_cast<int>(PlantedValue("link", Index(device), {link}, 1));
  return kSuccess;
}

// It has Hopper's counters of ECC and NVLink errors.
int nvmlDeviceGetFieldValues(const char* device, int count, FieldValue* values) {
  if (const Result error = Check(__func__, device)) return error;
  for (FieldValue* value = values; value < values + count; ++value) {
    const bool exists = value->id == 3 || value->id == 4 || (value->id >= 161 && value->id <= 163);
    value->result = exists ? kSuccess : kNotSupported;
    value->type = 3;  // An unsigned long long.
    value->value = PlantedValue("field", Index(device), {value->id, value->scope}, 0);
  }
  return kSuccess;
}

int nvmlDeviceGetGpuInstanceId(const char* instance, unsigned* id) {
  if (const Result error = Check(__func__, instance)) return error;
  if (Instance(instance) < 0) return kNotSupported;
  *id = 1 + static_cast<unsigned>(Instance(instance));
  return kSuccess;
}

int nvmlGpmQueryDeviceSupport(const char* device, GpmSupport* support) {
  if (const Result error = Check(__func__, device)) return error;
  if (support->version != 1) return kInvalidArgument;
  support->is_supported = static_cast<unsigned>(NumberKnob("FAKE_NVML_GPM"));
  return kSuccess;
}

int nvmlGpmSampleAlloc(GpmSample** sample) {
  *sample = new GpmSample;
  return kSuccess;
}

int nvmlGpmSampleFree(GpmSample* sample) {
  delete sample;
  return kSuccess;
}

int nvmlGpmMigSampleGet(const char* device, unsigned instance_id, GpmSample* sample) {
  if (const Result error = Check(__func__, device)) return error;
  if (UsesMig() != (instance_id != 0)) return kNotSupported;
  *sample = {Index(device), std::chrono::steady_clock::now()};
  return kSuccess;
}

int nvmlGpmSampleGet(const char* device, GpmSample* sample) {
  return nvmlGpmMigSampleGet(device, 0, sample);
}

// It refuses samples that are as close as the manual warns against, or in the wrong order.
int nvmlGpmMetricsGet(GpmQuery* query) {
  if (query->version != 1 ||
      query->later->time - query->earlier->time <= std::chrono::milliseconds(100)) {
    return kInvalidArgument;
  }
  for (unsigned index = 0; index < query->count; ++index) {
    auto& metric = query->metrics[index];
    metric.result = kSuccess;
    metric.value = 5.0 * metric.id + query->later->card;
  }
  return kSuccess;
}

}  // extern "C"

}  // namespace fakes
