#include "tracer/distributed/distributed_tracer.h"

#include "tracer/agent/events.h"
#include "tracer/agent/system.h"
#include "tracer/distributed/c10d.h"
#include "tracer/distributed/groups.h"
#include "tracer/distributed/open_works.h"

namespace planetrace::agent {
namespace {

constexpr int64_t kQuietGroupMs = 1000;

bool records_collectives;
const char* remarked_shortcoming;
bool has_remarked_on_unlisted_groups;

// The rank that the others wait for issues nothing, so no collective of its own says how far it has
// come. Each quiet group therefore says so itself, and again every second for captures that join.
void RecordProgressOfQuietGroups() {
  const int64_t now_ms = NowMs();
  for (TorchGroup& group : AllTorchGroups()) {
    if (group.gloo_backend == nullptr || now_ms - group.recorded_ms < kQuietGroupMs) continue;
    group.recorded_ms = now_ms;
    planetrace_arg args[7];
    planetrace_arg* arg = group.AppendIdentity(args);
    // Read in this order, the one that was entered is never behind the one that has finished.
    const uint64_t finished = group.last_finished;
    *arg++ = UintArg("last_entered", group.last_entered);
    *arg++ = UintArg("last_finished", finished);
    Emit(abi::RecordType::kInstant, Track::kDistributed, Name::Interned("group progress"), 0,
         {args, arg});
  }
}

// The job may make its first group at any time during a run.
void RemarkOnMissingCollectives() {
  const char* shortcoming = C10dShortcoming();
  if (shortcoming != remarked_shortcoming) LastingRemark(Source::kDistributed, "%s", shortcoming);
  remarked_shortcoming = shortcoming;
  if (!HasUnlistedTorchGroups() || has_remarked_on_unlisted_groups) return;
  has_remarked_on_unlisted_groups = true;
  LastingRemark(Source::kDistributed,
                "some collectives have no group, since the process is in over 1,024 groups: "
                "destroy those that it no longer needs");
}

void PrepareDistributed(int64_t /*timeout_ms*/) {
  remarked_shortcoming = nullptr;
  has_remarked_on_unlisted_groups = false;
  RemarkOnMissingCollectives();
}

void StartDistributed() {
  for (TorchGroup& group : AllTorchGroups()) group.recorded_ms = 0;
  records_collectives = true;
  StartRecordingWorks();
}

void PauseDistributed() {
  records_collectives = false;
  StopRecordingWorks();
}

void TickDistributed() {
  RemarkOnMissingCollectives();
  if (records_collectives) RecordProgressOfQuietGroups();
}

void StopDistributed() {
  PauseDistributed();
  RemarkOnMissingCollectives();
}

void InspectDistributed(Findings& findings) {
  if (const char* shortcoming = C10dShortcoming()) {
    findings.Add(abi::field::kWarning, "torch.distributed: %s", shortcoming);
  }
}

void ResetDistributedAfterFork() {
  records_collectives = false;
  ForgetWorksAfterFork();
  ForgetTorchGroupsAfterFork();
}

}  // namespace

constinit const Tracer kDistributedTracer = {
    .name = "torch.distributed",
    .source = Source::kDistributed,
    .never_blocks = true,
    .wanted =
        [](const abi::Message& request) { return request.Number(abi::field::kDistributed) != 0; },
    .prepare = PrepareDistributed,
    .start = StartDistributed,
    .pause = PauseDistributed,
    .flush = [](const Audience& /*stopping*/) { RemarkOnMissingCollectives(); },
    .tick = TickDistributed,
    .stop = StopDistributed,
    .inspect = InspectDistributed,
    .after_fork = ResetDistributedAfterFork};

}  // namespace planetrace::agent
