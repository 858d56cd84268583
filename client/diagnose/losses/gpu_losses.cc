#include "client/diagnose/losses/gpu_losses.h"

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "client/diagnose/kernel_names.h"
#include "client/diagnose/losses/gpu_standstill.h"
#include "client/diagnose/losses/host_while_idle.h"
#include "client/diagnose/number_text.h"
#include "client/scan/gpu_time.h"
#include "proto/base/units.h"

namespace planetrace::report {
namespace {

// Below these shares of the time a loss is not worth a finding.
constexpr double kMinIdleShare = 0.25;
constexpr double kMinCommunicationShare = 0.15;
constexpr double kMinCopyShare = 0.1;
// A GPU that hardly works says nothing of how fast the job could be.
constexpr double kMaxShareForSpeedup = 0.99;
constexpr double kMinIdlePartShown = 0.15;
constexpr size_t kMaxIdlePartsShown = 3;

// Names the kernel or copy of this kind that takes longest, and returns its name.
const std::string& AddLargestKernel(const Profile& profile, Kind kind, Finding& finding) {
  const Node* largest = &profile.kernels[kRoot];
  for (NodeId id = kRoot + 1; id < profile.kernels.size(); ++id) {
    const Node& node = profile.kernels[id];
    if (node.kind == kind && node.self_ps > largest->self_ps) largest = &node;
  }
  const std::string& name = profile.names[largest->name];
  if (largest->calls.count() == 0) return name;  // No process has more than a summary.
  const bool lacks_some = std::ranges::any_of(profile.processes, &ProcessProfile::is_summary);
  finding.evidence.push_back(absl::StrCat(
      "The largest part is ", ShortKernelName(name), ": ", Plural(largest->calls.count(), "call"),
      ", ", TimeText(largest->calls.total_ns()),
      lacks_some ? " over the GPUs whose events were fetched." : " over all GPUs."));
  return name;
}

// Returns whether most kernels are too brief to hide their launches.
bool AddBriefKernels(std::span<const ProcessProfile> processes, Finding& finding) {
  int64_t all = 0;
  int64_t brief = 0;
  for (const ProcessProfile& process : processes) {
    all += process.kernels;
    brief += process.brief_launches;
  }
  if (brief * 2 <= all) return false;
  finding.evidence.push_back(
      absl::StrCat(FormatCount(brief), " of ", Plural(all, "kernel"),
                   " are launched one by one and take under ", TimeText(ToNs(kLaunchCostPs)),
                   ", about what a launch costs the host. CUDA graphs or fusion would help."));
  return true;
}

std::pair<RootCause, std::string> CureForIdling(const IdlePart& part, bool has_brief_kernels) {
  constexpr char kLaunchLess[] =
      "Launch fewer and larger kernels: try CUDA graphs, torch.compile or a larger batch.";
  if (!part.work) {
    return {RootCause::kUnknown,
            has_brief_kernels ? kLaunchLess
                              : "Record the host's stacks too, as `planetrace capture` does, to "
                                "see what keeps it from launching work."};
  }
  const std::string place = part.place ? ShortFrameName(part.place->name) : "its own code";
  switch (*part.work) {
    case HostWork::kLoading:
      return {RootCause::kLoader,
              "Have the next batch ready before the step ends, with more loader workers."};
    case HostWork::kCollectingGarbage:
      return {RootCause::kGc,
              "Call gc.freeze() after start-up, and collect by hand every few hundred steps."};
    case HostWork::kCompiling:
      return {RootCause::kCompile, "Keep the shapes of inputs the same, so that code is reused."};
    case HostWork::kSynchronizing:
      return {RootCause::kCode,
              "Read values back from the GPU less often, and copy from pinned memory with "
              "non_blocking=True."};
    case HostWork::kAllocating:
      return {RootCause::kMemory,
              "Let the allocator keep its memory: drop empty_cache(), or try "
              "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."};
    case HostWork::kLaunching:
      return {RootCause::kCode, kLaunchLess};
    case HostWork::kAhead:
      return {RootCause::kGpu,
              "The gaps lie between kernels that were already queued: fuse kernels, and look for "
              "streams that wait for each other."};
    case HostWork::kOwnCode:
      break;
  }
  if (place.ends_with(" start_trace") || place.ends_with(" stop_trace")) {
    return {RootCause::kUnknown,
            "That is JAX's profiler starting or stopping: choose the time in between with --from "
            "and --to."};
  }
  if (has_brief_kernels) return {RootCause::kCode, kLaunchLess};
  return {
      RootCause::kCode,
      absl::StrCat("Make the host's work in ", place,
                   " cheaper, or let it overlap the GPU's by not waiting for results before it.")};
}

void ExplainIdling(const Profile& profile, std::span<const ProcessProfile> processes,
                   Finding& finding) {
  std::vector<IdlePart> parts = SplitIdleTime(profile, processes);
  if (parts.empty()) parts.emplace_back();  // Less than a nanosecond has no parts.
  for (const IdlePart& part : std::span(parts).first(std::min(parts.size(), kMaxIdlePartsShown))) {
    if (!part.work || part.share < kMinIdlePartShown) continue;
    std::string line =
        absl::StrCat("For ", PercentText(part.share), " of that the host ", PhraseFor(part.work));
    if (part.place) {
      absl::StrAppend(&line, ": ", part.place->is_sampled ? "about " : "",
                      TimeText(part.place->own_ns), " in ", DescribeStack(part.place->stack));
      finding.causes.push_back(*part.place);
    }
    finding.evidence.push_back(line + ".");
  }
  if (parts[0].work && parts[0].share > 0.5) {
    absl::StrAppend(&finding.summary, ", mostly while the host ", PhraseFor(parts[0].work));
  }
  const bool has_brief_kernels = AddBriefKernels(processes, finding);
  std::tie(finding.cause, finding.advice) = CureForIdling(parts[0], has_brief_kernels);

  std::vector<std::pair<double, int>> idlest;
  for (const ProcessProfile& process : processes) {
    const GpuSplit own = SplitWorkingGpuTime(profile, {&process, 1});
    if (!(own.idle_ns > kMinIdleShare * own.total_ns())) continue;
    idlest.emplace_back(-own.idle_ns, static_cast<int>(&process - profile.processes.data()));
  }
  std::ranges::sort(idlest);
  for (const auto& [order, process] : idlest) finding.culprits.push_back(process);
}

const char* CureForCopies(const std::string& name) {
  if (absl::StrContains(name, "DtoH") || absl::StrContains(name, "DToH") ||
      absl::StrContains(name, "D2H")) {
    return "Read results back less often, or into pinned memory on a stream of their own.";
  }
  if (absl::StrContains(name, "HtoD") || absl::StrContains(name, "HToD") ||
      absl::StrContains(name, "H2D")) {
    return "Copy the next batch while this one computes: from pinned memory, with "
           "non_blocking=True, on a stream of its own.";
  }
  return "Look for needless clones and changes of layout, or overlap them on a stream of their "
         "own.";
}

}  // namespace

std::vector<Finding> FindGpuLosses(const Profile& profile,
                                   std::span<const ProcessProfile> processes) {
  GpuSplit split = SplitWorkingGpuTime(profile, processes);
  const bool has_steps = std::ranges::any_of(processes, [](const ProcessProfile& process) {
    return !process.gpus.empty() && process.in_training.gpu_wall_ps() > 0;
  });
  const char* period = has_steps                  ? " of training"
                       : processes[0].is_imported ? ""
                                                  : " from the first work to the last";
  const GpuStandstill still = MeasureGpuStandstill(profile, processes);
  const double window_ns = split.total_ns() - still.stuck_ns;
  if (!(window_ns >= 1)) return {};
  // A GPU that is stuck idles, or waits in a collective. Which of them is not known.
  split.idle_ns -= still.stuck_ns + still.unrequested_ns;
  split.communication_ns -= still.stuck_ns;
  std::vector<Finding> findings;
  const auto add = [&](const char* kind, double ns, const char* what) -> Finding& {
    const double share = ns / window_ns;
    Finding finding{kind, absl::StrCat(what, PercentText(share), " of the time")};
    finding.evidence.push_back(absl::StrCat(TimeText(ns), " of ", TimeText(window_ns), period,
                                            split.gpus > 1 ? ", on the average GPU." : "."));
    finding.cost = share;
    if (share <= kMaxShareForSpeedup) finding.speedup = 1 / (1 - share);
    return findings.emplace_back(std::move(finding));
  };
  // A server that mostly idles for lack of requests has time to spare.
  if (split.idle_ns > std::max(kMinIdleShare * window_ns, still.unrequested_ns)) {
    Finding& finding = add("gpu_idle", split.idle_ns, "GPUs are idle for ");
    if (still.unrequested_ns >= kMinIdlePartShown * split.idle_ns) {
      finding.evidence.push_back(
          absl::StrCat("They idle for about ", TimeText(still.unrequested_ns),
                       " more while the host waits for requests, which is no loss."));
    }
    ExplainIdling(profile, processes, finding);
  }
  if (split.communication_ns > kMinCommunicationShare * window_ns) {
    Finding& finding = add("exposed_communication", split.communication_ns,
                           "GPUs do nothing but communicate for ");
    AddLargestKernel(profile, Kind::kCommunication, finding);
    finding.cause = RootCause::kNetwork;
    finding.advice =
        "Unless they wait for a slow rank, overlap collectives with computing, or send less with "
        "gradient accumulation or a smaller type.";
  }
  if (split.copy_ns > kMinCopyShare * window_ns) {
    Finding& finding = add("exposed_copies", split.copy_ns, "GPUs do nothing but copy for ");
    finding.cause = RootCause::kGpu;
    finding.advice = CureForCopies(AddLargestKernel(profile, Kind::kCopy, finding));
  }
  return findings;
}

}  // namespace planetrace::report
