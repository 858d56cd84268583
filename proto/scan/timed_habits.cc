#include "proto/scan/timed_habits.h"

#include <deque>
#include <map>

#include "absl/strings/strip.h"

namespace planetrace::report {
namespace {

constexpr size_t kMaxInferredFrames = 256;
// A thread that only idles visits few functions.
constexpr size_t kMaxNodesOfIdleThread = 512;

// `function` is the innermost frame, and `ps` the self time of its average call.
Sample StateInCall(absl::string_view function, int64_t ps) {
  constexpr std::pair<absl::string_view, absl::string_view> kBlockingCalls[] = {
      {"sleep", "nanosleep"}, {"poll", "poll"}, {"select", "select"}, {"_accept", "accept"},
      {"acquire", "futex"},   {"get", "futex"}, {"read", "read"},     {"recv", "recvfrom"},
      {"waitpid", "wait4"},   {"wait", "wait4"}};
  if (absl::ConsumePrefix(&function, "<built-in> ")) {
    for (const auto& [name, call] : kBlockingCalls) {
      if (function == name) return {.activity = ThreadActivity::kBlocked, .system_call = call};
    }
    return {};
  }
  // A built-in that was called before the capture began does not show.
  return {.activity = ps >= LongCall::kMinPs ? ThreadActivity::kBlocked : ThreadActivity::kRunning};
}

}  // namespace

analysis::ThreadHabits HabitsOfTimedCalls(const Profile& profile,
                                          const std::vector<HeldCall>& calls) {
  struct Self {
    int64_t ps = 0;
    int64_t calls = 0;
  };
  const Tree& code = profile.code;
  std::map<NodeId, Self> selves;
  for (const auto& [node, ps] : calls) {
    selves[node].ps += ps;
    ++selves[node].calls;
    selves[code[node].parent].ps -= ps;
  }
  analysis::ThreadHabits habits;
  if (selves.size() > kMaxNodesOfIdleThread) return habits;
  for (const auto& [node, self] : selves) {
    if (self.ps <= 0) continue;
    std::deque<analysis::FrameName> names;
    std::vector<StackFrame> frames;
    for (NodeId at = node; at != kRoot && frames.size() < kMaxInferredFrames;
         at = code[at].parent) {
      const analysis::FrameName& name =
          names.emplace_back(analysis::ParseFrameName(profile.names[code[at].name]));
      frames.push_back({name.file.empty() ? FrameKind::kNative : FrameKind::kPython, name.function,
                        name.file, name.line});
    }
    std::reverse(frames.begin(), frames.end());
    habits.Add(frames, StateInCall(names[0].function, self.ps / self.calls), self.ps / 1000);
  }
  return habits;
}

}  // namespace planetrace::report
