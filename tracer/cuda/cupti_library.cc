#include "tracer/cuda/cupti_library.h"

#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "tracer/agent/events.h"
#include "tracer/agent/lifecycle.h"
#include "tracer/cuda/driver.h"

namespace planetrace::agent {

Cupti cupti;

namespace {

constexpr int kOldestCuda = 12;

// Copied at load, since getenv on the agent's threads would race with the job's setenv.
Path configured_cupti;
Path cuda_home;

__attribute__((constructor(kSettingsFirst))) void ReadCuptiSettings() {
  const auto copy = [](const char* name, Path& path) {
    if (const char* value = secure_getenv(name)) snprintf(path.text, PATH_MAX, "%s", value);
  };
  copy("PLANETRACE_CUPTI", configured_cupti);
  copy("CUDA_HOME", cuda_home);
}

bool FindUnder(const char* root, std::initializer_list<const char*> folders, int major,
               Path& path) {
  for (const char* folder : folders) {
    const int size = snprintf(path.text, PATH_MAX, "%s/%s/libcupti.so.%d", root, folder, major);
    if (size < PATH_MAX && access(path.text, R_OK) == 0) return true;
  }
  return false;
}

bool FindBesideRuntime(Path& path) {
  constexpr char kRuntime[] = "libcudart.so.";
  Path runtime;
  if (FindLoadedLibrary(kRuntime, runtime) == 0) return false;
  char* slash = strrchr(runtime.text, '/');
  if (slash == nullptr) return false;
  *slash = '\0';
  const auto major = static_cast<int>(strtol(slash + sizeof kRuntime, nullptr, 10));
  // In order: CUDA 13's wheels and conda keep both in one folder, CUDA 12's wheels have a folder
  // each, and a toolkit's runtime is in lib64 or in targets/ARCH/lib.
  return FindUnder(
      runtime.text,
      {".", "../../cuda_cupti/lib", "../extras/CUPTI/lib64", "../../../extras/CUPTI/lib64"}, major,
      path);
}

// A job that links the runtime statically gives no hint, so it gets the newest CUPTI that the
// driver can run.
bool FindInToolkit(Path& path) {
  for (int major = DriverVersion() / 1000; major >= kOldestCuda; --major) {
    for (const char* root : {static_cast<const char*>(cuda_home.text), "/usr/local/cuda", "/usr"}) {
      const auto folders = {"extras/CUPTI/lib64", "lib64", "lib", "lib/x86_64-linux-gnu",
                            "lib/aarch64-linux-gnu"};
      if (root[0] != '\0' && FindUnder(root, folders, major, path)) return true;
    }
  }
  return false;
}

// The loader may know one that the folders above do not.
bool LoadFromSearchPath(Path& path) {
  for (int major = DriverVersion() / 1000; major >= kOldestCuda; --major) {
    snprintf(path.text, PATH_MAX, "libcupti.so.%d", major);
    if (dlopen(path.text, RTLD_NOW | RTLD_LOCAL) != nullptr) return true;
  }
  return false;
}

const char* CureFor(CUptiResult result) {
  switch (result) {
    case CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED:
      return "another profiler holds CUPTI (torch.profiler, JAX's, Nsight or cuda-gdb): end it, "
             "or restart the job without it";
    case CUPTI_ERROR_NOT_INITIALIZED:
    case CUPTI_ERROR_NOT_COMPATIBLE:
    case CUPTI_ERROR_NOT_SUPPORTED:
    case CUPTI_ERROR_INVALID_DEVICE:
      return cupti.is_the_jobs
                 ? "the CUPTI that the job has loaded does not suit the driver or the GPU: install "
                   "one that does in its place (pip: nvidia-cuda-cupti), or upgrade the driver"
                 : "this CUPTI does not suit the driver or the GPU: start the job with "
                   "PLANETRACE_CUPTI naming one that does";
    case CUPTI_ERROR_INSUFFICIENT_PRIVILEGES:
      return "the driver restricts profiling: load it with NVreg_RestrictProfilingToAdminUsers=0";
    case CUPTI_ERROR_OUT_OF_MEMORY:
      return "CUPTI needs about 10 MB on each GPU: free some and capture again";
    default:
      return "capture again, and if it repeats run `planetrace doctor`";
  }
}

void ReportCuptiFailure(void (*report)(Audience, const char*, ...), CUptiResult result,
                        const char* call, const char* effect) {
  const char* name = nullptr;
  if (cupti.cuptiGetResultString(result, &name) != CUPTI_SUCCESS || name == nullptr) name = "error";
  // CUPTI gives this error too when it cannot start for lack of room on the GPU.
  const char* first_cure =
      result == CUPTI_ERROR_NOT_INITIALIZED
          ? "if the GPU's memory is full, free some and capture again. If not, "
          : "";
  report(Source::kCupti, "%s, because %s failed with %s (%d): %s%s", effect, call, name, result,
         first_cure, CureFor(result));
}

}  // namespace

bool LocateCupti(Path& path) {
  if (FindLoadedLibrary(kCuptiLibrary, path) > 0) return true;
  if (configured_cupti.text[0] == '\0') return FindBesideRuntime(path) || FindInToolkit(path);
  path = configured_cupti;
  return true;
}

bool LoadCupti() {
  if (cupti.version != 0) return true;
  Path path;
  cupti.is_the_jobs = FindLoadedLibrary(kCuptiLibrary, path) > 0;
  if (LocateCupti(path) || LoadFromSearchPath(path)) return LoadCuptiFrom(path.text);
  ReportLastingLoss(Source::kCupti, "no GPU events, because no libcupti was found: %s",
                    kNoCuptiCure);
  return false;
}

bool LoadCuptiFrom(const char* path) {
  void* library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    ReportLastingLoss(Source::kCupti, "no GPU events, because CUPTI does not load (%s): %s",
                      dlerror(), kNoCuptiCure);
    return false;
  }
  const char* missing = nullptr;
#define PLANETRACE_REQUIRE(name) \
  if (!FindSymbol(library, #name, cupti.name)) missing = #name;
#define PLANETRACE_FIND(name) FindSymbol(library, #name, cupti.name);
#define PLANETRACE_FIND_SCOPED(name, ...) \
  if (!FindSymbol(library, #name, cupti.name)) has_scoped_api = false;
  bool has_scoped_api = FindSymbol(library, "cuptiSubscribe_v2", cupti.cuptiSubscribe_v2);
  PLANETRACE_SCOPED_CUPTI_FUNCTIONS(PLANETRACE_FIND_SCOPED)
  PLANETRACE_FIND(cuptiActivityGetEnabledKinds)
  PLANETRACE_REQUIRED_CUPTI_FUNCTIONS(PLANETRACE_REQUIRE)
  PLANETRACE_OPTIONAL_CUPTI_FUNCTIONS(PLANETRACE_FIND)
  uint32_t version = 0;
  if (missing == nullptr &&
      !CheckCuptiSetup(cupti.cuptiGetVersion(&version), "cuptiGetVersion", "no GPU events")) {
    return false;
  }
  if (version < kCupti12_1) {
    ReportLastingLoss(
        Source::kCupti,
        "no GPU events, because %s is no CUPTI of 12.1 or later%s%s: upgrade the job's CUDA", path,
        missing != nullptr ? "; it lacks " : "", missing != nullptr ? missing : "");
    return false;
  }
  cupti.has_scoped_api = has_scoped_api && version >= kCupti13_3;
  cupti.version = version;
  return true;
}

bool CheckCupti(CUptiResult result, const char* call, const char* effect) {
  if (result != CUPTI_SUCCESS) ReportCuptiFailure(ReportLoss, result, call, effect);
  return result == CUPTI_SUCCESS;
}

bool CheckCuptiSetup(CUptiResult result, const char* call, const char* effect) {
  if (result != CUPTI_SUCCESS) ReportCuptiFailure(ReportLastingLoss, result, call, effect);
  return result == CUPTI_SUCCESS;
}

}  // namespace planetrace::agent
