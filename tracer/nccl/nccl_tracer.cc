#include "tracer/nccl/nccl_tracer.h"

#include "tracer/agent/libraries.h"
#include "tracer/agent/notes.h"
#include "tracer/agent/system.h"
#include "tracer/nccl/activation_mask.h"
#include "tracer/nccl/collective_record.h"
#include "tracer/nccl/missing_ends.h"
#include "tracer/nccl/open_collectives.h"
#include "tracer/nccl/other_plugins.h"

namespace planetrace::agent {
namespace {

constexpr char kPluginIsNotLoaded[] =
    "NCCL has not loaded planetrace as its profiler plugin, so collectives have no communicator "
    "or sequence number. That takes NCCL 2.24, a communicator, and no other NCCL_PROFILER_PLUGIN";

constexpr char kOtherPluginComesFirst[] =
    "the job has a profiler plugin of its own, and NCCL takes only one, so collectives have no "
    "communicator or sequence number. PLANETRACE_NCCL_PLUGIN=1 in the job puts planetrace's first";

constexpr uint32_t kNoCuptiOption = 1;
constexpr uint32_t kNoAccountOption = 2;

bool NcclIsWanted(const abi::Message& request) {
  return request.Number(abi::field::kNccl, request.Number(abi::field::kGpu)) != 0;
}

uint32_t NcclOptions(const abi::Message& request) {
  return (request.Number(abi::field::kGpu) == 0 ? kNoCuptiOption : 0) |
         (request.Number(abi::field::kAccount, -1) < 0 ? kNoAccountOption : 0);
}

void ConfigureNccl(uint32_t options) { SetDaemonReadsEnds((options & kNoAccountOption) == 0); }

void PrepareNccl(int64_t /*timeout_ms*/) {
  SwitchActivationMasks(true);
  if (GaveWayToOtherPlugin()) LastingRemark(Source::kNccl, "%s", kOtherPluginComesFirst);
}

void TickNccl() {
  SettleCollectives();
  ExplainMissingEnds(kNoCuptiOption);
}

// Whatever is open after this shows as cut at the stop, so it has to be truly unfinished.
void FlushNccl(const Audience& stopping) {
  constexpr useconds_t kProxyPatienceUs = 10'000;
  if (SettleCollectives()) usleep(kProxyPatienceUs);
  TickNccl();
  if (HasUnwrittenCollectiveEnds()) {
    ReportLoss(stopping,
               "some collectives look unfinished, because the buffer had no room for their ends: "
               "raise --buffer-size");
  }
}

void StopNccl() {
  SwitchActivationMasks(false);
  FlushNccl(Source::kNccl);
}

void InspectNccl(Findings& findings) {
  Path path;
  if (GaveWayToOtherPlugin()) {
    findings.Add(abi::field::kInfo, "NCCL: %s", kOtherPluginComesFirst);
  } else if (AnyMaskIsAdopted()) {
    findings.Add(abi::field::kInfo, "NCCL: the plugin is loaded");
  } else if (FindLoadedLibrary("libnccl.so", path) > 0) {
    findings.Add(abi::field::kInfo, "NCCL: %s", kPluginIsNotLoaded);
  }
}

}  // namespace

constinit const Tracer kNcclTracer = {.name = "NCCL",
                                      .source = Source::kNccl,
                                      .wanted = NcclIsWanted,
                                      .options = NcclOptions,
                                      .configure = ConfigureNccl,
                                      .prepare = PrepareNccl,
                                      .flush = FlushNccl,
                                      .tick = TickNccl,
                                      .stop = StopNccl,
                                      .inspect = InspectNccl,
                                      .after_fork = [] { SwitchActivationMasks(false); }};

}  // namespace planetrace::agent
