#include "server/counters/gpu_faults.h"

#include "absl/strings/str_cat.h"
#include "proto/xplane/faults.h"

namespace planetrace {
namespace {

constexpr uint64_t kXidEventType = 0x8;
// The rest of a flood waits for the next round.
constexpr int kMaxXidsPerRound = 1024;
constexpr unsigned kMaxNvlinks = 18;

struct NvmlEvent {
  nvml::Device device;
  uint64_t type;
  uint64_t xid;
  unsigned gpu_instance;
  unsigned compute_instance;
};

struct FieldValue {
  unsigned id;
  unsigned link;
  int64_t timestamp_us;
  int64_t latency_us;
  int type;
  int result;
  uint64_t bits;  // A union, by `type`.
};
constexpr int kUnsignedIntField = 1;

struct ErrorField {
  unsigned id;
  absl::string_view reason;
};
// The volatile totals, which count from when the driver was loaded.
constexpr ErrorField kEccFields[] = {{3, fault::kCorrected}, {4, fault::kUncorrected}};
// Links up to Hopper's have the first three, and later ones the rest.
constexpr ErrorField kNvlinkFields[] = {{161, "replay"},    {162, "recovery"},
                                        {163, "CRC"},       {208, "bad packet"},
                                        {211, "integrity"}, {215, "retraining"}};

class GpuErrorCollector final : public Collector {
 public:
  explicit GpuErrorCollector(std::unique_ptr<nvml::Library> library) : nvml_(std::move(library)) {
    for (const nvml::Gpu& gpu : nvml_->gpus()) {
      if (gpu.device == nullptr) continue;
      Watched& watched = cards_.emplace_back(Watched{gpu});
      for (const ErrorField& field : kEccFields) watched.counters.push_back({field, std::nullopt});
      for (unsigned link = 0; link < kMaxNvlinks; ++link) {
        if (!IsLinkActive(gpu.device, link).has_value()) continue;
        watched.links.push_back(link);
        for (const ErrorField& field : kNvlinkFields) watched.counters.push_back({field, link});
      }
    }
  }

  std::vector<Readings> Collect(const std::vector<SampledProcess>& /*processes*/) override {
    Readings host;
    for (Watched& watched : cards_) {
      AddCounters(watched, host.faults);
      for (const unsigned link : watched.links) {
        const std::optional<bool> is_active = IsLinkActive(watched.gpu.device, link);
        if (!is_active.has_value()) continue;
        host.faults.push_back({.name = fault::kNvlinkDown,
                               .form = FaultReading::Form::kOutage,
                               .value = *is_active ? 0U : 1U,
                               .source = absl::StrCat("link ", link),
                               .card = watched.gpu.card});
      }
    }
    return {std::move(host)};
  }

 private:
  struct Counter {
    ErrorField field;
    std::optional<unsigned> link;
  };
  struct Watched {
    nvml::Gpu gpu;
    std::vector<unsigned> links;
    std::vector<Counter> counters;
  };

  std::optional<bool> IsLinkActive(nvml::Device device, unsigned link) const {
    int state = 0;
    if (!nvml_->Get("nvmlDeviceGetNvLinkState", device, link, &state)) return std::nullopt;
    return state != 0;
  }

  // A counter that the card turns out not to have is not asked for again.
  void AddCounters(Watched& watched, std::vector<FaultReading>& faults) const {
    std::vector<FieldValue> values;
    values.reserve(watched.counters.size());
    for (const Counter& counter : watched.counters) {
      values.push_back({.id = counter.field.id, .link = counter.link.value_or(0)});
    }
    if (values.empty() || !nvml_->Get("nvmlDeviceGetFieldValues", watched.gpu.device,
                                      static_cast<int>(values.size()), values.data())) {
      return;
    }
    std::vector<Counter> kept;
    for (size_t index = 0; index < values.size(); ++index) {
      const FieldValue& value = values[index];
      const Counter& counter = watched.counters[index];
      if (value.result == nvml::kNotSupported || value.result == nvml::kInvalidArgument) continue;
      kept.push_back(counter);
      if (value.result != nvml::kSuccess) continue;
      faults.push_back({.name = counter.link ? fault::kNvlinkError : fault::kEccError,
                        .form = FaultReading::Form::kErrorTotal,
                        .value = value.type == kUnsignedIntField ? static_cast<uint32_t>(value.bits)
                                                                 : value.bits,
                        .source = counter.link ? absl::StrCat("link ", *counter.link) : "",
                        .reason = counter.field.reason,
                        .card = watched.gpu.card});
    }
    watched.counters = std::move(kept);
  }

  const std::unique_ptr<nvml::Library> nvml_;
  std::vector<Watched> cards_;
};

}  // namespace

XidListener::XidListener(const nvml::Library& nvml) : nvml_(nvml) {
  if (!nvml_.Get("nvmlEventSetCreate", &event_set_)) return;
  for (const nvml::Gpu& gpu : nvml_.gpus()) {
    if (gpu.device == nullptr) continue;
    nvml_.Call("nvmlDeviceRegisterEvents", gpu.device, kXidEventType, event_set_);
  }
}

XidListener::~XidListener() {
  if (event_set_ != nullptr) nvml_.Call("nvmlEventSetFree", event_set_);
}

void XidListener::Read(std::vector<FaultReading>& faults) const {
  for (int count = 0; event_set_ != nullptr && count < kMaxXidsPerRound; ++count) {
    NvmlEvent event{};
    if (!nvml_.Get("nvmlEventSetWait_v2", event_set_, &event, /*timeout_ms=*/0U)) return;
    for (const nvml::Gpu& gpu : nvml_.gpus()) {
      if (gpu.device != event.device || event.type != kXidEventType) continue;
      faults.push_back({.name = fault::kXid,
                        .value = 1,
                        .card = gpu.card,
                        .xid = static_cast<uint32_t>(event.xid)});
    }
  }
}

std::unique_ptr<Collector> NewGpuErrorCollector() {
  absl::StatusOr<std::unique_ptr<nvml::Library>> library = nvml::Library::Open();
  if (!library.ok()) return nullptr;
  return std::make_unique<GpuErrorCollector>(*std::move(library));
}

}  // namespace planetrace
