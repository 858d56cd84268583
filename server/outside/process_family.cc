#include "server/outside/process_family.h"

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "proto/base/text.h"
#include "server/outside/exported_symbols.h"
#include "server/outside/mapped_programs.h"
#include "server/outside/process_status.h"
#include "tracer/launchers/launchers.h"

namespace planetrace {
namespace {

constexpr int kMostGenerations = 16;
// A launcher may start its ranks through a shell, which may start another.
constexpr int kMostShellsBetween = 3;
constexpr size_t kMostDescendantsRead = 256;

struct LaunchVariables {
  RankClaim claim;
  std::vector<std::string> all_launches;
};

void ReadLaunchVariables(const std::vector<std::string>& texts, LaunchVariables& result) {
  std::vector<const char*> variables;
  variables.reserve(texts.size() + 1);
  for (const std::string& text : texts) variables.push_back(text.c_str());
  variables.push_back(nullptr);
  const launchers::Variables environment(variables.data());
  const launchers::Launch launch = launchers::ReadLaunch(environment);
  launchers::LaunchesText one = "";
  launchers::AppendLaunch(launch, one);
  launchers::JobText job;
  launchers::NameJob(environment, launch, /*rendezvous=*/"", job);
  result.claim = {.rank = launch.rank,
                  .local_rank = launch.local_rank,
                  .world_size = launch.world_size,
                  .launch = one,
                  .job = ValidUtf8(job)};
  launchers::LaunchesText all;
  launchers::DescribeAllLaunches(environment, all);
  for (const absl::string_view text : absl::StrSplit(all, ' ', absl::SkipEmpty())) {
    result.all_launches.emplace_back(text);
  }
}

// The variables that it was started with count only where its memory cannot be read, as under Yama.
LaunchVariables LaunchVariablesOf(ProcessKey key) {
  LaunchVariables result;
  const std::string first = ReadFile(ProcFolderOf(key.pid) / "environ", 4 << 20).value_or("");
  ReadLaunchVariables(absl::StrSplit(first, '\0'), result);
  if (const absl::StatusOr<OpenProcess> process = OpenProcess::Open(key); process.ok()) {
    const std::vector<std::string> current = ReadCurrentEnvironment(*process);
    if (!current.empty()) ReadLaunchVariables(current, result);
  }
  return result;
}

// Whether Python has forked it, or spawned it through multiprocessing.
bool IsHelperOf(pid_t child, pid_t parent) {
  const std::vector<std::string> arguments = ReadArguments(child);
  const auto names_multiprocessing = [](const std::string& argument) {
    return absl::StartsWith(argument, "from multiprocessing");
  };
  return absl::c_any_of(arguments, names_multiprocessing) || arguments == ReadArguments(parent);
}

}  // namespace

// The nearest ancestor that would have an agent under `planetrace run`, which a shell would not.
const ProcessTable::Entry* ProcessFamily::StarterOf(const ProcessTable::Entry& entry) const {
  const ProcessTable::Entry* ancestor = table_.ParentOf(entry);
  for (int shells = 0; ancestor != nullptr && shells <= kMostShellsBetween; ++shells) {
    const pid_t pid = ancestor->key.pid;
    if (agents_.contains(pid) || IsNamedPython(ProcFolderOf(pid))) return ancestor;
    ancestor = table_.ParentOf(*ancestor);
  }
  return nullptr;
}

const ProcessFamily::Relative& ProcessFamily::Add(const ProcessTable::Entry& entry, int depth) {
  const pid_t pid = entry.key.pid;
  if (const auto known = relatives_.find(pid); known != relatives_.end()) return known->second;
  LaunchVariables variables = LaunchVariablesOf(entry.key);
  std::string name = NameOfLoneProcess(pid);
  Relative relative{.lineage = {absl::StrCat(pid)}};
  if (const auto agent = agents_.find(pid); agent != agents_.end()) {
    const v1::Process known = agent->second->Describe();
    name = variables.claim.job = known.job();
    variables.claim.rank = known.rank();
    variables.claim.local_rank = known.local_rank();
    variables.claim.world_size = known.world_size();
    variables.claim.rank_is_own = known.rank() != kNoRank;
  } else if (const ProcessTable::Entry* starter = StarterOf(entry);
             starter != nullptr && depth < kMostGenerations) {
    // Not every Python ancestor is a part of the job: it may be a notebook server or a supervisor.
    if (variables.claim.rank != kNoRank || agents_.contains(starter->key.pid) ||
        IsHelperOf(pid, starter->key.pid)) {
      absl::c_copy(Add(*starter, depth + 1).lineage, std::back_inserter(relative.lineage));
    }
  }
  relative.node = tree_.Place(/*uid=*/0, relative.lineage);
  tree_.SetClaim(*relative.node, variables.claim, variables.all_launches, name);
  return relatives_[pid] = std::move(relative);
}

// They tell whether it is a launcher.
void ProcessFamily::AddDescendants(const ProcessTable::Entry& entry) {
  size_t count = 0;
  for (const auto& [pid, other] : table_.entries()) {
    const ProcessTable::Entry* ancestor = table_.ParentOf(other);
    for (int i = 0; ancestor != nullptr && ancestor != &entry && i < kMostShellsBetween; ++i) {
      ancestor = table_.ParentOf(*ancestor);
    }
    if (ancestor != &entry || !IsNamedPython(ProcFolderOf(pid))) continue;
    Add(other);
    if (++count == kMostDescendantsRead) return;
  }
}

void ProcessFamily::Describe(const ProcessTable::Entry& entry, v1::Process& process) {
  const Relative& relative = Add(entry);
  AddDescendants(entry);
  tree_.Describe(*relative.node, process);
}

}  // namespace planetrace
