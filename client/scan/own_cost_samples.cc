#include "client/scan/own_cost_samples.h"

#include "absl/strings/match.h"

namespace planetrace::report {
namespace {

// Samples may miss all of a thread's running time. It ran for at least this long, and for as long
// as the tracers took.
constexpr double kLeastRunningPs = 10e9;

// For each stack, whether it has a frame from the library of CPython 3.11. A session does not hold
// the interpreter's version, but every installation has it in the path of its packages.
std::vector<bool> StacksOfPython311(const Profile& profile) {
  std::vector<bool> is_of(profile.samples.size());
  for (StackId id = kNoStack + 1; id < profile.samples.size(); ++id) {
    const SampledStacks::Frame& frame = profile.samples[id];
    is_of[id] = is_of[frame.caller] || absl::StrContains(profile.names[frame.name], "/python3.11/");
  }
  return is_of;
}

// Running threads have native frames only where the kernel allows perf events.
bool ShowsRunningNativeCode(const Profile& profile, const ProcessProfile& process) {
  return std::any_of(process.threads.begin(), process.threads.end(), [&](const auto& thread) {
    return std::any_of(thread.rows.begin(), thread.rows.end(), [&](const SampleRow& row) {
      const SampledStacks::Frame& frame = profile.samples[row.key.stack];
      return row.key.activity == ThreadActivity::kRunning && frame.is_native && frame.has_python;
    });
  });
}

DriverStates StatesOfDrivers(const Profile& profile, const ProcessProfile& process,
                             const std::vector<bool>& is_of_python_3_11) {
  DriverStates states;
  double running_ps = 0;
  double no_core_ps = 0;
  for (const ThreadTimeline& thread : process.threads) {
    if (!thread.drives_job) continue;
    double all_ps = 0;
    double interpreter_ps = 0;
    double no_gil_ps = 0;
    for (const SampleRow& row : thread.rows) {
      const auto ps =
          static_cast<double>(process.own_cost.traced.OverlapPs(row.start_ps, row.end_ps));
      const SampledStacks::Frame& frame = profile.samples[row.key.stack];
      all_ps += ps;
      states.runs_python_3_11 = states.runs_python_3_11 || is_of_python_3_11[row.key.stack];
      if (row.key.activity == ThreadActivity::kWaitingForGil) {
        no_gil_ps += ps;
      } else if (row.key.activity != ThreadActivity::kBlocked) {
        (row.key.activity == ThreadActivity::kRunning ? running_ps : no_core_ps) += ps;
        if (frame.has_python && !frame.is_native) interpreter_ps += ps;
      }
    }
    if (all_ps == 0) continue;
    states.is_sampled = true;
    states.in_interpreter = std::max(states.in_interpreter, interpreter_ps / all_ps);
    states.waiting_for_gil = std::max(states.waiting_for_gil, no_gil_ps / all_ps);
  }
  states.time_per_cpu_time =
      1 + no_core_ps / std::max({running_ps, kLeastRunningPs,
                                 static_cast<double>(process.own_cost.driver_ps)});
  return states;
}

}  // namespace

std::vector<DriverStates> ReadDriverStates(const Profile& profile) {
  const std::vector<bool> is_of_python_3_11 = StacksOfPython311(profile);
  std::vector<bool> shows_native_code(profile.hosts.size());
  for (const ProcessProfile& process : profile.processes) {
    if (ShowsRunningNativeCode(profile, process)) shows_native_code[process.host] = true;
  }
  std::vector<DriverStates> all;
  all.reserve(profile.processes.size());
  for (const ProcessProfile& process : profile.processes) {
    DriverStates& states = all.emplace_back(StatesOfDrivers(profile, process, is_of_python_3_11));
    if (!shows_native_code[process.host]) states.in_interpreter = 0;
  }
  return all;
}

}  // namespace planetrace::report
