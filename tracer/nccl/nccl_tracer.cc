#include "tracer/nccl/nccl_tracer.h"

#include <utility>

#include "tracer/agent/libraries.h"
#include "tracer/agent/notes.h"
#include "tracer/agent/system.h"
#include "tracer/nccl/activation_mask.h"
#include "tracer/nccl/collective_record.h"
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

constexpr char kNoEnds[] = "collectives have no duration on the NCCL line, because";

constexpr char kGraphKeepsEndsOn[] =
    "the job built a CUDA graph while NCCL was timing its collectives, so those timers stay on for "
    "the life of the job and slow the graph's replays: PLANETRACE_NCCL_ENDS=0 in the job avoids "
    "that";

uint64_t endless_operations_explained;

bool NcclIsWanted(const abi::Message& request) {
  return request.Number(abi::field::kNccl, request.Number(abi::field::kGpu)) != 0;
}

void PrepareNccl(int64_t /*timeout_ms*/) {
  endless_operations_explained = OperationsWithoutEnds();
  ActivationMask::SwitchAll(true);
  if (GaveWayToOtherPlugin()) LastingRemark(Source::kNccl, "%s", kOtherPluginComesFirst);
}

// A capture is told why collectives have no ends only if one was recorded without.
void ExplainEnds() {
  const uint64_t count = OperationsWithoutEnds();
  const char* why = ActivationMask::WhyNoEnds();
  if (std::exchange(endless_operations_explained, count) != count && why != nullptr) {
    Remark(Source::kNccl, "%s %s", kNoEnds, why);
  }
  if (ActivationMask::AnyGraphKeepsEndsOn()) LastingRemark(Source::kNccl, "%s", kGraphKeepsEndsOn);
}

void TickNccl() {
  SettleCollectives();
  ExplainEnds();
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
  ActivationMask::SwitchAll(false);
  FlushNccl(Source::kNccl);
}

void InspectNccl(Findings& findings) {
  Path path;
  if (GaveWayToOtherPlugin()) {
    findings.Add(abi::field::kInfo, "NCCL: %s", kOtherPluginComesFirst);
  } else if (ActivationMask::AnyIsAdopted()) {
    findings.Add(abi::field::kInfo, "NCCL: the plugin is loaded");
  } else if (FindLoadedLibrary("libnccl.so", path) > 0) {
    findings.Add(abi::field::kInfo, "NCCL: %s", kPluginIsNotLoaded);
  }
  if (const char* why = ActivationMask::WhyNoEnds()) {
    findings.Add(abi::field::kInfo, "NCCL: %s %s", kNoEnds, why);
  }
  if (ActivationMask::AnyGraphKeepsEndsOn()) {
    findings.Add(abi::field::kWarning, "NCCL: %s", kGraphKeepsEndsOn);
  }
}

}  // namespace

constinit const Tracer kNcclTracer = {.name = "NCCL",
                                      .source = Source::kNccl,
                                      .wanted = NcclIsWanted,
                                      .prepare = PrepareNccl,
                                      .flush = FlushNccl,
                                      .tick = TickNccl,
                                      .stop = StopNccl,
                                      .inspect = InspectNccl,
                                      .after_fork = [] { ActivationMask::SwitchAll(false); }};

}  // namespace planetrace::agent
