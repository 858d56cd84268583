#include "server/counters/gpu_counters.h"

#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <future>
#include <thread>

#include "absl/strings/str_cat.h"
#include "proto/base/status.h"
#include "proto/base/units.h"

namespace planetrace {
namespace {

// From NVML's manual, since CUDA's wheels have no nvml.h.
namespace nvml {

constexpr char kLibrary[] = "libnvidia-ml.so.1";
constexpr int kSuccess = 0;
constexpr int kDriverNotLoaded = 9;
constexpr int kFunctionNotFound = 13;
constexpr int kDieSensor = 0;
constexpr int kSmClock = 1;
constexpr int kMemoryClock = 2;
constexpr unsigned kTextBytes = 96;

using Device = void*;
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

// The other reasons for a low clock are idleness and a display.
constexpr std::pair<uint64_t, const char*> kThrottleReasons[] = {
    {0x2, "clock setting"}, {0x4, "power cap"},    {0x8, "hardware slowdown"},
    {0x10, "sync boost"},   {0x20, "temperature"}, {0x40, "hardware thermal limit"},
    {0x80, "power brake"}};

}  // namespace nvml

class GpuCollector final : public Collector {
 public:
  // An open NVML would keep an administrator from resetting a card.
  ~GpuCollector() override {
    if (is_open_) Call("nvmlShutdown");
  }

  absl::Status Open() {
    // Never closed: it may have threads.
    library_ = dlopen(nvml::kLibrary, RTLD_NOW | RTLD_LOCAL);
    if (library_ == nullptr) {
      return absl::NotFoundError(absl::StrCat("the daemon finds no ", nvml::kLibrary));
    }
    if (const int result = Call("nvmlInit_v2"); result != nvml::kSuccess) {
      const auto explain = Find<const char*(int)>("nvmlErrorString");
      return {result == nvml::kDriverNotLoaded ? absl::StatusCode::kNotFound
                                               : absl::StatusCode::kUnavailable,
              absl::StrCat("nvmlInit: ", explain != nullptr ? explain(result) : "it failed")};
    }
    is_open_ = true;
    unsigned count = 0;
    Call("nvmlDeviceGetCount_v2", &count);
    for (unsigned index = 0; index < count; ++index) {
      nvml::Device device = nullptr;
      char uuid[nvml::kTextBytes + 1] = "";
      if (Get("nvmlDeviceGetHandleByIndex_v2", index, &device) &&
          Get("nvmlDeviceGetUUID", device, uuid, nvml::kTextBytes)) {
        cards_.push_back({device, device, Card{index, uuid}});
      }
    }
    card_count_ = cards_.size();
    std::vector<nvml::Device> divided;
    for (size_t i = 0; i < card_count_; ++i) {
      const size_t before = cards_.size();
      AddMigInstances(cards_[i].device, count);
      if (cards_.size() > before) divided.push_back(cards_[i].device);
    }
    std::erase_if(cards_,
                  [&](const Source& one) { return std::ranges::count(divided, one.device) != 0; });
    return cards_.empty() ? absl::NotFoundError("NVML shows no GPU") : absl::OkStatus();
  }

  std::string Describe() const {
    char driver[nvml::kTextBytes + 1] = "unknown";
    Call("nvmlSystemGetDriverVersion", driver, nvml::kTextBytes);
    return absl::StrCat("NVML shows ", Plural(card_count_, "GPU"), ", driver ", driver);
  }

  std::vector<Readings> Collect(const std::vector<SampledProcess>& processes) override {
    const auto now = std::chrono::steady_clock::now();
    const bool is_survey = now >= next_survey_;
    if (is_survey) next_survey_ = now + std::chrono::seconds(1);
    std::vector<Readings> all;
    for (auto& [device, whole_card, card] : cards_) {
      if (is_survey) card.is_held = IsHeld(device, processes);
      all.push_back({.card = card, .values = Read(device, whole_card)});
    }
    return all;
  }

 private:
  struct Source {
    nvml::Device device;
    nvml::Device whole_card;  // The same, but for a MIG instance.
    Card card;
  };

  // A process under MIG sees an instance, with a UUID of its own, and never the card. The instances
  // take the card's place here, and are numbered after all the cards.
  void AddMigInstances(nvml::Device card, unsigned cards) {
    unsigned slots = 0;
    Call("nvmlDeviceGetMaxMigDeviceCount", card, &slots);
    for (unsigned slot = 0; slot < slots; ++slot) {
      nvml::Device instance = nullptr;
      char uuid[nvml::kTextBytes + 1] = "";
      if (Get("nvmlDeviceGetMigDeviceHandleByIndex", card, slot, &instance) &&
          Get("nvmlDeviceGetUUID", instance, uuid, nvml::kTextBytes)) {
        const auto index = static_cast<uint32_t>(cards + cards_.size() - card_count_);
        cards_.push_back({instance, card, Card{index, uuid}});
      }
    }
  }

  template <typename Function>
  Function* Find(const char* name) const {
    return reinterpret_cast<Function*>(dlsym(library_, name));
  }

  // The arguments must have exactly the types of the manual.
  template <typename... Arguments>
  int Call(const char* name, Arguments... arguments) const {
    const auto function = Find<int(Arguments...)>(name);
    return function == nullptr ? nvml::kFunctionNotFound : function(arguments...);
  }

  template <typename... Arguments>
  bool Get(const char* name, Arguments... arguments) const {
    return Call(name, arguments...) == nvml::kSuccess;
  }

  // Not _v3, whose entries had another size in the first drivers of release 535.
  bool IsHeld(nvml::Device device, const std::vector<SampledProcess>& processes) const {
    std::vector<nvml::ProcessV2> holders(1024);
    auto count = static_cast<unsigned>(holders.size());
    if (!Get("nvmlDeviceGetComputeRunningProcesses_v2", device, &count, holders.data())) {
      return false;
    }
    holders.resize(std::min<size_t>(count, holders.size()));
    return std::find_first_of(holders.begin(), holders.end(), processes.begin(), processes.end(),
                              [](const nvml::ProcessV2& holder, const SampledProcess& process) {
                                return process.pid != 0 && std::cmp_equal(holder.pid, process.pid);
                              }) != holders.end();
  }

  // An instance has memory of its own. Power, heat and clocks are those of the whole card.
  std::vector<Reading> Read(nvml::Device part, nvml::Device device) const {
    std::vector<Reading> values;
    const auto add = [&](const char* name, double value) { values.push_back({name, value}); };
    if (nvml::Utilization use{}; Get("nvmlDeviceGetUtilizationRates", part, &use)) {
      add("utilization (%)", use.gpu_percent);
      add("memory activity (%)", use.memory_percent);
    }
    if (nvml::Memory memory{}; Get("nvmlDeviceGetMemoryInfo", part, &memory)) {
      add("memory used (MiB)", static_cast<double>(memory.used >> 20));
    }
    unsigned number = 0;
    if (Get("nvmlDeviceGetPowerUsage", device, &number)) add("power (W)", number / 1000.0);
    if (Get("nvmlDeviceGetTemperature", device, nvml::kDieSensor, &number)) {
      add("temperature (C)", number);
    }
    if (Get("nvmlDeviceGetClockInfo", device, nvml::kSmClock, &number)) {
      add("SM clock (MHz)", number);
    }
    if (Get("nvmlDeviceGetClockInfo", device, nvml::kMemoryClock, &number)) {
      add("memory clock (MHz)", number);
    }
    // The second is the first's name before release 535.
    if (uint64_t reasons = 0; Get("nvmlDeviceGetCurrentClocksEventReasons", device, &reasons) ||
                              Get("nvmlDeviceGetCurrentClocksThrottleReasons", device, &reasons)) {
      for (const auto& [bit, reason] : nvml::kThrottleReasons) {
        values.push_back({.name = absl::StrCat("throttled by ", reason),
                          .value = (reasons & bit) != 0 ? 1.0 : 0.0,
                          .is_rare = true});
      }
    }
    return values;
  }

  void* library_ = nullptr;
  bool is_open_ = false;
  std::vector<Source> cards_;
  size_t card_count_ = 0;
  std::chrono::steady_clock::time_point next_survey_;
};

absl::StatusOr<std::string> OpenAndDescribeNvml() {
  GpuCollector collector;
  RETURN_IF_ERROR(collector.Open());
  return collector.Describe();
}

}  // namespace

std::unique_ptr<Collector> NewGpuCollector() {
  auto collector = std::make_unique<GpuCollector>();
  return collector->Open().ok() ? std::move(collector) : nullptr;
}

absl::StatusOr<std::string> DescribeNvml(absl::Duration patience) {
  constexpr int kMaxUnanswered = 4;
  static std::atomic<int> unanswered = 0;
  if (unanswered < kMaxUnanswered) {
    ++unanswered;
    std::packaged_task ask([] {
      absl::StatusOr<std::string> description = OpenAndDescribeNvml();
      --unanswered;
      return description;
    });
    auto answer = ask.get_future();
    std::thread(std::move(ask)).detach();
    if (answer.wait_for(absl::ToChronoMilliseconds(patience)) == std::future_status::ready) {
      return answer.get();
    }
  }
  return absl::DeadlineExceededError("NVML does not answer");
}

}  // namespace planetrace
