#include "tracer/cuda/xla.h"

#include <link.h>
#include <strings.h>

#include <algorithm>
#include <cstdlib>
#include <optional>
#include <span>
#include <string_view>

#include "tracer/agent/libraries.h"
#include "tracer/agent/system.h"
#include "tracer/cuda/cuda_tracer.h"
#include "tracer/cuda/subscription.h"
#include "tracer/python/attachment.h"
#include "tracer/python/interpreter.h"

namespace planetrace::agent {
namespace {

constexpr char kXlaPlugin[] = "xla_cuda_plugin.so";
// XLA's flag for the scoped API. It is on by default, in the releases that have it.
constexpr std::string_view kSharingFlag = "xla_gpu_enable_cupti_multi_subscriber";

enum class PgleCheck : uint32_t { kAnswered, kPending };

std::atomic<bool> uses_pgle;
std::atomic<bool> sharing_is_turned_off;
Watched<PgleCheck> pgle_check;

// The words that JAX takes for true.
bool IsTrueToJax(const char* value) {
  constexpr const char* kWords[] = {"y", "yes", "t", "true", "on", "1"};
  return value != nullptr && std::ranges::any_of(kWords, [&](const char* word) {
           return strcasecmp(value, word) == 0;
         });
}

// The plugin exports no version and none of its flags, but its constants hold the flags' names.
bool PluginKnowsSharingFlag() {
  struct Segments {
    std::string_view list[8];
    size_t count;
  } constants{};
  dl_iterate_phdr(
      [](dl_phdr_info* library, size_t /*size*/, void* state) {
        if (!std::string_view(library->dlpi_name).ends_with(kXlaPlugin)) return 0;
        auto& [list, count] = *static_cast<Segments*>(state);
        for (const ElfW(Phdr) & segment : std::span(library->dlpi_phdr, library->dlpi_phnum)) {
          const bool is_constant =
              segment.p_type == PT_LOAD && (segment.p_flags & (PF_R | PF_W)) == PF_R;
          if (!is_constant || count == std::size(list)) continue;
          list[count++] = {reinterpret_cast<const char*>(library->dlpi_addr + segment.p_vaddr),
                           segment.p_filesz};
        }
        return 1;
      },
      &constants);
  // Not inside the loop above, which holds the loader's lock.
  return std::any_of(constants.list, constants.list + constants.count, [](std::string_view bytes) {
    return memmem(bytes.data(), bytes.size(), kSharingFlag.data(), kSharingFlag.size()) != nullptr;
  });
}

// On the job's main thread, with the GIL.
int ReadPgleSetting(void* /*unused*/) {
  PyObject* modules = python.sys_attribute("modules");
  if (PyObject* config =
          modules != nullptr ? python.dict_item(modules, "jax._src.config") : nullptr) {
    const Reference setting(python.attribute(config, "enable_pgle"));
    const Reference value(setting ? python.attribute(setting.get(), "value") : nullptr);
    if (value) uses_pgle = python.as_long(value.get()) == 1;
    python.clear_error();
  }
  if (uses_pgle && !SubscriptionIsShared()) GiveUpCupti(kPgleComesFirst);
  pgle_check.Set(PgleCheck::kAnswered);
  return 0;
}

// Py_AddPendingCall needs neither the GIL nor a thread state.
void AskMainThread() {
  int (*add_pending_call)(int (*)(void*), void*) = nullptr;
  if (!FindSymbol(RTLD_DEFAULT, "Py_AddPendingCall", add_pending_call) ||
      !pgle_check.Replace(PgleCheck::kAnswered, PgleCheck::kPending)) {
    return;
  }
  if (add_pending_call(ReadPgleSetting, nullptr) != 0) pgle_check.Set(PgleCheck::kAnswered);
}

}  // namespace

void ReadXlaSettings() {
  uses_pgle = IsTrueToJax(getenv("JAX_ENABLE_PGLE"));
  const char* flags = getenv("XLA_FLAGS");
  const char* flag = flags != nullptr ? strstr(flags, kSharingFlag.data()) : nullptr;
  const char* value = flag != nullptr ? flag + kSharingFlag.size() : "";
  sharing_is_turned_off = strncasecmp(value, "=f", 2) == 0 || strncmp(value, "=0", 2) == 0;
}

bool XlaIsLoaded() {
  Path path;
  return FindLoadedLibrary(kXlaPlugin, path) > 0;
}

bool XlaUsesScopedCupti() {
  static constinit std::optional<bool> knows_flag;
  // The handle keeps the plugin mapped.
  if (!knows_flag && OpenLoadedLibrary(kXlaPlugin) != nullptr)
    knows_flag = PluginKnowsSharingFlag();
  return knows_flag.value_or(false) && !sharing_is_turned_off;
}

void CheckForPgle(int64_t deadline_ms) {
  if (KnownPythonSupport() != PythonSupport::kSupported || !XlaIsLoaded()) return;
  WhileInterpreterLives(AskMainThread);
  pgle_check.WaitUntil([](PgleCheck now) { return now == PgleCheck::kAnswered; }, deadline_ms);
}

bool JobUsesPgle() { return uses_pgle; }

void MakeWayForXlaProfiler() {
  if (SubscriptionIsShared()) return;
  GiveUpCupti("the job started jax.profiler, which comes first: capture when it has stopped");
}

void ResetXlaAfterFork() { pgle_check.Set(PgleCheck::kAnswered); }

}  // namespace planetrace::agent
