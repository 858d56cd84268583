#include "client/diagnose/explain/stack_traits.h"

#include <span>

#include "proto/analysis/code_origin.h"
#include "re2/re2.h"

namespace planetrace::report::explain {
namespace {

constexpr uint16_t kLastingMarks =
    kInLoader | kInGc | kInCompiler | kInImport | kInClient | kInBlockingPop;

struct MarkPattern {
  Mark mark;
  LazyRE2 pattern;
};

// A Python frame's label is "file:line function".
const MarkPattern kPythonMarks[] = {
    {kInLoader, {R"(/torch/utils/data/(dataloader|_utils/fetch)\.py:)"}},
    {kInCompiler,
     {R"(/torch/_dynamo/convert_frame\.py:|/torch/_inductor/(compile_fx|async_compile)\.py:)"
      R"(|/triton/(compiler/|runtime/autotuner\.py:\d+ \S*_bench$)|/jax/_src/compiler\.py:)"}},
    {kInImport, {R"(^<frozen importlib\._bootstrap|/importlib/_bootstrap)"}},
    {kInClient, {R"(/http/client\.py:|/(urllib3?|httpcore|redis|botocore)/|/grpc/_channel\.py:)"}},
    {kInBlockingPop,
     {R"(/redis/\S*:\d+ (\S*\.)?)"
      R"((b[lrz]m?pop\w*|blmove|xread(group)?|listen|get_message)$)"}},
    {kInDistributed, {R"(/torch/distributed/(distributed_c10d|_functional_collectives)\.py:)"}},
    {kInEngine, {R"(/torch/(autograd|distributed|nn/parallel)/)"}},
    {kInSocket, {R"(/lib(64)?/python3[^/]*/(socket|ssl)\.py:)"}},
    {kInHandOver,
     {R"(/lib(64)?/python3[^/]*/(threading\.py:\d+ \S*(wait|join)|selectors\.py:|queue\.py:)"
      R"(|socket\.py:\d+ \S*accept|multiprocessing/(connection|queues|synchronize)\.py:))"}},
};

const MarkPattern kNativeMarks[] = {
    {kInGc, {R"(^(gc_collect|_PyGC_Collect|deduce_unreachable))"}},
    {kInRankWait,
     {R"(^cu(da)?(Stream|Event|Device|Ctx)Synchronize|^hip\w+Synchronize|^cu(da)?Memcpy)"
      R"(|_local_scalar_dense_cuda|c10d::\S*(wait|Work)|gloo::|^p?nccl|BlockUntilReady|^P?MPI_)"}},
    {kInAllocator,
     {R"(^(cuda|hip)(Malloc|Free|HostAlloc)|^cuMem(Alloc|Free|Create|Map|Unmap|Release))"
      R"(|release_cached_blocks)"}},
};

State StateOfSystemCall(const std::string& call) {
  static const LazyRE2 kLock = {"futex|sem|p?poll|p?select|epoll|wait|accept|msgrcv"};
  static const LazyRE2 kNetwork = {"recv|send(to|m)|connect"};
  static const LazyRE2 kMemory = {"mmap|munmap|mremap|madvise|mprotect|mlock|brk"};
  static const LazyRE2 kIo = {
      "p?read|p?write|open|close|creat|[fm]?sync|fdatasync|(new|l)?f?stat|rename|unlink|mkdir"
      "|rmdir|getdents|f?access|flock|fcntl|f?truncate|falloc|sendfile|copy_file|io_"};
  const auto starts_with = [&](const LazyRE2& pattern) {
    re2::StringPiece rest(call);
    return RE2::Consume(&rest, *pattern);
  };
  if (starts_with(kLock)) return State::kLock;
  if (starts_with(kNetwork)) return State::kNetwork;
  if (starts_with(kMemory)) return State::kMemory;
  return starts_with(kIo) ? State::kIo : State::kSleep;
}

bool IsNoServiceLabel(const std::string& label) {
  static const LazyRE2 kIdleScope = {
      R"((?i)^(<built-in(>| method) (\w+\.)*)?)"
      R"((\w*_)?(wait|idle|poll|select|accept|acquire|recv|recv_into|readline)(_\w*)?(\W|$))"
      R"(|^<built-in.*Queue\.get\b)"};
  // A model's functions select and accept tokens, so those two words count only alone.
  static const LazyRE2 kIdleFunction = {
      R"((^|[._])(wait|idle|poll|acquire|recv|spin|sched_yield)(_\w*)?$)"
      R"(|(^|\.)(select|accept|readline)$)"};
  const uint16_t marks = MarksOfLabel(label);
  if ((marks & (kInHandOver | kInImport | kInBlockingPop)) != 0) return true;
  const auto frame = analysis::ParseFrameName(label);
  if (frame.file.empty()) return RE2::PartialMatch(label, *kIdleScope);
  return (marks & kInClient) == 0 && RE2::PartialMatch(frame.function, *kIdleFunction);
}

}  // namespace

Owner OwnerOfLabel(const std::string& label) {
  const std::string file = analysis::ParseFrameName(label).file;
  if (file.empty()) {
    return IsRuntimeLibrary(SplitNativeName(label).library) ? Owner::kRuntime : Owner::kNative;
  }
  const analysis::CodeOrigin origin = analysis::OriginOfPythonFile(file);
  if (origin == analysis::CodeOrigin::kStandardLibrary) return Owner::kStandardLibrary;
  // Code that torch.fx generates has no file that a user could open.
  return origin == analysis::CodeOrigin::kJob && !file.starts_with("<eval_with_key>")
             ? Owner::kJob
             : Owner::kPackage;
}

uint16_t MarksOfLabel(const std::string& label) {
  using Patterns = std::span<const MarkPattern>;
  const bool is_native = analysis::ParseFrameName(label).file.empty();
  uint16_t marks = 0;
  for (const MarkPattern& entry : is_native ? Patterns(kNativeMarks) : Patterns(kPythonMarks)) {
    if (RE2::PartialMatch(label, *entry.pattern)) marks |= entry.mark;
  }
  return marks;
}

StackTraits::FrameTraits StackTraits::TraitsOf(NameId frame) {
  const auto [entry, is_new] = frames_.try_emplace(frame);
  const std::string& label = profile_.names[frame];
  if (is_new) entry->second = {OwnerOfLabel(label), MarksOfLabel(label), IsNoServiceLabel(label)};
  return entry->second;
}

uint16_t StackTraits::MarksOf(StackId stack) {
  const SampledStacks& stacks = profile_.samples;
  std::vector<StackId> missing;
  uint16_t marks = 0;
  for (StackId at = stack; at != kNoStack; at = stacks[at].caller) {
    if (const auto known = marks_.find(at); known != marks_.end()) {
      marks = known->second;
      break;
    }
    missing.push_back(at);
  }
  for (auto at = missing.rbegin(); at != missing.rend(); ++at) {
    const FrameTraits frame = TraitsOf(stacks[*at].name);
    if (frame.owner >= Owner::kPackage) marks &= kLastingMarks;
    marks |= frame.marks;
    marks_[*at] = marks;
  }
  return marks;
}

State StackTraits::StateOfBlocked(NameId system_call, uint16_t marks) {
  // A thread that sleeps outside any system call has met a page that is not in memory.
  if (system_call == kNoName) return State::kMemory;
  const auto [entry, is_new] = system_calls_.try_emplace(system_call);
  if (is_new) entry->second = StateOfSystemCall(profile_.names[system_call]);
  const State state = entry->second;
  if (state == State::kSleep || state == State::kMemory) return state;
  // `read` and `poll` serve files, pipes and sockets alike.
  if ((marks & (kInHandOver | kInBlockingPop)) != 0) return State::kLock;
  if (profile_.names[system_call].starts_with("futex")) return State::kLock;
  return (marks & (kInSocket | kInClient)) != 0 ? State::kNetwork : state;
}

State StackTraits::StateOf(const StackAndState& key, Meeting meeting) {
  if (key.activity == ThreadActivity::kWaitingForGil) return State::kGil;
  const uint16_t marks = MarksOf(key.stack);
  const bool is_blocked = key.activity == ThreadActivity::kBlocked;
  const bool is_in_wait = (marks & kInRankWait) != 0;
  if (key.activity == ThreadActivity::kWaitingForCore) {
    // A thread that spins on its GPU loses nothing by being put off its core.
    return is_in_wait && meeting != Meeting::kOnHost ? State::kAwaiting : State::kCore;
  }
  if (is_in_wait) return State::kAwaiting;
  if (!is_blocked) {
    if (meeting == Meeting::kOnDevice) return State::kMaybeAwaiting;
    if ((marks & kInDistributed) != 0 && meeting == Meeting::kOnHost) return State::kAwaiting;
    return (marks & kInAllocator) != 0 ? State::kMemory : State::kRunning;
  }
  if ((marks & kInDistributed) != 0) return State::kAwaiting;
  // A collective may be under way in the background while the thread sleeps, reads or loads.
  const State state = StateOfBlocked(key.detail, marks);
  const bool may_await =
      (state == State::kLock || key.detail == kNoName) && (marks & (kInHandOver | kInLoader)) == 0;
  if (meeting != Meeting::kNone && may_await) return State::kAwaiting;
  return (marks & kInAllocator) != 0 ? State::kMemory : state;
}

bool StackTraits::AwaitsRequest(const StackAndState& key) {
  const State state = StateOf(key, Meeting::kNone);
  return state == State::kLock ||
         (state == State::kNetwork && (MarksOf(key.stack) & kInClient) == 0);
}

bool StackTraits::Sleeps(const StackAndState& key) const {
  return key.activity == ThreadActivity::kBlocked &&
         profile_.names[key.detail].find("sleep") != std::string::npos;
}

std::vector<std::string> StackTraits::LabelsOf(StackId stack) {
  const SampledStacks& stacks = profile_.samples;
  std::vector<std::string> labels;
  bool has_python = false;
  for (StackId at = stack; at != kNoStack; at = stacks[at].caller) {
    const SampledStacks::Frame& frame = stacks[at];
    if (frame.is_native && (has_python || OwnerOf(frame.name) == Owner::kRuntime)) continue;
    has_python = has_python || !frame.is_native;
    labels.push_back(profile_.names[frame.name]);
  }
  std::reverse(labels.begin(), labels.end());
  return labels;
}

}  // namespace planetrace::report::explain
