#include "proto/analysis/idle_threads.h"

#include <algorithm>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/container/inlined_vector.h"
#include "absl/hash/hash.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "proto/analysis/code_origin.h"
#include "proto/base/contract.h"

namespace planetrace::analysis {
namespace {

// The shares of its time that an idle thread may be busy for, and must rest for. They leave room
// for the waits for a core or the GIL, which on a crowded machine make each brief waking much
// longer.
struct IdleLimits {
  double max_busy_share;
  double min_resting_share;
};
constexpr IdleLimits kIdleLimits = {0.05, 0.7};
// For a runtime's native thread in a Python process, such as a transport's event loop. A Python
// thread waits for whatever it does, and so shows that time already.
constexpr IdleLimits kRuntimeIdleLimits = {0.15, 0.5};
constexpr int64_t kMaxBusyStretchNs = 100'000'000;
// A peer that spends this share of its time in a place shows that it is normal to be there.
constexpr double kMinShareInUsualPlace = 0.2;
// A package's background thread waits a few calls below its loop. Any deeper, it is doing a job.
constexpr size_t kMaxPackageFramesAtRest = 6;
// The C library and the C++ runtime take up the first few frames of every native thread.
constexpr size_t kNativeEntryFrames = 4;

// These bound the cost of one sample, whatever a session holds.
constexpr size_t kMaxJudgedFrames = 512;
constexpr size_t kMaxJudgedTextBytes = 512;
constexpr size_t kMaxPlaces = 8;

enum class Wait {
  kEvent,     // For time to pass, or for any of several things to happen.
  kHandOver,  // On a lock, a pipe or a socket, which may hand it work or be part of some.
  kChild,
  kWork,  // In a call that is never a wait for work, such as a write.
};

Wait KindOfWait(absl::string_view call) {
  const auto is_one_of = [call](std::initializer_list<absl::string_view> prefixes) {
    return absl::c_any_of(prefixes, [call](auto prefix) { return absl::StartsWith(call, prefix); });
  };
  if (is_one_of({"wait"})) return Wait::kChild;
  if (is_one_of({"nanosleep", "clock_nanosleep", "poll", "ppoll", "select", "pselect", "epoll",
                 "accept", "pause", "rt_sig", "restart_syscall", "io_getevents", "io_uring"})) {
    return Wait::kEvent;
  }
  // A GPU driver's threads wait for its events in ioctl.
  return call.empty() || is_one_of({"futex", "read", "recv", "sem", "msgrcv", "mq_", "ioctl"})
             ? Wait::kHandOver
             : Wait::kWork;
}

bool IsFunction(const StackFrame& frame, absl::string_view file, absl::string_view name) {
  // Before Python 3.11, a method's name lacks its class.
  const absl::string_view last = frame.function.substr(frame.function.rfind('.') + 1);
  return last == name && absl::EndsWith(frame.file, file);
}

// Whether a thread or a forked process begins here. The frames above are then its parent's.
bool StartsThread(const StackFrame& frame) {
  return IsFunction(frame, "/threading.py", "_bootstrap_inner") ||
         IsFunction(frame, "/multiprocessing/process.py", "_bootstrap");
}

bool CallsThreadFunction(const StackFrame& frame) {
  return IsFunction(frame, "/threading.py", "run") ||
         IsFunction(frame, "/multiprocessing/process.py", "run");
}

// A task that is the job's own code shows by its file. These show one that is a package's.
bool RunsTask(const StackFrame& frame) {
  return IsFunction(frame, "/concurrent/futures/thread.py", "run") ||
         IsFunction(frame, "/_utils/fetch.py", "fetch");
}

bool WaitsForHandOver(const StackFrame& frame) {
  return IsFunction(frame, "/threading.py", "wait") ||
         IsFunction(frame, "/selectors.py", "select") ||
         IsFunction(frame, "/socket.py", "accept") ||
         IsFunction(frame, "/multiprocessing/connection.py", "_recv") ||
         IsFunction(frame, "/multiprocessing/synchronize.py", "__enter__") ||
         IsFunction(frame, "/multiprocessing/queues.py", "get");
}

// What a stack says, from the function that its thread was started in down.
struct StackOutline {
  uint64_t entry = 0;
  uint64_t hash = 0;
  bool has_python = false;
  bool is_in_task = false;
  size_t job_functions = 0;  // A function that calls itself counts once.
  size_t package_frames = 0;
  bool ends_in_hand_over = false;
  bool ends_in_package = false;  // The innermost frame outside the standard library is a package's.
};

StackOutline OutlineOfNative(std::span<const StackFrame> frames) {
  StackOutline outline;
  for (size_t i = 0; i < frames.size(); ++i) {
    outline.hash = absl::HashOf(outline.hash, frames[i].function.substr(0, kMaxJudgedTextBytes));
    if (i < kNativeEntryFrames) outline.entry = outline.hash;
  }
  return outline;
}

// Native frames are passed over where there are Python ones, since not every sample has them.
StackOutline OutlineOf(std::span<const StackFrame> frames) {
  StackOutline outline;
  absl::string_view last_job_function;
  for (StackFrame frame : frames) {
    if (frame.kind != FrameKind::kPython) continue;
    frame.function = frame.function.substr(0, kMaxJudgedTextBytes);
    frame.file = frame.file.substr(0, kMaxJudgedTextBytes);
    outline.has_python = true;
    if (StartsThread(frame)) {
      outline = {.has_python = true};
      continue;
    }
    if (outline.entry == 0 && CallsThreadFunction(frame)) continue;
    const CodeOrigin origin = OriginOfPythonFile(frame.file);
    const bool is_jobs = origin == CodeOrigin::kJob;
    const bool is_called_back = is_jobs && outline.entry != 0 && outline.job_functions == 0;
    outline.is_in_task = outline.is_in_task || is_called_back || RunsTask(frame);
    outline.hash = absl::HashOf(outline.hash, frame.function, is_jobs ? frame.line : 0);
    if (outline.entry == 0) outline.entry = absl::HashOf(frame.function, frame.first_line);
    if (is_jobs && (outline.job_functions == 0 || frame.function != last_job_function)) {
      ++outline.job_functions;
      last_job_function = frame.function;
    }
    outline.package_frames += origin == CodeOrigin::kPackage ? 1 : 0;
    outline.ends_in_hand_over = WaitsForHandOver(frame);
    if (origin != CodeOrigin::kStandardLibrary) outline.ends_in_package = !is_jobs;
  }
  return outline.has_python ? outline : OutlineOfNative(frames);
}

bool IsRest(const StackOutline& stack, Wait wait) {
  if (wait == Wait::kWork || stack.is_in_task) return false;
  if (wait == Wait::kChild || stack.ends_in_hand_over) return true;
  if (stack.job_functions == 0) return stack.package_frames <= kMaxPackageFramesAtRest;
  return stack.job_functions == 1 && !stack.ends_in_package && wait == Wait::kEvent;
}

bool IsAtLeast(int64_t part_ns, double share, int64_t all_ns) {
  return static_cast<double>(part_ns) >= share * static_cast<double>(all_ns);
}

}  // namespace

void ThreadHabits::Add(const StackTable& stacks, const Sample& sample, int64_t ns) {
  absl::InlinedVector<StackFrame, 64> frames;
  for (uint32_t stack = sample.stack; stack != 0 && frames.size() < kMaxJudgedFrames;
       stack = stacks.CallerOf(stack)) {
    frames.push_back(stacks.InnermostOf(stack));
  }
  std::reverse(frames.begin(), frames.end());
  Add({frames.data(), frames.size()}, sample, ns);
}

void ThreadHabits::Add(std::span<const StackFrame> frames, const Sample& sample, int64_t ns) {
  // The sums then hold centuries, even of rows that overlap in a damaged session.
  ns = std::clamp<int64_t>(ns, 0, INT64_MAX / 2 - all_ns_);
  const StackOutline stack = OutlineOf(frames);
  all_ns_ += ns;
  has_run_task_ = has_run_task_ || stack.is_in_task;
  if (entry_ == 0 || (stack.has_python && !has_python_)) entry_ = stack.entry;
  has_python_ = has_python_ || stack.has_python;

  const bool is_blocked = sample.activity == ThreadActivity::kBlocked;
  if (is_blocked && IsRest(stack, KindOfWait(sample.system_call))) {
    resting_ns_ += ns;
    busy_since_rest_ns_ = 0;
  } else if (is_blocked || sample.activity == ThreadActivity::kRunning) {
    busy_ns_ += ns;
    busy_since_rest_ns_ += ns;
    longest_busy_ns_ = std::max(longest_busy_ns_, busy_since_rest_ns_);
  }
  if (!is_blocked) return;

  blocked_ns_ += ns;
  auto place = absl::c_find_if(places_, [&](const Place& one) { return one.hash == stack.hash; });
  if (place == places_.end()) {
    if (places_.size() < kMaxPlaces) places_.emplace_back();
    place = absl::c_min_element(places_, [](auto& a, auto& b) { return a.ns < b.ns; });
    *place = {.hash = stack.hash,
              .is_standard = stack.has_python && stack.job_functions + stack.package_frames == 0};
  }
  place->ns += ns;
  place->longest_ns = std::max(place->longest_ns, ns);
}

bool ThreadHabits::RestsMostly(bool is_runtime_thread) const {
  const IdleLimits limits = is_runtime_thread ? kRuntimeIdleLimits : kIdleLimits;
  return !has_run_task_ && longest_busy_ns_ <= kMaxBusyStretchNs &&
         IsAtLeast(resting_ns_, limits.min_resting_share, all_ns_) &&
         IsAtLeast(all_ns_ - busy_ns_, 1 - limits.max_busy_share, all_ns_);
}

bool ObservedThread::MayIdle() const {
  if (drives_job || habits.all_ns_ == 0) return false;
  // A launcher's work is to wait for the ranks, however it goes about that.
  if (is_of_launcher)
    return IsAtLeast(habits.blocked_ns_, kIdleLimits.min_resting_share, habits.all_ns_);
  return habits.RestsMostly(/*is_runtime_thread=*/!habits.has_python_);
}

ObservedThread ObserveThread(const v1::Process& process, int process_number, const LineInfo& line) {
  const bool is_of_launcher = process.role() == kLauncherRole;
  return {
      .process = process_number,
      .job = absl::HashOf(process.job(), process.role()),
      .name = line.name,
      .drives_job = line.id == process.pid() && !is_of_launcher && process.role() != kWorkerRole,
      .is_of_launcher = is_of_launcher};
}

// Compares each thread with its peers, which are the job's threads that began in the same function.
class IdleJudge {
 public:
  explicit IdleJudge(std::span<const ObservedThread> threads) {
    for (const ObservedThread& thread : threads) {
      const ThreadHabits& habits = thread.habits;
      if (habits.has_python_) python_processes_.insert(thread.process);
      const uint64_t peers = PeersOf(thread);
      ++peer_counts_[peers];
      for (const ThreadHabits::Place& place : habits.places_) {
        if (IsAtLeast(place.ns, kMinShareInUsualPlace, habits.all_ns_)) {
          ++visitors_[{peers, place.hash}];
        }
      }
    }
  }

  bool IsIdle(const ObservedThread& thread) {
    if (!thread.MayIdle()) return false;
    const auto& places = thread.habits.places_;
    const ThreadHabits::Place& home =
        *absl::c_max_element(places, [](auto& a, auto& b) { return a.ns < b.ns; });
    if (!python_processes_.contains(thread.process) && !thread.is_of_launcher) {
      // Native frames do not say which of two waits is for work, so a long stay in a second place
      // may be work.
      const bool stays_elsewhere = absl::c_any_of(places, [&](auto& place) {
        return &place != &home && place.hash != 0 && place.longest_ns > kMaxBusyStretchNs;
      });
      if (stays_elsewhere || !thread.habits.RestsMostly(/*is_runtime_thread=*/false)) return false;
    }
    if (home.hash == 0 || home.is_standard) return true;
    const uint64_t peers = PeersOf(thread);
    return 2 * visitors_[{peers, home.hash}] > peer_counts_[peers];
  }

 private:
  static uint64_t PeersOf(const ObservedThread& thread) {
    // The frames at which native threads begin often have no names, so the thread's name helps.
    std::string name = thread.habits.has_python_ ? "" : thread.name;
    std::erase_if(name, absl::ascii_isdigit);
    return absl::HashOf(thread.job, thread.habits.entry_, name);
  }

  absl::flat_hash_set<int> python_processes_;
  absl::flat_hash_map<uint64_t, size_t> peer_counts_;
  absl::flat_hash_map<std::pair<uint64_t, uint64_t>, size_t> visitors_;  // By peers and place.
};

std::vector<bool> FindIdleThreads(std::span<const ObservedThread> threads) {
  IdleJudge judge(threads);
  std::vector<bool> is_idle;
  is_idle.reserve(threads.size());
  for (const ObservedThread& thread : threads) is_idle.push_back(judge.IsIdle(thread));
  return is_idle;
}

}  // namespace planetrace::analysis
