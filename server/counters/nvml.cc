#include "server/counters/nvml.h"

#include "absl/strings/str_cat.h"
#include "server/counters/xid.h"

namespace planetrace::nvml {
namespace {

constexpr char kLibraryName[] = "libnvidia-ml.so.1";

struct PciInfo {
  char legacy_bus_id[16];
  unsigned domain;
  unsigned bus;
  unsigned device;
  unsigned device_id;
  unsigned subsystem_id;
  char bus_id[32];
};

}  // namespace

absl::StatusOr<std::unique_ptr<Library>> Library::Open() {
  // Never closed: it may have threads.
  void* const handle = dlopen(kLibraryName, RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) {
    return absl::NotFoundError(absl::StrCat("the daemon finds no ", kLibraryName));
  }
  if (const int result = CallIn(handle, "nvmlInit_v2"); result != kSuccess) {
    const auto explain = reinterpret_cast<const char* (*)(int)>(dlsym(handle, "nvmlErrorString"));
    return absl::Status(
        result == kDriverNotLoaded ? absl::StatusCode::kNotFound : absl::StatusCode::kUnavailable,
        absl::StrCat("nvmlInit: ", explain != nullptr ? explain(result) : "it failed"));
  }
  std::unique_ptr<Library> library(new Library(handle));
  if (library->gpus().empty()) return absl::NotFoundError("NVML shows no GPU");
  return library;
}

Library::Library(void* handle) : handle_(handle) {
  Call("nvmlDeviceGetCount_v2", &count_);
  for (unsigned index = 0; index < count_; ++index) {
    Device device = nullptr;
    char uuid[kTextBytes + 1] = "";
    int result = Call("nvmlDeviceGetHandleByIndex_v2", index, &device);
    if (result == kSuccess) result = Call("nvmlDeviceGetUUID", device, uuid, kTextBytes);
    if (result == kGpuIsLost) gpus_.push_back({nullptr, Card{index}});
    if (result != kSuccess) continue;
    Card& card = gpus_.emplace_back(Gpu{device, Card{index, uuid}}).card;
    if (PciInfo pci{}; Get("nvmlDeviceGetPciInfo_v3", device, &pci)) {
      card.pci_address = PciAddress(pci.domain, pci.bus, pci.device);
    }
  }
}

}  // namespace planetrace::nvml
