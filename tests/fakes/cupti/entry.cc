#include "tests/fakes/cupti/entry.h"

#include <dlfcn.h>
#include <unistd.h>

#include "tests/fakes/cupti/config.h"
#include "tests/fakes/cupti/records.h"
#include "tests/fakes/knobs.h"

namespace fakes::cupti {
namespace {

bool Strikes(const Fault& fault, const char* function, std::atomic<int64_t>& uses) {
  if (fault.function.empty() || fault.function != function) return false;
  return ++uses == fault.nth || fault.nth == 0;
}

}  // namespace

Tracer& State() {
  static auto* const tracer = new Tracer;
  return *tracer;
}

Driver* FindDriver() {
  if (Driver* known = State().driver) return known;
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  void* entry = library == nullptr ? nullptr : dlsym(library, "FakeCudaDriver");
  Driver* driver = entry == nullptr ? nullptr : reinterpret_cast<Driver* (*)()>(entry)();
  if (driver == nullptr || !driver->InitBegan()) return nullptr;
  return State().driver = driver;
}

CUptiResult Admit(const char* function) {
  static std::atomic<int64_t> hang_uses = 0;
  static std::atomic<int64_t> fail_uses = 0;
  const Config& config = GetConfig();
  if (!config.allow_early && FindDriver() == nullptr) {
    Misuse(std::string(function) + " was called before cuInit began");
  }
  if (Strikes(config.hang, function, hang_uses)) {
    if (config.hang.value == 0) Hang();
    SleepMs(config.hang.value);
  }
  if (!Strikes(config.fail, function, fail_uses)) return CUPTI_SUCCESS;
  Log("injected_failure", config.fail.value);
  return static_cast<CUptiResult>(config.fail.value);
}

int64_t Signed(int64_t id, uint32_t on) { return on != 0 ? id : -id; }

CUptiResult Enter(const char* function, int64_t argument) {
  Log(function, argument);
  return Admit(function);
}

CUptiResult Attach(const char* function, int64_t argument, int since_release) {
  if (const CUptiResult error = Enter(function, argument)) return error;
  if (GetConfig().release < since_release) return CUPTI_ERROR_API_NOT_IMPLEMENTED;
  Driver* driver = FindDriver();
  if (driver == nullptr) return CUPTI_ERROR_NOT_INITIALIZED;
  if (driver->tool() == &State()) return CUPTI_SUCCESS;
  if (driver->tool() != nullptr) Misuse("a second copy of libcupti attached to the driver");
  SleepMs(GetConfig().attach_ms);
  State().pid = getpid();
  driver->SetTool(&State());
  return CUPTI_SUCCESS;
}

Client* FindClient(CUpti_SubscriberHandle handle) {
  for (Client& client : State().all_clients) {
    if (handle != nullptr && client.subscriber == reinterpret_cast<Subscriber*>(handle))
      return &client;
  }
  return nullptr;
}

CUptiResult SetSwitch(Switches* switches, uint32_t id, bool on) {
  if (switches == nullptr || id == 0 || id >= kMaxCallbackId) return CUPTI_ERROR_INVALID_PARAMETER;
  (*switches)[id] = on;
  return CUPTI_SUCCESS;
}

CUptiResult SetKind(Client& client, CUpti_ActivityKind kind, bool on) {
  if (on && kind == CUPTI_ACTIVITY_KIND_KERNEL) Misuse("the KERNEL kind serializes the job");
  if (kind == CUPTI_ACTIVITY_KIND_INVALID || kind >= CUPTI_ACTIVITY_KIND_COUNT) {
    return CUPTI_ERROR_INVALID_KIND;
  }
  client.kinds[kind] = on;
  // The kind overrides what was set call by call.
  if (kind == CUPTI_ACTIVITY_KIND_RUNTIME) SetAll(client.runtime_calls, on);
  if (kind == CUPTI_ACTIVITY_KIND_DRIVER) SetAll(client.driver_calls, on);
  return CUPTI_SUCCESS;
}

CUptiResult NextRecord(uint8_t* buffer, size_t used, CUpti_Activity** record) {
  if (const auto real = GetConfig().real_next_record) return real(buffer, used, record);
  if (buffer == nullptr || record == nullptr) return CUPTI_ERROR_INVALID_PARAMETER;
  size_t at = 0;
  if (*record != nullptr) {
    at = static_cast<size_t>(reinterpret_cast<uint8_t*>(*record) - buffer);
    at += RecordSize((*record)->kind);
  }
  if (at + sizeof(CUpti_ActivityKind) > used) return CUPTI_ERROR_MAX_LIMIT_REACHED;
  auto* next = reinterpret_cast<CUpti_Activity*>(buffer + at);
  const size_t size = RecordSize(next->kind);
  if (size == 0)
    return GetConfig().release == 1201 ? CUPTI_ERROR_UNKNOWN : CUPTI_ERROR_INVALID_KIND;
  if (at + size > used) return CUPTI_ERROR_MAX_LIMIT_REACHED;
  *record = next;
  return CUPTI_SUCCESS;
}

}  // namespace fakes::cupti
