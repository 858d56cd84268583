#include "client/diagnose/hangs/places.h"

#include <map>
#include <set>
#include <span>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "proto/analysis/code_origin.h"

namespace planetrace::report::hang {
namespace {

// A thread that does not hold still is judged by this much of its past.
constexpr int64_t kRecentPs = 2 * kSecondPs;
// A loop that polls or retries has fewer stacks than this, and real work has more.
constexpr size_t kStacksOfMovingThread = 6;
// Samples and calls end a little before the window does.
constexpr int64_t kEndOfWindowPs = kSecondPs / 4;

std::vector<Place::Frame> FramesOf(const SampledStacks& stacks, StackId stack) {
  std::vector<Place::Frame> frames;
  for (; stack != kNoStack; stack = stacks[stack].caller) {
    frames.push_back({stacks[stack].name, stacks[stack].line, stacks[stack].is_native});
  }
  std::ranges::reverse(frames);
  return frames;
}

// Empty for a native frame or a built-in.
std::string FileOf(const Profile& profile, const Place::Frame& frame) {
  return frame.is_native ? "" : analysis::ParseFrameName(profile.names[frame.name]).file;
}

// A job may give its own files any name, so only those of libraries say anything.
bool IsFileOfCollectives(const std::string& file) {
  static const LazyRE2 kOfTorch = {R"(/torch/distributed/|(^|/)distributed_c10d\.py$)"};
  static const LazyRE2 kOfPackage = {R"(/distributed[^/]*\.py$|/distributed/__init__\.py$)"};
  return RE2::PartialMatch(file, *kOfTorch) ||
         (analysis::OriginOfPythonFile(file) == analysis::CodeOrigin::kPackage &&
          RE2::PartialMatch(file, *kOfPackage));
}

// Goes by the innermost Python function outside the standard library, and by what that has called.
// Its callers say nothing: a hook that `backward` has called may well be stuck by itself.
bool WaitsForPeers(const Profile& profile, const Place& place) {
  static const LazyRE2 kNativeWait = {
      "(?i)synchronize|c10d::|gloo::|nccl|_local_scalar_dense|cu(da)?Memcpy|BlockUntilReady|MPI_"};
  static const LazyRE2 kPythonWait = {
      R"((?i)^<built-in.*distributed|synchronize|block_until_ready)"
      R"(|[ .](\w*_)?(backward|barrier|broadcast|bcast|all_?(reduce|gather|to_?all)|reduce_?scatter))"
      R"(|^<built-in(>| method) (\w+\.)*(item|tolist|cpu|wait)\b)"};
  bool has_seen_python = false;
  for (auto frame = place.frames.rbegin(); frame != place.frames.rend(); ++frame) {
    const std::string& name = profile.names[frame->name];
    if (frame->is_native) {
      // The same goes for its program, which may well be called mpi_train.
      const auto parts = SplitNativeName(name);
      const bool is_library = absl::StrContains(parts.library, ".so");
      const std::string text = is_library ? name : std::string(parts.function);
      if (!has_seen_python && RE2::PartialMatch(text, *kNativeWait)) return true;
      continue;
    }
    has_seen_python = true;
    const std::string file = FileOf(profile, *frame);
    if (analysis::OriginOfPythonFile(file) == analysis::CodeOrigin::kStandardLibrary) continue;
    const std::string function =
        file.empty() ? name : absl::StrCat(" ", analysis::ParseFrameName(name).function);
    if (IsFileOfCollectives(file) || RE2::PartialMatch(function, *kPythonWait)) return true;
    if (!file.empty()) return false;
  }
  return false;
}

Place::Waits WaitsOf(const Profile& profile, const Place& place, bool may_spin) {
  if (place.frames.empty()) return Place::Waits::kUnknown;
  if (WaitsForPeers(profile, place)) return Place::Waits::kYes;
  return may_spin ? Place::Waits::kMaybe : Place::Waits::kNo;
}

// The CUDA driver names the threads that it starts.
bool UsesCuda(const ProcessProfile& process) {
  return !process.gpus.empty() || std::ranges::any_of(process.threads, [](const auto& thread) {
    return absl::StartsWith(thread.name, "cuda");
  });
}

StackId InnermostPythonOf(const SampledStacks& stacks, StackId stack) {
  while (stacks[stack].is_native) stack = stacks[stack].caller;
  return stack;
}

// The time up to the end of the last row that the thread has spent in that row's functions.
int64_t StartOfStay(const SampledStacks& stacks, std::span<const SampleRow> rows) {
  const uint64_t functions = stacks[rows.back().key.stack].functions;
  size_t first = rows.size() - 1;
  while (first > 0 && stacks[rows[first - 1].key.stack].functions == functions) --first;
  return rows[first].start_ps;
}

int64_t RecentPs(int64_t still_ps) { return std::clamp(still_ps, kShortestStayPs, kRecentPs); }

// Whether the thread has been in many functions, and in none of them for about all of the time.
bool IsMoving(const SampledStacks& stacks, std::span<const SampleRow> rows,
              const Interval& recent) {
  std::map<uint64_t, int64_t> times;
  int64_t longest_ps = 0;
  for (auto row = rows.rbegin(); row != rows.rend() && row->end_ps > recent.start_ps; ++row) {
    int64_t& ps = times[stacks[row->key.stack].functions];
    ps += row->OverlapPs(recent.start_ps, recent.end_ps);
    longest_ps = std::max(longest_ps, ps);
  }
  return times.size() >= kStacksOfMovingThread && longest_ps < recent.ps() / 10 * 9;
}

Place PlaceOfRows(const Profile& profile, std::span<const SampleRow> rows, const Interval& still,
                  bool uses_cuda) {
  const SampledStacks& stacks = profile.samples;
  rows = {rows.begin(), std::ranges::lower_bound(rows, still.end_ps, {}, &SampleRow::start_ps)};
  if (rows.empty()) return {};
  const int64_t end_ps = std::min(rows.back().end_ps, still.end_ps);
  const int64_t stay_ps = end_ps - StartOfStay(stacks, rows);
  const Interval recent{end_ps - RecentPs(end_ps - still.start_ps), end_ps};
  const int64_t from_ps = stay_ps >= kShortestStayPs ? end_ps - RecentPs(stay_ps) : recent.start_ps;
  std::map<StackAndState, int64_t> times;
  std::set<StackId> lines;
  bool is_ever_blocked = false;
  for (auto row = rows.rbegin(); row != rows.rend() && row->end_ps > from_ps; ++row) {
    times[row->key] += row->OverlapPs(from_ps, end_ps);
    lines.insert(InnermostPythonOf(stacks, row->key.stack));
    is_ever_blocked |= row->key.activity == ThreadActivity::kBlocked ||
                       row->key.activity == ThreadActivity::kWaitingForGil;
  }
  // A thread without the GIL wakes every few milliseconds, and on a busy machine then waits for a
  // core. So a small share of waits for the GIL outweighs the rest.
  const auto weight = [](const auto& entry) {
    return entry.second * (entry.first.activity == ThreadActivity::kWaitingForGil ? 8 : 1);
  };
  const StackAndState& state = std::ranges::max_element(times, {}, weight)->first;
  Place place{.frames = FramesOf(stacks, state.stack),
              .is_sampled = true,
              .state = state,
              .stay_ps = stay_ps,
              .is_moving = IsMoving(stacks, rows, recent)};
  place.waits = WaitsOf(profile, place, uses_cuda && lines.size() == 1 && !is_ever_blocked);
  return place;
}

// For a process with timed calls and no samples, or whose threads were too many to keep.
Place PlaceOfLongCall(const Profile& profile, const ProcessProfile& process,
                      const Interval& still) {
  const int64_t now_ps = still.end_ps;
  const LongCall& call = process.last_long_call;
  const bool is_in_call = call.node != kRoot && call.end_ps >= now_ps - kEndOfWindowPs;
  Place place;
  if (process.last_stack != kNoStack) {
    place.frames = FramesOf(profile.samples, process.last_stack);
    place.is_moving = !is_in_call;
  } else if (is_in_call) {
    for (NodeId node = call.node; node != kRoot; node = profile.code[node].parent) {
      place.frames.push_back({profile.code[node].name});
    }
    std::ranges::reverse(place.frames);
  }
  if (is_in_call) place.is_moving = now_ps - call.start_ps < RecentPs(still.ps()) / 10 * 9;
  // A long call that makes many short ones does not stand still.
  const bool calls_nothing = std::ranges::any_of(process.code_times, [&](const auto& time) {
    return time.first == call.node && time.second >= call.ps() / 10 * 8;
  });
  if (is_in_call && calls_nothing) place.stay_ps = std::min(call.end_ps, now_ps) - call.start_ps;
  place.waits = WaitsOf(profile, place, call.wait == LongCall::Wait::kPossible);
  return place;
}

std::string FrameText(const Profile& profile, const Place::Frame& frame) {
  const std::string& name = profile.names[frame.name];
  const analysis::FrameName parts = analysis::ParseFrameName(name);
  if (frame.is_native || parts.file.empty() || frame.line <= 0) return ShortFrameName(name);
  return ShortFrameName(absl::StrCat(parts.file, ":", frame.line, " ", parts.function));
}

bool IsOfRuntime(const Profile& profile, const Place::Frame& frame) {
  return frame.is_native && IsRuntimeLibrary(SplitNativeName(profile.names[frame.name]).library);
}

}  // namespace

Place PlaceOfThread(const Profile& profile, const ThreadTimeline& thread, const Interval& still) {
  return PlaceOfRows(profile, thread.rows, still, /*uses_cuda=*/false);
}

Place PlaceOf(const Profile& profile, const ProcessProfile& process, const Interval& still) {
  static const LazyRE2 kJoins = {
      R"(/threading\.py:\d+ (Thread\.)?(join|_shutdown)$|/futures/_base\.py)"};
  const bool uses_cuda = UsesCuda(process);
  const int64_t last_ps = std::min(process.last_sample_ps, still.end_ps) - kEndOfWindowPs;
  Place main;
  Place other;
  for (const ThreadTimeline& thread : process.threads) {
    if (!thread.drives_job || thread.rows.empty() || thread.rows.back().end_ps < last_ps) continue;
    (thread.id == process.pid ? main : other) = PlaceOfRows(profile, thread.rows, still, uses_cuda);
  }
  // The main thread may have left the training loop to another.
  if (!other.frames.empty() && (main.frames.empty() || HasFrame(profile, main, *kJoins))) {
    return other;
  }
  return main.frames.empty() ? PlaceOfLongCall(profile, process, still) : main;
}

bool HasFrame(const Profile& profile, const Place& place, const RE2& pattern) {
  return std::ranges::any_of(place.frames, [&](const Place::Frame& frame) {
    return RE2::PartialMatch(profile.names[frame.name], pattern);
  });
}

bool IsInLoader(const Profile& profile, const Place& place) {
  static const LazyRE2 kLoader = {R"(/utils/data/(dataloader|_utils/fetch)\.py:)"};
  return HasFrame(profile, place, *kLoader);
}

bool IsCompiling(const Profile& profile, const Place& place) {
  // Compiled code runs under eval_frame.py and output_code.py, so whole packages would not do.
  static const LazyRE2 kCompiler = {
      R"(/_dynamo/convert_frame\.py:|/_inductor/(compile_fx|async_compile)\.py:)"
      R"(|/triton/(compiler/|runtime/autotuner\.py:\d+ \S*bench)|/jax/_src/compiler\.py:)"
      R"(|/torch/utils/cpp_extension\.py:)"};
  return HasFrame(profile, place, *kCompiler);
}

bool IsAtWork(const Profile& profile, const Place& place) {
  static const LazyRE2 kLongWork = {
      R"(/torch/(serialization\.py:|distributed/checkpoint/)|/safetensors/|/orbax/)"};
  static const LazyRE2 kImport = {R"(^<frozen importlib)"};
  // A script may do all its work while it is being imported, so only the innermost frames count.
  const auto python = std::ranges::find_if(place.frames.rbegin(), place.frames.rend(),
                                           [](const Place::Frame& one) { return !one.is_native; });
  const bool imports =
      python != place.frames.rend() && RE2::PartialMatch(profile.names[python->name], *kImport);
  return place.is_moving || imports || HasFrame(profile, place, *kLongWork);
}

bool AwaitsRequests(const Profile& profile, const Place& place) {
  static const LazyRE2 kIdle = {
      R"(/(selectors|socketserver|queue|multiprocessing/queues)\.py:|/socket\.py:\d+ \S*accept$)"
      R"(|/zmq/|/uvloop/|/grpc/_server\.py:)"};
  static const LazyRE2 kWaitsForChild = {R"(/(subprocess|multiprocessing/process)\.py:)"};
  const std::string call = SystemCallOf(profile, place);
  return (absl::StartsWith(call, "accept") || absl::StartsWith(call, "epoll") ||
          HasFrame(profile, place, *kIdle)) &&
         !IsInLoader(profile, place) && !HasFrame(profile, place, *kWaitsForChild);
}

std::string SystemCallOf(const Profile& profile, const Place& place) {
  return place.IsBlocked() ? profile.names[place.state.detail] : "";
}

size_t TellingFrameOf(const Profile& profile, const Place& place) {
  // The order of CodeOrigin is the order of preference, and native frames come after it.
  const auto rank_of = [&](const Place::Frame& frame) {
    const std::string file = FileOf(profile, frame);
    if (!file.empty()) return static_cast<int>(analysis::OriginOfPythonFile(file));
    return IsOfRuntime(profile, frame) ? 4 : 3;
  };
  const auto best =
      std::ranges::min_element(place.frames.rbegin(), place.frames.rend(), {}, rank_of);
  return place.frames.rend() - best - 1;
}

std::string LineText(const Profile& profile, const Place& place) {
  return FrameText(profile, place.frames[TellingFrameOf(profile, place)]);
}

std::string StackText(const Profile& profile, const Place& place) {
  constexpr size_t kCallersShown = 2;
  const size_t telling = TellingFrameOf(profile, place);
  std::vector<std::string> shown;
  for (size_t i = telling + 1; i-- > 0 && shown.size() <= kCallersShown;) {
    if (!IsOfRuntime(profile, place.frames[i]) || i == telling) {
      shown.push_back(FrameText(profile, place.frames[i]));
    }
  }
  std::ranges::reverse(shown);
  const auto callees = std::span(place.frames).subspan(telling + 1);
  const auto python =
      std::ranges::find(callees.rbegin(), callees.rend(), false, &Place::Frame::is_native);
  const auto native = std::ranges::find_if(
      callees, [&](const Place::Frame& frame) { return !IsOfRuntime(profile, frame); });
  if (python != callees.rend()) {
    if (python + 1 != callees.rend()) shown.emplace_back("...");
    shown.push_back(FrameText(profile, *python));
  } else if (native != callees.end()) {
    shown.push_back(FrameText(profile, *native));
  }
  return absl::StrJoin(shown, " > ");
}

}  // namespace planetrace::report::hang
