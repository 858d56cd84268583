#include "client/stacks/stack_groups.h"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "proto/analysis/idle_threads.h"
#include "proto/base/contract.h"

namespace planetrace {
namespace {

constexpr int64_t kNsOfOneSample = 10'000'000;

using Peers = std::pair<std::string, std::string>;  // A job and a role.

Peers PeersOf(const ThreadStack& thread) { return {thread.process->job(), thread.process->role()}; }

// "pool-*_*" for "pool-0_12".
std::string WithoutNumbers(absl::string_view name) {
  std::string pattern;
  for (size_t i = 0; i < name.size(); ++i) {
    if (!absl::ascii_isdigit(name[i])) {
      pattern += name[i];
    } else if (i == 0 || !absl::ascii_isdigit(name[i - 1])) {
      pattern += '*';
    }
  }
  return pattern;
}

std::string KindOfThread(const ThreadStack& thread) {
  return thread.is_main ? "" : WithoutNumbers(thread.name);
}

bool StartsThreads(absl::string_view library) {
  constexpr absl::string_view kRuntimes[] = {"libc.",     "libc-",     "libpthread",
                                             "libstdc++", "libc++.so", "ld-"};
  const absl::string_view name = library.substr(library.rfind('/') + 1);
  return absl::c_any_of(kRuntimes, [name](auto start) { return absl::StartsWith(name, start); });
}

// Members of one collective are at different places inside these by design: in a ring, one waits
// for its send while the next waits for its receive.
bool IsOfCollectiveLibrary(const StackFrame& frame) {
  return absl::StartsWith(frame.function, "gloo::") || absl::StartsWith(frame.function, "nccl") ||
         absl::StrContains(frame.file, "libnccl.") || absl::StrContains(frame.file, "libgloo.");
}

void AppendFrameKey(const StackFrame& frame, std::string& key) {
  absl::StrAppend(&key, frame.function.size(), " ", frame.function, frame.file.size(), " ",
                  frame.file, " ", frame.line, " ");
}

std::string PlaceOf(const ThreadStack& thread) {
  std::string place;
  for (const StackFrame& frame : thread.frames) {
    if (frame.kind == FrameKind::kPython) AppendFrameKey(frame, place);
  }
  if (!place.empty()) return place;
  const auto first = absl::c_find_if(thread.frames, [](const StackFrame& frame) {
    return frame.kind == FrameKind::kNative && !StartsThreads(frame.file);
  });
  for (auto frame = first; frame != thread.frames.end() && !IsOfCollectiveLibrary(*frame);
       ++frame) {
    if (frame->file == first->file) AppendFrameKey(*frame, place);
  }
  return place;
}

// Keeps the threads that have the most common key. Of keys that are as common, the first wins.
template <typename KeyOf>
void KeepMostCommon(std::vector<const ThreadStack*>& threads, KeyOf key_of) {
  std::vector<std::string> keys;
  absl::flat_hash_map<std::string, size_t> counts;
  for (const ThreadStack* thread : threads) ++counts[keys.emplace_back(key_of(*thread))];
  const std::string best = *std::ranges::max_element(
      keys, {}, [&counts](const std::string& key) { return counts.at(key); });
  std::vector<const ThreadStack*> kept;
  for (size_t i = 0; i < threads.size(); ++i) {
    if (keys[i] == best) kept.push_back(threads[i]);
  }
  threads = std::move(kept);
}

const ThreadStack* TypicalOf(std::vector<const ThreadStack*> threads) {
  KeepMostCommon(threads, [](const ThreadStack& thread) {
    return absl::StrCat(NameOf(thread.activity), " ", thread.system_call);
  });
  KeepMostCommon(threads, [](const ThreadStack& thread) {
    std::string key;
    for (const StackFrame& frame : thread.frames) AppendFrameKey(frame, key);
    return key;
  });
  return threads.front();
}

// One answer for each thread, from its one sample.
std::vector<bool> FindThreadsWithoutWork(std::span<const ThreadStack> threads) {
  absl::flat_hash_map<const v1::Process*, int> numbers;
  std::vector<analysis::ObservedThread> observed;
  observed.reserve(threads.size());
  for (const ThreadStack& thread : threads) {
    const int number = numbers.try_emplace(thread.process, numbers.size()).first->second;
    analysis::ObservedThread& one = observed.emplace_back(analysis::ObserveThread(
        *thread.process, number, {.id = thread.thread_id, .name = thread.name}));
    one.drives_job = thread.is_main;
    one.habits.Add(thread.frames, {.activity = thread.activity, .system_call = thread.system_call},
                   kNsOfOneSample);
  }
  return analysis::FindIdleThreads(observed);
}

void CompleteGroup(size_t peers, bool only_waits, StackGroup& group) {
  std::ranges::stable_sort(group.threads, {}, [](auto* thread) { return thread->process->rank(); });
  std::set<const v1::Process*> seen;
  for (const ThreadStack* thread : group.threads) {
    if (seen.insert(thread->process).second) group.one_per_process.push_back(thread);
  }
  const ThreadStack& typical = *(group.typical = TypicalOf(group.threads));
  group.native_frames_vary =
      absl::c_any_of(group.threads, [&](auto* thread) { return thread->frames != typical.frames; });
  const bool has_one_name =
      absl::c_all_of(group.threads, [&](auto* thread) { return thread->name == typical.name; });
  group.thread_name = has_one_name || typical.is_main ? typical.name : WithoutNumbers(typical.name);
  group.peers = peers;
  group.is_idle = only_waits && seen.size() == peers;
  group.is_odd = !only_waits && 2 * seen.size() < peers;
}

int PlaceOfRole(const std::string& role) {
  return role == kRankRole ? 0 : role == kWorkerRole ? 1 : role == kLauncherRole ? 3 : 2;
}

void SortGroups(std::vector<StackGroup>& groups) {
  std::set<std::string> jobs_with_odd_groups;
  for (const StackGroup& group : groups) {
    if (group.is_odd) jobs_with_odd_groups.insert(group.process().job());
  }
  std::ranges::stable_sort(groups, {}, [&](const StackGroup& group) {
    const v1::Process& first = *group.one_per_process.front()->process;
    return std::tuple(!jobs_with_odd_groups.contains(first.job()), absl::string_view(first.job()),
                      PlaceOfRole(first.role()), !group.is_odd, !group.typical->is_main,
                      group.is_idle, group.one_per_process.size(), first.rank());
  });
}

}  // namespace

std::vector<StackGroup> GroupStacks(std::span<const ThreadStack> threads) {
  std::vector<StackGroup> groups;
  std::map<std::tuple<Peers, std::string, std::string>, size_t> indexes;
  std::map<Peers, std::set<const v1::Process*>> processes;
  for (const ThreadStack& thread : threads) {
    const auto [entry, is_new] = indexes.try_emplace(
        {PeersOf(thread), KindOfThread(thread), PlaceOf(thread)}, groups.size());
    if (is_new) groups.emplace_back();
    groups[entry->second].threads.push_back(&thread);
    processes[PeersOf(thread)].insert(thread.process);
  }
  const std::vector<bool> lacks_work = FindThreadsWithoutWork(threads);
  for (StackGroup& group : groups) {
    const auto rests = [&](auto* thread) { return lacks_work[thread - threads.data()]; };
    // On a busy machine, a thread that only wakes for moments is often found waiting for a core.
    const auto may_rest = [&](auto* thread) {
      return rests(thread) || thread->activity == ThreadActivity::kWaitingForCore;
    };
    const bool only_waits =
        absl::c_any_of(group.threads, rests) && absl::c_all_of(group.threads, may_rest);
    CompleteGroup(processes[PeersOf(*group.threads.front())].size(), only_waits, group);
  }
  SortGroups(groups);
  return groups;
}

}  // namespace planetrace
