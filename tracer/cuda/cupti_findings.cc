#include "tracer/cuda/cupti_findings.h"

#include <cstdlib>
#include <cstring>

#include "tracer/cuda/activity_buffers.h"
#include "tracer/cuda/cupti_library.h"
#include "tracer/cuda/subscription.h"
#include "tracer/cuda/xla.h"

namespace planetrace::agent {

void InspectCupti(Findings& findings) {
  Path path;
  if (!LocateCupti(path)) {
    return findings.Add(abi::field::kProblem, "CUPTI: none is beside the job's CUDA: %s",
                        kNoCuptiCure);
  }
  Path real;
  if (realpath(path.text, real.text) == nullptr) {
    return findings.Add(abi::field::kProblem, "CUPTI: %s does not exist: %s", path.text,
                        kNoCuptiCure);
  }
  const int copies = FindLoadedLibrary(kCuptiLibrary, path);
  if (cupti.version == 0) {
    findings.Add(abi::field::kInfo, "CUPTI: %s, %s", real.text,
                 copies > 0 ? "loaded by the job" : "to be loaded at the first capture");
  } else {
    findings.Add(abi::field::kInfo, "CUPTI: %s, API version %u", real.text, cupti.version);
  }
  if (cupti.version != 0 ? cupti.version < kCupti13_0_1 : strstr(path.text, ".so.12") != nullptr) {
    findings.Add(abi::field::kInfo,
                 "CUPTI: NVIDIA fixed rare hangs at the end of tracing in CUDA 13.0 Update 1");
  }
  if (copies > 1) {
    findings.Add(abi::field::kProblem,
                 "CUPTI: %d copies are loaded, and only one can trace: start the job with "
                 "PLANETRACE_CUPTI naming the one that its framework uses, or with only one "
                 "installed",
                 copies);
  }
  if (JobUsesPgle()) {
    findings.Add(abi::field::kInfo, "CUPTI: unless it can be shared, %s", kPgleComesFirst);
  }
  if (CuptiWasHeldByAnother() || SawForeignBuffer()) {
    findings.Add(abi::field::kProblem,
                 "CUPTI: another profiler had it at the last capture: end that profiler. "
                 "torch.profiler keeps CUPTI unless the job runs with TEARDOWN_CUPTI=1");
  }
}

}  // namespace planetrace::agent
