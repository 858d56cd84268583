#include "client/diagnose/hangs/hang_causes.h"

#include <set>

#include "absl/strings/str_cat.h"
#include "client/diagnose/number_text.h"
#include "proto/base/exit_text.h"
#include "proto/xplane/faults.h"
#include "proto/xplane/xid_meaning.h"

namespace planetrace::report::hang {
namespace {

struct Holdup {
  RootCause cause;
  std::string state;   // Completes "It is ...".
  std::string advice;  // Goes on with the line.
};

Holdup HoldupOf(const Profile& profile, const Place& place) {
  static const LazyRE2 kFileCall = {
      "p?(read|write)v?(64|2)?|open(at2?)?|close|f(data)?sync|.*stat.*|getdents.*|flock|fcntl|"
      "rename.*|mkdir.*|unlink.*|sendfile|io_.*"};
  static const LazyRE2 kSocketCall = {"recv.*|send(to|msg|mmsg)|connect"};
  static const LazyRE2 kSocketFrame = {R"(/(socket|ssl)\.py:)"};
  static const LazyRE2 kHandOver = {R"(/threading\.py:\d+ \S*(wait|join)$)"};
  static const LazyRE2 kGpuWait = {"^cu(da)?(Stream|Event|Ctx|Device)Synchronize"};
  static const LazyRE2 kSleepCall = {".*sleep"};
  static const LazyRE2 kChildCall = {"wait(4|id)"};
  const std::string call = SystemCallOf(profile, place);
  const std::string named = call.empty() ? "" : absl::StrCat(" (", call, ")");
  if (IsCompiling(profile, place)) {
    return {RootCause::kCompile, "compiling", "Compile before training, or on all ranks at once:"};
  }
  if (place.is_moving) {
    return {RootCause::kCode, "busy with other work",
            "Shorten that work, or see that the other ranks need not wait for it:"};
  }
  if (place.MayWait() && HasFrame(profile, place, *kGpuWait)) {
    return {RootCause::kUnknown, "waiting for its GPU",
            "Look for a kernel that does not end, or a collective that lacks a peer, among the "
            "work that is launched before"};
  }
  if (place.MayWait()) {
    return {RootCause::kUnknown, "waiting for its GPU, or for something else that we do not see",
            "Check its GPU with nvidia-smi, and look for a store or a group that it waits on at"};
  }
  if (!place.is_sampled) return {RootCause::kCode, "", "Find out why this does not return:"};
  if (!place.IsBlocked()) {
    return {RootCause::kCode, "running", "Look for a loop that does not end at"};
  }
  if (call == "futex" && HasFrame(profile, place, *kHandOver)) {
    return {RootCause::kCode, "waiting for another thread",
            "While it hangs, look with planetrace stacks for a thread that has died or is stuck, "
            "and should wake"};
  }
  if (call == "futex") {
    return {RootCause::kCode, "blocked on a lock",
            "While it hangs, find with planetrace stacks which thread holds the lock, or should "
            "release it, at"};
  }
  if (RE2::FullMatch(call, *kSocketCall) || HasFrame(profile, place, *kSocketFrame)) {
    return {RootCause::kIo, "blocked on a socket" + named,
            "Check the server that does not answer, and set a timeout, at"};
  }
  if (RE2::FullMatch(call, *kFileCall)) {
    return {RootCause::kIo, "blocked on a file or a pipe" + named,
            "Check the file system or the pipe behind"};
  }
  if (RE2::FullMatch(call, *kChildCall)) {
    return {RootCause::kCode, "waiting for a child process",
            "Look at the child process, and set a timeout, at"};
  }
  if (RE2::FullMatch(call, *kSleepCall)) {
    return {RootCause::kCode, "asleep", "Find out what it sleeps or polls for at"};
  }
  return {RootCause::kCode, "blocked" + named, "Find out what it waits for at"};
}

// "blocked on a lock, in a > b > c".
std::string StateText(const Profile& profile, const Place& place) {
  const std::string state = HoldupOf(profile, place).state;
  return absl::StrCat(state, state.empty() ? "" : ", ", place.is_moving ? "mostly " : "", "in ",
                      StackText(profile, place));
}

Explanation ExplainPlace(const Profile& profile, const Place& place, const char* view, int64_t ps) {
  const Holdup holdup = HoldupOf(profile, place);
  const std::string line = LineText(profile, place);
  return {.cause = holdup.cause,
          .ending = ", in " + line,
          .evidence = {absl::StrCat("It is ", StateText(profile, place), ".")},
          .advice = absl::StrCat(holdup.advice, " ", line, "."),
          .causes = {CauseAt(profile, place, view, ps)}};
}

void ExplainGil(const Profile& profile, const ProcessProfile& process, const Member& member,
                const Interval& still, Explanation& result) {
  result.cause = RootCause::kGil;
  result.evidence = {
      absl::StrCat("It waits for the GIL, in ", StackText(profile, member.place), ".")};
  result.advice = "While it hangs, find with planetrace stacks the thread that holds the GIL.";
  const auto holder =
      std::ranges::find(process.threads, int64_t{member.place.state.detail}, &ThreadTimeline::id);
  if (holder == process.threads.end()) return;
  const Place place = PlaceOfThread(profile, *holder, still);
  if (place.frames.empty()) return;
  const std::string line = LineText(profile, place);
  result.ending = ", as the GIL is held in " + line;
  result.evidence.push_back(
      absl::StrCat("Its thread ", holder->name.empty() ? absl::StrCat(holder->id) : holder->name,
                   " holds it, and is ", StateText(profile, place), "."));
  result.advice = absl::StrCat("Make ", line, " release the GIL, or move it to another process.");
  result.causes.insert(result.causes.begin(), CauseAt(profile, place, "gil", still.ps()));
}

// Of the workers that are making a batch, the one that has stayed longest is the one that is due.
void ExplainLoader(const Profile& profile, const Job& job, const ProcessProfile& process,
                   const Interval& still, Explanation& result) {
  static const LazyRE2 kMakesBatch = {R"(/_utils/fetch\.py:)"};
  result.cause = RootCause::kLoader;
  Place stuck;
  int pid = 0;
  for (const int i : ProcessesOfRank(profile, job, process.rank)) {
    const ProcessProfile& worker = profile.processes[i];
    const bool has_ended = worker.ending && worker.ending->time_ps < still.end_ps;
    if (&worker == &process || worker.host != process.host || has_ended) continue;
    Place place = PlaceOf(profile, worker, still);
    if (HasFrame(profile, place, *kMakesBatch) && (pid == 0 || place.stay_ps > stuck.stay_ps)) {
      stuck = std::move(place);
      pid = worker.pid;
    }
  }
  if (pid == 0) return;
  const Explanation of_worker = ExplainPlace(profile, stuck, "workers", still.ps());
  result.ending = ", as a loader worker is stuck in " + LineText(profile, stuck);
  result.evidence = {absl::StrCat("It waits for a batch from its worker, pid ", pid, ", which is ",
                                  StateText(profile, stuck), ".")};
  result.advice = of_worker.advice;
  result.causes.insert(result.causes.begin(), of_worker.causes[0]);
}

}  // namespace

Cause CauseAt(const Profile& profile, const Place& place, const char* view, int64_t ps) {
  Cause cause{.view = view,
              .name = profile.names[place.frames[TellingFrameOf(profile, place)].name],
              .own_ns = ToNs(ps),
              .is_sampled = place.is_sampled};
  const bool has_python = !std::ranges::all_of(place.frames, &Place::Frame::is_native);
  for (const Place::Frame& frame : place.frames) {
    if (!frame.is_native || !has_python) cause.stack.push_back(profile.names[frame.name]);
  }
  return cause;
}

Explanation Explain(const Profile& profile, const Job& job, const Standing& standing,
                    const Member& member) {
  const ProcessProfile& process = profile.processes[member.process];
  if (member.has_exited) {
    return {RootCause::kCode,
            ", having exited",
            {absl::StrCat("It ", ExitText(process.ending->record), " ",
                          TimeText(ToNs(standing.now_ps - process.ending->time_ps)), " before.")},
            "See that all ranks make the same number of steps, as with uneven data."};
  }
  if (member.silent_ps > 0) {
    return {RootCause::kUnknown,
            ", with no sign of life",
            {absl::StrCat("Nothing has come from it for ", TimeText(ToNs(member.silent_ps)), ".")},
            "See whether it is stopped by a signal or a debugger, or its cgroup is frozen."};
  }
  // gloo's collectives run on the host. A dump has all of its entries there, whatever ran them.
  if (member.place.frames.empty() && member.has_fallen_behind &&
      (standing.is_dump || member.open[0].device != Collective::kOnHost)) {
    return {RootCause::kGpu,
            ", on a GPU that has stopped",
            {absl::StrCat("It has ", Plural(member.open.size(), "operation"),
                          " queued, and its GPU "
                          "has not finished the first, though no rank keeps that waiting.")},
            "Look for a CUDA error in its log and for an Xid in its host's, and test that GPU."};
  }
  if (member.place.frames.empty()) {
    return {.evidence = {absl::StrCat(
                member.open.empty() ? "It has nothing queued, so its host has not made the call."
                                    : absl::StrCat("It has not finished an earlier ",
                                                   profile.names[member.open[0].name], "."),
                " None of its stacks were recorded.")},
            .advice = standing.is_dump
                          ? "Read the end of its log, or run the job again under planetrace with a "
                            "history to see its line."
                          : "While it hangs, look at its threads with planetrace stacks."};
  }
  const Interval still{std::max(standing.now_ps - member.still_ps, profile.window.start_ps),
                       standing.now_ps};
  Explanation result = ExplainPlace(profile, member.place, "code", still.ps());
  if (member.place.state.activity == ThreadActivity::kWaitingForGil) {
    ExplainGil(profile, process, member, still, result);
  } else if (IsInLoader(profile, member.place)) {
    ExplainLoader(profile, job, process, still, result);
  }
  return result;
}

RootCause CauseOfFault(const FaultTally::Kind& kind) {
  if ((kind.xid && XidCastsDoubtOnGpu(*kind.xid)) || kind.name == fault::kGpuLost ||
      (kind.name == fault::kEccError && kind.reason == fault::kUncorrected)) {
    return RootCause::kGpu;
  }
  const bool is_link = kind.name == fault::kNvlinkDown || kind.name == fault::kInfinibandDown ||
                       kind.name == fault::kInfinibandFlap;
  return is_link ? RootCause::kNetwork : RootCause::kUnknown;
}

std::string AdviceOnFault(const Profile& profile, const FaultTally::Kind& kind) {
  return absl::StrCat("Test ", kind.source, " of ", profile.hosts[kind.host].name,
                      ", and keep the job off that host if the fault comes back.");
}

void AddHardwareFault(const Profile& profile, const std::vector<int>& processes, Finding& finding) {
  std::set<int> hosts;
  for (const int i : processes) hosts.insert(profile.processes[i].host);
  for (const auto& [kind, sum] : profile.faults.sums()) {
    const RootCause cause = CauseOfFault(kind);
    if (!hosts.contains(kind.host) || !sum.concerns_job || cause == RootCause::kUnknown) continue;
    finding.evidence.push_back(
        absl::StrCat("The host ", profile.hosts[kind.host].name, " had a fault: ", kind.name,
                     kind.xid ? absl::StrCat(" ", *kind.xid) : "", " on ", kind.source, "."));
    if (finding.cause != RootCause::kUnknown) return;
    finding.cause = cause;
    finding.advice = AdviceOnFault(profile, kind);
    return;
  }
}

}  // namespace planetrace::report::hang
