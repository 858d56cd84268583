#include "tracer/nccl/nccl_tracer.h"

#include "tracer/agent/events.h"
#include "tracer/agent/libraries.h"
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

uint64_t endless_operations_explained;

bool NcclIsWanted(const abi::Message& options) {
  return options.Number(abi::field::kNccl, options.Number(abi::field::kGpu)) != 0;
}

void PrepareNccl(int64_t /*timeout_ms*/) {
  endless_operations_explained = OperationsWithoutEnds();
  ActivationMask::SwitchAll(true);
  if (GaveWayToOtherPlugin()) LastingRemark(Source::kNccl, "%s", kOtherPluginComesFirst);
}

// Only a capture that holds such collectives needs to know why.
void ExplainMissingEnds() {
  const uint64_t count = OperationsWithoutEnds();
  if (count == endless_operations_explained) return;
  endless_operations_explained = count;
  if (const char* why = ActivationMask::WhyNoEnds()) Remark(Source::kNccl, "%s %s", kNoEnds, why);
}

void TickNccl() {
  SettleCollectives();
  ExplainMissingEnds();
}

// Whatever is open after this shows as cut at the stop, so it has to be truly unfinished.
void FlushNccl() {
  constexpr useconds_t kProxyPatienceUs = 10'000;
  if (SettleCollectives()) usleep(kProxyPatienceUs);
  TickNccl();
  if (HasUnwrittenCollectiveEnds()) {
    ReportLoss(
        Source::kNccl,
        "some collectives look unfinished, because the buffer had no room for their ends: raise "
        "--buffer-size");
  }
}

void StopNccl() {
  ActivationMask::SwitchAll(false);
  FlushNccl();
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
}

}  // namespace

constinit const Tracer kNcclTracer = {.name = "NCCL",
                                      .source = Source::kNccl,
                                      .wanted = NcclIsWanted,
                                      .prepare = PrepareNccl,
                                      .tick = TickNccl,
                                      .stop = StopNccl,
                                      .inspect = InspectNccl,
                                      .after_fork = [] { ActivationMask::SwitchAll(false); }};

}  // namespace planetrace::agent
