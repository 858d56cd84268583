#include "tracer/nccl/other_plugins.h"

#include <atomic>
#include <cstdio>
#include <cstdlib>

#include "tracer/agent/libraries.h"
#include "tracer/agent/system.h"

namespace planetrace::agent {
namespace {

constexpr char kDefaultPlugin[] = "libnccl-profiler.so";
constexpr int kOldestInterface = 2;
constexpr int kNewestInterface = 5;

std::atomic<bool> gave_way;

// NCCL's own search also takes in its RUNPATH, which in a wheel is its folder.
void* OpenDefaultPlugin() {
  if (void* library = dlopen(kDefaultPlugin, RTLD_NOW | RTLD_LOCAL)) return library;
  Path path;
  char* slash = FindLoadedLibrary("libnccl.so", path) > 0 ? strrchr(path.text, '/') : nullptr;
  if (slash == nullptr) return nullptr;
  snprintf(slash + 1, path.text + sizeof path.text - slash - 1, "%s", kDefaultPlugin);
  return dlopen(path.text, RTLD_NOW | RTLD_LOCAL);
}

// NCCL has loaded it by the time that it looks for a profiler.
void* OpenNetworkPlugin() {
  const char* named = getenv("NCCL_NET_PLUGIN");
  void* library =
      named != nullptr && *named != '\0' ? dlopen(named, RTLD_LAZY | RTLD_NOLOAD) : nullptr;
  return library != nullptr ? library : OpenLoadedLibrary("libnccl-net");
}

// Only the interfaces that the agent exports can be handed on.
bool HasProfiler(void* library) {
  for (int version = kOldestInterface; library != nullptr && version <= kNewestInterface;
       ++version) {
    char symbol[32];
    snprintf(symbol, sizeof symbol, "ncclProfiler_v%d", version);
    if (dlsym(library, symbol) != nullptr) return true;
  }
  return false;
}

}  // namespace

void* ChoosePlugin(const char* symbol, void* own_table) {
  // The other library may be a link to the agent, and then looking into it leads back here.
  static __thread bool is_choosing __attribute__((tls_model("initial-exec")));
  const char* comes_first = getenv("PLANETRACE_NCCL_PLUGIN");
  if (is_choosing) return nullptr;
  if (comes_first != nullptr && strcmp(comes_first, "1") == 0) return own_table;

  const KeepErrno keep_errno;
  is_choosing = true;
  void* other = OpenDefaultPlugin();
  if (other == nullptr) other = OpenNetworkPlugin();
  gave_way = HasProfiler(other);
  void* table = gave_way ? dlsym(other, symbol) : own_table;
  is_choosing = false;
  return table;
}

bool GaveWayToOtherPlugin() { return gave_way; }

}  // namespace planetrace::agent
