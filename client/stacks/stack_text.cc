#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/session/fold_hosts.h"
#include "client/stacks/stack_formats.h"
#include "proto/base/contract.h"
#include "proto/base/units.h"

namespace planetrace {
namespace {

using ThreadList = std::vector<const ThreadStack*>;

constexpr size_t kMostListedItems = 8;
// A recursion of more frames than this is shown once, with its count.
constexpr size_t kMostRepeatedFrames = 3;

std::string ShortList(const std::vector<std::string>& items) {
  if (items.size() <= kMostListedItems) return absl::StrJoin(items, ", ");
  return absl::StrCat(absl::StrJoin(items.begin(), items.begin() + kMostListedItems, ", "), " and ",
                      items.size() - kMostListedItems, " more");
}

// "ranks 0-2", "4 workers of ranks 0,1" or "launcher". Empty for processes of no role.
std::string RolesOf(const ThreadList& threads) {
  std::set<int32_t> ranks;
  std::set<const v1::Process*> processes;
  for (const ThreadStack* thread : threads) {
    processes.insert(thread->process);
    if (thread->process->rank() != kNoRank) ranks.insert(thread->process->rank());
  }
  const std::string& role = threads.front()->process->role();
  const std::string by_role = processes.size() == 1 ? role : Plural(processes.size(), role);
  if (ranks.empty()) return role == kLauncherRole ? by_role : "";
  const std::string by_rank = (ranks.size() == 1 ? "rank " : "ranks ") + BriefRanks(ranks);
  return role == kWorkerRole ? absl::StrCat(by_role, " of ", by_rank) : by_rank;
}

// "pids 41, 42 on gpu01", or for several hosts "on gpu01, gpu02" or "on gpu[01-16]".
std::string PidsAndHostsOf(const ThreadList& threads) {
  std::set<int32_t> pids;
  std::set<std::string> hosts;
  for (const ThreadStack* thread : threads) {
    pids.insert(thread->process->pid());
    hosts.insert(thread->host->name());
  }
  std::string where = "on " + BriefHosts({hosts.begin(), hosts.end()});
  if (hosts.size() > 1) return where;
  std::vector<std::string> numbers;
  numbers.reserve(pids.size());
  for (const int32_t pid : pids) numbers.push_back(absl::StrCat(pid));
  return absl::StrCat(pids.size() == 1 ? "pid " : "pids ", ShortList(numbers), " ", where);
}

std::string ShortLabelOf(const ThreadList& threads) {
  const std::string roles = RolesOf(threads);
  return roles.empty() ? PidsAndHostsOf(threads) : roles;
}

std::string StateText(const ThreadStack& thread) {
  std::string text(NameOf(thread.activity));
  if (!thread.system_call.empty()) absl::StrAppend(&text, " in ", thread.system_call);
  if (!thread.gil_holder.empty()) absl::StrAppend(&text, ", which ", thread.gil_holder, " holds");
  return text;
}

std::string ThreadsText(const StackGroup& group) {
  if (group.threads.size() == group.one_per_process.size()) return group.thread_name;
  return absl::StrCat(group.thread_name, " (", group.threads.size(), " threads)");
}

// Native frames are indented further, so that the eye can follow the Python ones alone.
std::string FrameText(const StackFrame& frame) {
  const bool is_python = frame.kind == FrameKind::kPython;
  std::string text = absl::StrCat(is_python ? "    " : "      ", frame.function);
  if (frame.file.empty()) return text;
  absl::StrAppend(&text, "  (",
                  is_python ? frame.file : frame.file.substr(frame.file.rfind('/') + 1));
  if (frame.line > 0) absl::StrAppend(&text, ":", frame.line);
  return text + ")";
}

void AppendFrameLines(const std::vector<StackFrame>& frames, std::vector<std::string>& lines) {
  if (frames.empty()) lines.emplace_back("    (no frames could be read)");
  for (size_t i = 0; i < frames.size(); ++i) {
    lines.push_back(FrameText(frames[i]));
    size_t repeats = 0;
    while (i + repeats + 1 < frames.size() && frames[i + repeats + 1] == frames[i]) ++repeats;
    if (repeats < kMostRepeatedFrames) continue;
    lines.push_back(absl::StrCat("    ... the same ", repeats, " more times"));
    i += repeats;
  }
}

void AppendGroupLines(const StackGroup& group, std::vector<std::string>& lines) {
  const std::string roles = RolesOf(group.threads);
  const std::string where = PidsAndHostsOf(group.threads);
  const size_t others = group.peers - group.one_per_process.size();
  lines.emplace_back();
  lines.push_back(absl::StrCat(roles.empty() ? where : absl::StrCat(roles, " (", where, ")"),
                               group.is_odd ? absl::StrCat(", unlike the other ", others) : ""));
  const std::string typical_state = StateText(*group.typical);
  lines.push_back(absl::StrCat("  ", ThreadsText(group), ": ", typical_state));
  std::map<std::string, ThreadList> other_states;
  for (const ThreadStack* thread : group.threads)
    other_states[StateText(*thread)].push_back(thread);
  other_states.erase(typical_state);
  for (const auto& [state, threads] : other_states) {
    absl::StrAppend(&lines.back(), "; ", ShortLabelOf(threads), ": ", state);
  }
  AppendFrameLines(group.typical->frames, lines);
  if (group.native_frames_vary) {
    lines.push_back(absl::StrCat("    (native frames vary; these are from ",
                                 ShortLabelOf({group.typical}), ")"));
  }
}

void AppendFoldedLine(std::span<const StackGroup> groups, std::vector<std::string>& lines) {
  ThreadList threads;
  std::set<std::string> names;
  for (const StackGroup& group : groups) {
    if (!group.is_idle) continue;
    threads.insert(threads.end(), group.threads.begin(), group.threads.end());
    names.insert(group.thread_name);
  }
  if (threads.empty()) return;
  lines.emplace_back();
  lines.push_back(absl::StrCat(ShortLabelOf(threads), ": ", Plural(threads.size(), "idle thread"),
                               ", which --idle shows: ", ShortList({names.begin(), names.end()})));
}

}  // namespace

std::vector<std::string> StacksAsLines(std::span<const StackGroup> groups, bool with_idle) {
  std::vector<std::string> lines;
  for (auto first = groups.begin(); first != groups.end();) {
    const v1::Process& process = first->process();
    if (first == groups.begin() || first[-1].process().job() != process.job()) {
      if (!lines.empty()) lines.emplace_back();
      lines.push_back("== " + process.command());
      if (!process.job().empty()) absl::StrAppend(&lines.back(), " (job ", process.job(), ")");
    }
    const auto end = std::find_if(first, groups.end(), [&](const StackGroup& group) {
      return group.process().job() != process.job() || group.process().role() != process.role();
    });
    for (const StackGroup& group : std::span(first, end)) {
      if (with_idle || !group.is_idle) AppendGroupLines(group, lines);
    }
    if (!with_idle) AppendFoldedLine({first, end}, lines);
    first = end;
  }
  return lines;
}

}  // namespace planetrace
