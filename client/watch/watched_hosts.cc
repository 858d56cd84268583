#include "client/watch/watched_hosts.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "client/session/jobs.h"

namespace planetrace {
namespace {

void ShiftTimes(int64_t daemon_now_ns, int64_t now_ns, WatchedProcess& one) {
  // 0 stands for never. A daemon's figures are not trusted to be small.
  const auto shifted = [&](int64_t ns) -> int64_t {
    const double age_ns = static_cast<double>(daemon_now_ns) - static_cast<double>(ns);
    return ns == 0 ? 0 : now_ns - static_cast<int64_t>(std::clamp(age_ns, 0.0, 1e18));
  };
  v1::Progress& progress = one.progress;
  progress.set_since_ns(shifted(progress.since_ns()));
  progress.set_ended_ns(shifted(progress.ended_ns()));
  progress.set_progress_ns(shifted(progress.progress_ns()));
  for (v1::Progress::Step& step : *progress.mutable_slow_steps()) {
    step.set_start_ns(shifted(step.start_ns()));
  }
  if (!one.process.has_exit()) return;
  v1::Exit& exit = *one.process.mutable_exit();
  exit.set_time_ns(shifted(exit.time_ns()));
  exit.set_exception_time_ns(shifted(exit.exception_time_ns()));
}

}  // namespace

std::vector<WatchedProcess> WatchedHosts::Read(std::vector<v1::ListProcessesResponse> answers,
                                               int64_t now_ns) {
  v1::Manifest listing;
  for (v1::ListProcessesResponse& answer : answers)
    listing.add_hosts()->Swap(answer.mutable_host());
  v1::Manifest reconciled = listing;
  ReconcileJobNames(reconciled);
  const auto is_lost = [](const auto& answer) { return answer.daemon_id().empty(); };
  if (std::ranges::none_of(answers, is_lost)) job_names_.clear();
  for (int i = 0; i < listing.hosts_size(); ++i) {
    for (int j = 0; j < listing.hosts(i).processes_size(); ++j) {
      v1::Process& process = *listing.mutable_hosts(i)->mutable_processes(j);
      const std::string own = absl::StrCat(process.world_size(), " ", process.job());
      process.set_job(
          job_names_
              .try_emplace({listing.hosts(i).name(), own}, reconciled.hosts(i).processes(j).job())
              .first->second);
    }
  }
  std::vector<WatchedProcess> processes;
  for (int i = 0; i < listing.hosts_size(); ++i) {
    const v1::HistoryStatus& history = answers[i].history();
    std::map<uint32_t, const v1::Progress*> progress;
    for (const v1::Progress& one : history.progress()) progress[one.process_id()] = &one;
    for (const v1::Process& process : listing.hosts(i).processes()) {
      if (!progress.contains(process.id())) continue;
      processes.push_back({absl::StrCat(answers[i].daemon_id(), "/", process.id()),
                           listing.hosts(i).name(), process, *progress[process.id()]});
      ShiftTimes(history.now_ns(), now_ns, processes.back());
    }
  }
  return processes;
}

}  // namespace planetrace
