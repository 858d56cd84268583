#include "client/scan/gpu_time.h"

#include "absl/strings/str_cat.h"
#include "proto/base/units.h"

namespace planetrace::report {
namespace {

// A profile from another tool covers only the time of its own events.
int64_t RecordedPs(const Profile& profile, const ProcessProfile& process) {
  if (!process.is_imported)
    return profile.window.OverlapPs(process.history_until_ps, profile.window.end_ps);
  return profile.window.OverlapPs(process.seen.start_ps, process.seen.end_ps) -
         process.unrecorded_ps;
}

// Sums over GPUs.
struct GpuSums {
  int gpus = 0;
  SumPs wall_ps = 0;
  SumPs compute_ps = 0;
  SumPs compute_or_communication_ps = 0;
  SumPs busy_ps = 0;

  void Add(const GpuTimes& times, int64_t ps) {
    ++gpus;
    wall_ps += ps;
    compute_ps += times.compute_ps;
    compute_or_communication_ps += times.compute_or_communication_ps;
    busy_ps += times.busy_ps;
  }
  GpuSplit Mean() const {
    if (gpus == 0) return {};
    return {gpus, ToNs(compute_ps) / gpus, ToNs(compute_or_communication_ps - compute_ps) / gpus,
            ToNs(busy_ps - compute_or_communication_ps) / gpus, ToNs(wall_ps - busy_ps) / gpus};
  }
};

// In training, or without steps in all that was selected.
GpuTimes TimesOfGpu(const ProcessProfile& process, size_t index) {
  if (process.in_training.gpu_wall_ps() > 0) return process.in_training.OfGpu(index);
  const GpuUse& gpu = process.gpus[index];
  return {gpu.compute.ps(), gpu.compute_or_communication.ps(), gpu.busy.ps()};
}

GpuSplit SplitCountedGpus(const Profile& profile, std::span<const ProcessProfile> processes,
                          bool leaves_out_idle_ends) {
  GpuSums sums;
  for (const ProcessProfile& process : processes) {
    for (size_t i = 0; i < process.gpus.size(); ++i) {
      const GpuUse& gpu = process.gpus[i];
      if (!gpu.is_counted) continue;
      const GpuTimes times = TimesOfGpu(process, i);
      if (process.in_training.gpu_wall_ps() > 0) {
        sums.Add(times, process.in_training.gpu_wall_ps());
      } else if (process.is_imported || !leaves_out_idle_ends) {
        sums.Add(times, RecordedPs(profile, process));
      } else if (times.busy_ps > 0) {
        sums.Add(times, gpu.active.ps());
      }
    }
  }
  return sums.Mean();
}

}  // namespace

void ChooseCountedGpus(Profile& profile) {
  constexpr int64_t kNegligiblePart = 100;
  uint64_t left_out = 0;
  std::string example;
  for (ProcessProfile& process : profile.processes) {
    int64_t most_ps = 0;
    for (size_t i = 0; i < process.gpus.size(); ++i) {
      most_ps = std::max(most_ps, TimesOfGpu(process, i).busy_ps);
    }
    for (size_t i = 0; i < process.gpus.size(); ++i) {
      GpuUse& gpu = process.gpus[i];
      if (!gpu.has_timed_work) continue;
      gpu.is_counted = TimesOfGpu(process, i).busy_ps >= most_ps / kNegligiblePart;
      if (!gpu.is_counted && ++left_out == 1)
        example = absl::StrCat(gpu.name, " of ", process.label);
    }
  }
  if (left_out == 0) return;
  profile.notes.push_back(absl::StrCat("GPU time leaves out ", Plural(left_out, "GPU"),
                                       " with under 1% of the work of the same process's busiest",
                                       left_out > 1 ? ", such as " : ": ", example, "."));
}

void NoteIdleEnds(Profile& profile) {
  const auto has_idle_ends = [&](const ProcessProfile& process) {
    const int64_t recorded_ps =
        profile.window.OverlapPs(process.history_until_ps, profile.window.end_ps);
    return !process.is_imported && process.in_training.gpu_wall_ps() == 0 &&
           std::any_of(process.gpus.begin(), process.gpus.end(), [&](const GpuUse& gpu) {
             return gpu.is_counted && gpu.busy.ps() > 0 && gpu.active.ps() < recorded_ps / 4 * 3;
           });
  };
  if (std::none_of(profile.processes.begin(), profile.processes.end(), has_idle_ends)) return;
  profile.notes.emplace_back(
      "Without steps, idle time before a GPU's first work and after its last may be start-up or "
      "shutdown, so it makes no finding.");
}

GpuSplit SplitGpuTime(const Profile& profile, std::span<const ProcessProfile> processes) {
  return SplitCountedGpus(profile, processes, /*leaves_out_idle_ends=*/false);
}

GpuSplit SplitWorkingGpuTime(const Profile& profile, std::span<const ProcessProfile> processes) {
  return SplitCountedGpus(profile, processes, /*leaves_out_idle_ends=*/true);
}

}  // namespace planetrace::report
