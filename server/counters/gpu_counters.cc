#include "server/counters/gpu_counters.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <thread>

#include "absl/strings/str_cat.h"
#include "proto/base/status.h"
#include "proto/base/units.h"
#include "proto/xplane/faults.h"
#include "server/counters/gpu_activity.h"
#include "server/counters/gpu_faults.h"
#include "server/counters/nvml.h"

namespace planetrace {
namespace {

constexpr int kDieSensor = 0;
constexpr int kSmClock = 1;
constexpr int kMemoryClock = 2;

struct NvmlUtilization {
  unsigned gpu_percent;
  unsigned memory_percent;
};
struct NvmlMemory {
  uint64_t total;
  uint64_t free;
  uint64_t used;
};
struct NvmlProcessV2 {
  unsigned pid;
  uint64_t used_bytes;
  unsigned gpu_instance;
  unsigned compute_instance;
};

// The other reasons for a low clock are idleness and a display.
constexpr std::pair<uint64_t, absl::string_view> kThrottleReasons[] = {
    {0x2, fault::kClockSetting}, {0x4, fault::kPowerCap},     {0x8, fault::kHardwareSlowdown},
    {0x10, fault::kSyncBoost},   {0x20, fault::kTemperature}, {0x40, fault::kHardwareThermalLimit},
    {0x80, fault::kPowerBrake}};

class GpuCollector final : public Collector {
 public:
  explicit GpuCollector(std::unique_ptr<nvml::Library> library)
      : nvml_(std::move(library)), xids_(*nvml_) {
    unsigned next_index = nvml_->count();
    for (const nvml::Gpu& gpu : nvml_->gpus()) {
      std::vector<Part>& parts = cards_.emplace_back(WholeCard{gpu}).parts;
      if (gpu.device == nullptr) continue;
      std::vector<nvml::Gpu> instances = MigInstancesOf(gpu, next_index);
      if (instances.empty()) instances = {gpu};
      for (const auto& [device, card] : instances) {
        parts.push_back({device, card, std::make_unique<GpuActivity>(*nvml_, gpu.device, device)});
      }
    }
  }

  std::vector<Readings> Collect(const std::vector<SampledProcess>& processes) override {
    const auto now = std::chrono::steady_clock::now();
    const bool is_survey = now >= next_survey_;
    if (is_survey) next_survey_ = now + std::chrono::seconds(1);
    std::vector<Readings> all;
    Readings host;
    for (auto& [gpu, parts] : cards_) {
      const std::vector<Reading> shared = ReadWholeCard(gpu, host.faults);
      for (Part& part : parts) {
        if (is_survey) part.card.holders = HoldersOf(part.device, processes);
        part.card.is_held = !part.card.holders.empty();
        AddPart(part, all.emplace_back(Readings{.card = part.card, .values = shared}).values);
      }
    }
    xids_.Read(host.faults);
    all.push_back(std::move(host));
    return all;
  }

 private:
  // What a process can use: a card, or an instance of one under MIG.
  struct Part {
    nvml::Device device;
    Card card;
    std::unique_ptr<GpuActivity> activity;
  };
  struct WholeCard {
    nvml::Gpu gpu;
    std::vector<Part> parts;
  };

  // A process under MIG sees an instance, with a UUID of its own, and never the card. The instances
  // take the card's place here, and are numbered after all the cards.
  std::vector<nvml::Gpu> MigInstancesOf(const nvml::Gpu& gpu, unsigned& next_index) const {
    std::vector<nvml::Gpu> instances;
    unsigned slots = 0;
    nvml_->Call("nvmlDeviceGetMaxMigDeviceCount", gpu.device, &slots);
    for (unsigned slot = 0; slot < slots; ++slot) {
      nvml::Device instance = nullptr;
      char uuid[nvml::kTextBytes + 1] = "";
      if (nvml_->Get("nvmlDeviceGetMigDeviceHandleByIndex", gpu.device, slot, &instance) &&
          nvml_->Get("nvmlDeviceGetUUID", instance, uuid, nvml::kTextBytes)) {
        instances.push_back(
            {instance, {.index = next_index++, .uuid = uuid, .pci_address = gpu.card.pci_address}});
      }
    }
    return instances;
  }

  // Not _v3, whose entries had another size in the first drivers of release 535.
  std::vector<uint32_t> HoldersOf(nvml::Device device,
                                  const std::vector<SampledProcess>& processes) const {
    std::vector<NvmlProcessV2> holders(1024);
    auto count = static_cast<unsigned>(holders.size());
    if (!nvml_->Get("nvmlDeviceGetComputeRunningProcesses_v2", device, &count, holders.data())) {
      return {};
    }
    holders.resize(std::min<size_t>(count, holders.size()));
    std::vector<uint32_t> ids;
    for (const SampledProcess& process : processes) {
      const auto is_it = [&](const NvmlProcessV2& one) {
        return std::cmp_equal(one.pid, process.pid);
      };
      if (process.pid != 0 && std::ranges::any_of(holders, is_it)) ids.push_back(process.id);
    }
    return ids;
  }

  void AddPart(Part& part, std::vector<Reading>& values) const {
    if (NvmlUtilization use{}; nvml_->Get("nvmlDeviceGetUtilizationRates", part.device, &use)) {
      values.push_back({"utilization (%)", static_cast<double>(use.gpu_percent)});
      values.push_back({"memory activity (%)", static_cast<double>(use.memory_percent)});
    }
    if (NvmlMemory memory{}; nvml_->Get("nvmlDeviceGetMemoryInfo", part.device, &memory)) {
      values.push_back({"memory used (MiB)", static_cast<double>(memory.used >> 20)});
    }
    part.activity->Read(values);
  }

  // Power, heat and clocks, which the instances of a card share.
  std::vector<Reading> ReadWholeCard(const nvml::Gpu& gpu,
                                     std::vector<FaultReading>& faults) const {
    const auto add_condition = [&](absl::string_view name, absl::string_view reason, bool holds) {
      faults.push_back({.name = name,
                        .form = FaultReading::Form::kCondition,
                        .value = holds ? 1U : 0U,
                        .reason = reason,
                        .card = gpu.card});
    };
    const nvml::Device device = gpu.device;
    unsigned number = 0;
    const int result = device == nullptr
                           ? nvml::kGpuIsLost
                           : nvml_->Call("nvmlDeviceGetTemperature", device, kDieSensor, &number);
    add_condition(fault::kGpuLost, "", result == nvml::kGpuIsLost);
    if (result == nvml::kGpuIsLost) return {};

    std::vector<Reading> values;
    const auto add = [&](const char* name, double value) { values.push_back({name, value}); };
    if (result == nvml::kSuccess) add("temperature (C)", number);
    if (nvml_->Get("nvmlDeviceGetPowerUsage", device, &number)) add("power (W)", number / 1000.0);
    if (nvml_->Get("nvmlDeviceGetClockInfo", device, kSmClock, &number)) {
      add("SM clock (MHz)", number);
    }
    if (nvml_->Get("nvmlDeviceGetClockInfo", device, kMemoryClock, &number)) {
      add("memory clock (MHz)", number);
    }
    // The second is the first's name before release 535.
    if (uint64_t reasons = 0;
        nvml_->Get("nvmlDeviceGetCurrentClocksEventReasons", device, &reasons) ||
        nvml_->Get("nvmlDeviceGetCurrentClocksThrottleReasons", device, &reasons)) {
      for (const auto& [bit, reason] : kThrottleReasons) {
        const bool holds = (reasons & bit) != 0;
        values.push_back({.name = absl::StrCat("throttled by ", reason),
                          .value = holds ? 1.0 : 0.0,
                          .is_rare = true});
        add_condition(fault::kGpuThrottled, reason, holds);
      }
    }
    return values;
  }

  const std::unique_ptr<nvml::Library> nvml_;  // First, since the rest use it until they end.
  const XidListener xids_;
  std::vector<WholeCard> cards_;
  std::chrono::steady_clock::time_point next_survey_;
};

absl::StatusOr<std::string> OpenAndDescribeNvml() {
  ASSIGN_OR_RETURN(const std::unique_ptr<nvml::Library> library, nvml::Library::Open());
  char driver[nvml::kTextBytes + 1] = "unknown";
  library->Call("nvmlSystemGetDriverVersion", driver, nvml::kTextBytes);
  return absl::StrCat("NVML shows ", Plural(library->gpus().size(), "GPU"), ", driver ", driver);
}

}  // namespace

std::unique_ptr<Collector> NewGpuCollector() {
  absl::StatusOr<std::unique_ptr<nvml::Library>> library = nvml::Library::Open();
  if (!library.ok()) return nullptr;
  return std::make_unique<GpuCollector>(*std::move(library));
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
