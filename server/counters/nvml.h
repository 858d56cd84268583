// NVML, which is loaded at run time. Numbers and layouts are those of nvml.h in CUDA 12.9.
#pragma once

#include <dlfcn.h>

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "server/counters/collector.h"

namespace planetrace::nvml {

inline constexpr int kSuccess = 0;
inline constexpr int kInvalidArgument = 2;
inline constexpr int kNotSupported = 3;
inline constexpr int kDriverNotLoaded = 9;
inline constexpr int kFunctionNotFound = 13;
inline constexpr int kGpuIsLost = 15;
inline constexpr unsigned kTextBytes = 96;

using Device = void*;

struct Gpu {
  Device device = nullptr;  // Null if the card had fallen off the bus when NVML was opened.
  Card card;
};

// An open NVML. It keeps an administrator from resetting a card, so it is held only while in use.
class Library {
 public:
  // NOT_FOUND means that this host has no library, no driver or no card.
  static absl::StatusOr<std::unique_ptr<Library>> Open();
  Library(const Library&) = delete;
  Library& operator=(const Library&) = delete;
  ~Library() { Call("nvmlShutdown"); }

  // The physical cards, and how many numbers they take up: the daemon may be denied some.
  const std::vector<Gpu>& gpus() const { return gpus_; }
  unsigned count() const { return count_; }

  // The arguments must have exactly the types of the manual.
  template <typename... Arguments>
  int Call(const char* name, Arguments... arguments) const {
    return CallIn(handle_, name, arguments...);
  }
  template <typename... Arguments>
  bool Get(const char* name, Arguments... arguments) const {
    return Call(name, arguments...) == kSuccess;
  }

 private:
  explicit Library(void* handle);

  template <typename... Arguments>
  static int CallIn(void* handle, const char* name, Arguments... arguments) {
    const auto function = reinterpret_cast<int (*)(Arguments...)>(dlsym(handle, name));
    return function == nullptr ? kFunctionNotFound : function(arguments...);
  }

  void* const handle_;
  unsigned count_ = 0;
  std::vector<Gpu> gpus_;
};

}  // namespace planetrace::nvml
