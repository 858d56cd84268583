#include "server/capture/unreached_agents.h"

#include <set>

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "proto/base/contract.h"
#include "proto/base/text.h"
#include "server/agents/agent_hub.h"
#include "server/capture/container_view.h"
#include "server/counters/kernel_files.h"
#include "server/outside/process_status.h"
#include "server/outside/process_table.h"

namespace planetrace {
namespace {

// Many times the pause between an agent's tries, since its machine may be crowded.
constexpr int64_t kHangUpLifeNs = 3'000'000'000;
constexpr size_t kMostPidsNamed = 8;

// The pids that have each uid and reason.
using PidsByReason = std::map<std::pair<uid_t, std::string>, std::vector<pid_t>>;

std::vector<std::string> DescribeUnreached(const PidsByReason& groups) {
  std::vector<std::string> texts;
  for (const auto& [key, pids] : groups) {
    const auto& [uid, reason] = key;
    if (reason.empty()) continue;
    const size_t named = std::min(pids.size(), kMostPidsNamed);
    std::string who = pids.size() == 1 ? "pid " : "pids ";
    who += absl::StrJoin(absl::MakeConstSpan(pids).first(named), ", ");
    if (named < pids.size()) absl::StrAppend(&who, " and ", pids.size() - named, " more");
    if (pids == std::vector<pid_t>{0}) who = "a process";
    texts.push_back(ValidUtf8(absl::StrCat(who, " of uid ", uid, ": ", reason)));
  }
  return texts;
}

// Its map of uids, unless it is in the daemon's user namespace or has gone.
std::optional<std::string> ForeignUidMapOf(pid_t pid) {
  const absl::StatusOr<std::string> map = ReadFile(ProcFolderOf(pid) / "uid_map", 1 << 20);
  if (!map.ok() || *map == KernelText("/proc/self/uid_map")) return std::nullopt;
  return *map;
}

bool HasAgentThread(pid_t pid) {
  const std::filesystem::path tasks = ProcFolderOf(pid) / "task";
  const auto is_agents = [](const std::filesystem::path& task) {
    return KernelText(task / "comm") == "planetrace\n";
  };
  // All threads of the client have that name, and its main one too.
  return !is_agents(tasks / absl::StrCat(pid)) && absl::c_any_of(EntriesOf(tasks), is_agents);
}

// False also where the daemon lacks the right to see it.
bool HasAnotherDaemon(pid_t pid) {
  const std::string maps = ReadFile(ProcFolderOf(pid) / "maps", 16 << 20).value_or("");
  return absl::StrContains(maps, kExitPageName);
}

}  // namespace

void UnreachedAgents::NoteHangUp(const Agent& agent) {
  const int64_t now_ns = clock_.SteadyNs();
  const absl::MutexLock lock(&mutex_);
  if (now_ns >= next_sweep_ns_) {
    std::erase_if(last_hang_up_ns_,
                  [now_ns](const auto& one) { return now_ns - one.second > kHangUpLifeNs; });
    next_sweep_ns_ = now_ns + kHangUpLifeNs;
  }
  const Peer peer(agent.uid(), agent.host_pid());
  if (last_hang_up_ns_.size() < AgentHub::kMaxAgents || last_hang_up_ns_.contains(peer)) {
    last_hang_up_ns_[peer] = now_ns;
  }
}

void UnreachedAgents::NoteHello(const Agent& agent) {
  const absl::MutexLock lock(&mutex_);
  last_hang_up_ns_.erase({agent.uid(), agent.host_pid()});
}

std::string UnreachedAgents::WhyRefusing(Peer peer) const {
  const auto [uid, pid] = peer;
  if (uid == geteuid()) return "";
  std::optional<uid_t> daemon_uid = geteuid();  // As the process sees it.
  if (const auto map = ForeignUidMapOf(pid)) daemon_uid = UidInside(*map, geteuid());
  if (daemon_uid.value_or(0) != 0) {
    return absl::StrCat(
        "its agent refuses this daemon, which is neither root's nor its own user's: "
        "start the job with PLANETRACE_DAEMON_UID=",
        *daemon_uid);
  }
  // An agent would have obeyed root, had it seen that.
  if (daemon_uid && pid != 0) return "";
  return absl::StrCat(
      "its agent refuses this daemon, whose user looks like any stranger from its user namespace, "
      "as in a rootless container: ",
      runtime_dir_ == kSystemRuntimeDir
          ? "upgrade the job's agent, and let only root write to /run and /run/planetrace"
          : "run root's daemon in /run/planetrace (--all-users), or one as the job's user",
      "; or, if no stranger can write to the daemon's folder, name that in the job's "
      "PLANETRACE_RUNTIME_DIR and set PLANETRACE_DAEMON_UID=",
      OverflowUid());
}

std::vector<std::string> UnreachedAgents::Refusing(const ProcessFilter& filter) const {
  std::map<Peer, int64_t> hang_ups;
  {
    const absl::MutexLock lock(&mutex_);
    hang_ups = last_hang_up_ns_;
  }
  PidsByReason groups;
  for (const auto& [peer, time_ns] : hang_ups) {
    const auto [uid, pid] = peer;
    if (clock_.SteadyNs() - time_ns > kHangUpLifeNs || !filter.MayMatch(uid, pid)) continue;
    if (pid != 0 && !ReadProcessStatus(ProcFolderOf(pid))) continue;
    groups[{uid, WhyRefusing(peer)}].push_back(pid);
  }
  return DescribeUnreached(groups);
}

std::string UnreachedAgents::WhyCutOff(Peer peer) const {
  const auto [uid, pid] = peer;
  std::error_code error;
  const std::string folder = std::filesystem::canonical(runtime_dir_, error);
  if (!SeesFolder(KernelText(ProcFolderOf(pid) / "mountinfo"), KernelText("/proc/self/mountinfo"),
                  folder)) {
    return absl::StrCat(
        "its agent cannot see this daemon's folder from its container: unless it has "
        "a daemon of its own, mount ",
        folder,
        " there, as with srun's "
        "--container-mounts, or --mount of enroot and --bind of Apptainer");
  }
  const std::optional<std::string> map = ForeignUidMapOf(pid);
  if (map && uid == geteuid() && runtime_dir_ == UserRuntimeDir() && UidInside(*map, uid) != uid) {
    return absl::StrCat(
        "it has another uid in its container, so its agent looks in another folder: "
        "start the job with PLANETRACE_RUNTIME_DIR=",
        folder);
  }
  return "";
}

std::vector<std::string> UnreachedAgents::CutOff(
    const ProcessFilter& filter, const std::vector<std::shared_ptr<Agent>>& connected) const {
  std::set<pid_t> connected_pids;
  for (const auto& agent : connected) connected_pids.insert(agent->host_pid());
  ProcessTable table;
  table.Refresh();
  PidsByReason groups;
  for (const auto& [pid, entry] : table.entries()) {
    if (connected_pids.contains(pid)) continue;
    const std::optional<ProcessStatus> status = ReadProcessStatus(ProcFolderOf(pid));
    if (!status || !filter.MaySee(status->uid.effective) || !HasAgentThread(pid)) continue;
    const uid_t uid = status->uid.effective;
    std::string reason = filter.MayMatch(uid, pid) ? WhyCutOff({uid, pid}) : "";
    if (!reason.empty() && !HasAnotherDaemon(pid)) groups[{uid, std::move(reason)}].push_back(pid);
  }
  return DescribeUnreached(groups);
}

}  // namespace planetrace
