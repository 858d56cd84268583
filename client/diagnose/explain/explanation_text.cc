#include "client/diagnose/explain/explanation_text.h"

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/diagnose/number_text.h"
#include "proto/base/text.h"
#include "proto/xplane/faults.h"

namespace planetrace::report::explain {
namespace {

constexpr size_t kMaxFaultsShown = 2;
constexpr double kSpillShare = 0.01;
constexpr size_t kMaxNativeNameBytes = 60;

std::string About(double ns) { return absl::StrCat("about ", TimeText(ns)); }

// A C++ function's name can fill a screen.
std::string ShortNativeName(const std::string& name) {
  const NativeName parts = SplitNativeName(name);
  if (parts.library.empty() || parts.function.size() <= kMaxNativeNameBytes) return name;
  const size_t end = std::min(parts.function.find_first_of("<(", 1), kMaxNativeNameBytes);
  return absl::StrCat(ValidUtf8(parts.function.substr(0, end)), "... (", parts.library, ")");
}

}  // namespace

RootCause CauseOfState(State state) {
  if (state == State::kIo) return RootCause::kIo;
  if (state == State::kNetwork) return RootCause::kNetwork;
  return state == State::kMemory ? RootCause::kMemory : RootCause::kCode;
}

std::string AdviceOn(RootCause cause, const std::string& place) {
  switch (cause) {
    case RootCause::kLoader:
      return absl::StrCat("Speed up ", place,
                          ", check the storage that it reads, or give the loader more workers.");
    case RootCause::kIo:
      return absl::StrCat("Check the storage that ", place,
                          " uses, or do its reading and writing in the background.");
    case RootCause::kNetwork:
      return absl::StrCat("Check the service that ", place,
                          " waits for, or call it in the background.");
    case RootCause::kMemory:
      return absl::StrCat("Leave more memory free, or have ", place,
                          " reuse its buffers and keep its data in memory.");
    case RootCause::kGc:
      return "Call gc.freeze() after start-up, or gc.disable() and collect at the same step on "
             "every rank.";
    case RootCause::kCompile:
      return "Keep shapes fixed or mark them dynamic; TORCH_LOGS=recompiles or JAX_LOG_COMPILES=1 "
             "says what changed.";
    default:
      return absl::StrCat("Make ", place, " faster, or move it into the background.");
  }
}

Writer::Writer(StackTraits& traits, int process, size_t stalls, Finding& finding)
    : traits_(traits),
      profile_(traits.profile()),
      process_(profile_.processes[process]),
      stalls_(stalls),
      finding_(finding) {}

std::string Writer::Says(absl::string_view verb) const {
  if (stalls_ > 1) return absl::StrCat("The slow steps ", verb);
  return absl::StrCat(stalls_ == 0 ? "It " : "The slow step ", verb, "s");
}

std::string Writer::Against(double usual_ns) const {
  // In a sentence, a bare 0 reads like a count.
  const std::string usual = usual_ns == 0 ? "0 ms" : TimeText(usual_ns);
  if (stalls_ == 0) return absl::StrCat(", against the others' ", usual, ".");
  return absl::StrCat(", against ", usual,
                      stalls_ == 1 ? " in a usual step." : " in as many usual steps.");
}

void Writer::Conclude(RootCause cause, absl::string_view ending, std::string advice) {
  finding_.cause = cause;
  absl::StrAppend(&finding_.summary, ending);
  finding_.advice = std::move(advice);
  if (cause == RootCause::kIo || cause == RootCause::kLoader) AddFaults({fault::kIoPressure});
  if (cause == RootCause::kMemory) AddFaults({fault::kMemoryPressure});
}

bool Writer::AddFaults(std::initializer_list<absl::string_view> kinds) {
  const auto& sums = profile_.faults.sums();
  size_t shown = 0;
  bool is_own = false;
  for (auto at = sums.lower_bound({.host = process_.host});
       at != sums.end() && at->first.host == process_.host && shown < kMaxFaultsShown; ++at) {
    const auto& [kind, sum] = *at;
    if (!sum.concerns_job || std::ranges::find(kinds, kind.name) == kinds.end()) continue;
    // A label may have grown since, as to "rank 3 of job 2".
    const bool has_it = absl::StartsWith(process_.label + " ", sum.first_process + " ");
    if (sum.processes == 1 && !has_it) continue;
    is_own = is_own || (sum.processes == 1 && has_it);
    ++shown;
    finding_.evidence.push_back(absl::StrCat(
        "On ", profile_.hosts[process_.host].name, ", ", kind.source, " shows ", kind.name,
        kind.xid ? absl::StrCat(" ", *kind.xid) : "",
        kind.reason.empty() ? "" : absl::StrCat(" (", kind.reason, ")"),
        sum.amount.lasted_ps > 0 ? absl::StrCat(" for ", TimeText(ToNs(sum.amount.lasted_ps)))
                                 : absl::StrCat(" ", Plural(sum.amount.count, "time")),
        "."));
  }
  return is_own;
}

Cause Writer::CauseOf(const FunctionExcess& found, const char* view) {
  const double own_ns = found.times.own.work_ns() + found.times.own[State::kCore];
  const double usual_ns = found.times.usual.work_ns() + found.times.usual[State::kCore];
  // The first sample of a stall reaches back into the step before, which is no time spent there.
  const bool is_spill =
      usual_ns < kSpillShare * own_ns && usual_ns * usual_ns <= 2 * found.times.usual.work_variance;
  return {.view = view,
          .name = profile_.names[found.function],
          .stack = traits_.LabelsOf(found.stack),
          .own_ns = own_ns,
          .peers_ns = is_spill ? 0 : usual_ns,
          .is_sampled = true};
}

// "The extra time is mostly at line 5, in queue.py:154 Queue.get, blocked in futex."
std::string Writer::PlaceOf(const FunctionExcess& found) {
  std::vector<std::string> parts;
  const std::string& name = profile_.names[found.function];
  std::vector<std::string> stack = traits_.LabelsOf(found.stack);
  const auto own = std::find(stack.rbegin(), stack.rend(), name);
  if (found.line > 0) {
    parts.push_back(absl::StrCat("at line ", found.line));
    if (own != stack.rend() && own != stack.rbegin() &&
        OwnerOfLabel(own[-1]) >= Owner::kStandardLibrary) {
      parts.push_back(absl::StrCat("in ", ShortFrameName(own[-1])));
    }
  }
  if (OwnerOfLabel(name) != Owner::kJob && own != stack.rend()) {
    stack.erase(own.base(), stack.end());
    const std::string caller = MostTellingFrame(stack);
    if (OwnerOfLabel(caller) == Owner::kJob) {
      parts.push_back(absl::StrCat("called from ", ShortFrameName(caller)));
    }
  }
  if (found.state == State::kRunning) {
    std::vector<std::string> native;
    native.reserve(found.native.size());
    for (const std::string& one : found.native) native.push_back(ShortNativeName(one));
    parts.push_back(
        absl::StrCat("running", native.empty() ? "" : " ", absl::StrJoin(native, " and ")));
  } else if (!found.system_call.empty()) {
    parts.push_back(absl::StrCat("blocked in ", found.system_call));
  } else {
    parts.emplace_back(found.state == State::kMemory ? "waiting for memory" : "blocked");
  }
  return absl::StrCat("The extra time is mostly ", absl::StrJoin(parts, ", "), ".");
}

void Writer::Kernels(const KernelExcess& kernels) {
  const Cause& cause = kernels.cause;
  finding_.evidence.push_back(absl::StrCat(
      stalls_ == 0 ? "Its GPU spends " : "One run takes ", TimeText(cause.own_ns), " in ",
      cause.name,
      stalls_ == 0 ? Against(cause.peers_ns)
                   : absl::StrCat(", against ", TimeText(cause.peers_ns), " for most.")));
  finding_.causes = {cause};
  const std::string ending = absl::StrCat(", in ", cause.name);
  if (kernels.is_more_work) {
    finding_.evidence.push_back(
        absl::StrFormat("It runs more kernels or other ones, which take %.2f times as long in all.",
                        kernels.ratio));
    return Conclude(RootCause::kCode, ending, "Share the work more evenly between the ranks.");
  }
  if (stalls_ == 0) {
    finding_.evidence.push_back(
        absl::StrFormat("It runs the same kernels, which take %.2f times as long.", kernels.ratio));
  }
  AddFaults({fault::kGpuThrottled, fault::kXid, fault::kEccError});
  Conclude(RootCause::kGpu, ending,
           "Check that GPU's clocks, temperature and other users with nvidia-smi, and that its "
           "inputs are no larger than usual.");
}

void Writer::Pause(RootCause cause, double own_ns, double usual_ns) {
  const char* name = cause == RootCause::kGc ? "garbage collection" : "compilation";
  finding_.evidence.push_back(
      absl::StrCat(Says("spend"), " ", TimeText(own_ns), " in ", name, Against(usual_ns)));
  finding_.causes = {{"pauses", name, {name}, own_ns, usual_ns}};
  const bool is_said = absl::StrContains(absl::AsciiStrToLower(finding_.summary), name);
  Conclude(cause, is_said ? "" : absl::StrCat(", in ", name), AdviceOn(cause, ""));
}

void Writer::AlsoIn(const FunctionExcess& found) {
  finding_.causes.push_back(CauseOf(found, "code"));
  finding_.evidence.push_back(
      absl::StrCat("That is mostly set off in ", ShortFrameName(finding_.causes.back().name),
                   found.line > 0 ? absl::StrCat(", at line ", found.line) : "", "."));
}

void Writer::Loading(double own_ns, double usual_ns) {
  finding_.evidence.push_back(
      absl::StrCat(Says("wait"), " ", TimeText(own_ns), " for batches", Against(usual_ns)));
}

void Writer::Function(const FunctionExcess& found, Threads threads, bool is_loading) {
  const char* view = threads == Threads::kDrivers   ? "code"
                     : threads == Threads::kWorkers ? "workers"
                                                    : "threads";
  const Cause cause = CauseOf(found, view);
  const std::string name = ShortFrameName(cause.name);
  const std::string subject = threads == Threads::kDrivers   ? Says("spend")
                              : threads == Threads::kWorkers ? "Its workers spend"
                              : found.thread.empty()         ? "It waits for a thread that spends"
                                                     : absl::StrCat("It waits for the thread ",
                                                                    found.thread, ", which spends");
  finding_.evidence.push_back(
      absl::StrCat(subject, " ", About(cause.own_ns), " in ", name, Against(cause.peers_ns)));
  finding_.evidence.push_back(PlaceOf(found));
  finding_.causes = {cause};
  const RootCause root = is_loading ? RootCause::kLoader : CauseOfState(found.state);
  Conclude(root, absl::StrCat(", in ", name), AdviceOn(root, name));
}

void Writer::Calls(std::vector<Cause> causes, bool is_loading) {
  for (const Cause& cause : causes) {
    finding_.evidence.push_back(absl::StrCat(
        cause.view == "workers" ? "Its workers spend" : Says("spend"), " ", TimeText(cause.own_ns),
        " in ", DescribeStack(cause.stack), Against(cause.peers_ns)));
  }
  const std::string name = ShortFrameName(causes[0].name);
  uint16_t marks = 0;
  for (const std::string& frame : causes[0].stack) marks |= MarksOfLabel(frame);
  const bool loads =
      is_loading || (marks & kInLoader) != 0 || absl::StrContains(name, "enumerate(DataLoader)");
  const RootCause root = loads                        ? RootCause::kLoader
                         : (marks & kInCompiler) != 0 ? RootCause::kCompile
                                                      : RootCause::kCode;
  finding_.causes = std::move(causes);
  Conclude(root, absl::StrCat(", in ", name), AdviceOn(root, name));
}

void Writer::Loader() {
  Conclude(RootCause::kLoader, ", for lack of data", AdviceOn(RootCause::kLoader, "the dataset"));
}

void Writer::Gil(const Difference& total, const std::optional<FunctionExcess>& holder) {
  finding_.evidence.push_back(absl::StrCat(Says("wait"), " ", About(total.own[State::kGil]),
                                           " for the GIL", Against(total.usual[State::kGil])));
  if (!holder) {
    return Conclude(RootCause::kGil, ", for lack of the GIL",
                    "Move the work of its other Python threads into a process of their own.");
  }
  finding_.causes = {CauseOf(*holder, "gil")};
  const std::string name = ShortFrameName(finding_.causes[0].name);
  const std::string thread =
      holder->thread.empty() ? "another thread" : absl::StrCat("the thread ", holder->thread);
  finding_.evidence.push_back(
      absl::StrCat("Meanwhile ", thread, " holds it in ", name,
                   holder->line > 0 ? absl::StrCat(", at line ", holder->line) : "", "."));
  Conclude(RootCause::kGil, absl::StrCat(", as the GIL is held in ", name),
           absl::StrCat("Move ", name, " from ", thread,
                        " into a process of its own, or run it less often."));
}

void Writer::Contention(const Difference& drivers, const Difference* others) {
  const Difference& times = others == nullptr ? drivers : *others;
  finding_.evidence.push_back(absl::StrCat(
      others == nullptr ? Says("wait") : "The threads and workers that it depends on wait", " ",
      About(times.own[State::kCore]), " for a core",
      times.own[State::kCore] > times.usual[State::kCore]
          ? Against(times.usual[State::kCore])
          : ", on a machine that is crowded throughout."));
  const bool is_limited = AddFaults({fault::kCpuThrottled});
  Conclude(RootCause::kCpuContention, ", for lack of a core",
           is_limited ? "Raise its cgroup's CPU limit, or have it run fewer threads."
                      : "Find what else runs on its cores, and give it cores of its own or a "
                        "higher CPU limit.");
}

void Writer::PageFaults(const Difference& total) {
  finding_.evidence.push_back(absl::StrCat(Says("wait"), " ", About(total.own[State::kMemory]),
                                           " for page faults and allocations",
                                           Against(total.usual[State::kMemory])));
  Conclude(RootCause::kMemory, ", waiting for memory",
           "Leave more memory free on its host, and check whether that swaps.");
}

void Writer::SlowerEverywhere(const Difference& total) {
  finding_.evidence.push_back(absl::StrCat(Says("work"), " for ", About(total.own.work_ns()),
                                           Against(total.usual.work_ns())));
  finding_.evidence.emplace_back("Its functions are slower alike, so none of them is the cause.");
  const bool is_limited = AddFaults({fault::kCpuThrottled});
  Conclude(is_limited ? RootCause::kCpuContention : RootCause::kUnknown, "",
           "Check its CPU's clock and limit, what shares its cores and memory, and that its inputs "
           "are no larger than usual.");
}

void Writer::Unknown(bool has_samples) {
  const bool has_stacks = has_samples || !process_.code_times.empty();
  finding_.evidence.push_back(absl::StrCat("No one function, scope or kernel explains it.",
                                           has_stacks ? "" : " None of its stacks were recorded."));
  const bool is_limited = AddFaults({fault::kCpuThrottled, fault::kGpuThrottled, fault::kXid,
                                     fault::kMemoryPressure, fault::kIoPressure});
  Conclude(RootCause::kUnknown, "",
           is_limited   ? "Mend the fault of its machine, and capture again."
           : has_stacks ? "Capture for longer while it is slow, which gives more samples to go by."
                        : "Capture it with planetrace while it is slow, which samples its stacks.");
}

}  // namespace planetrace::report::explain
