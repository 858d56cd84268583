#include "client/import/trace/torch_frames.h"

#include <algorithm>

#include "absl/strings/match.h"

namespace planetrace {

size_t TorchFrames::IdleThreadOf(const Event& frame) {
  constexpr size_t kMaxIdleThreads = 1024;
  const std::optional<StatValue> id = frame.FindStat("Python id");
  if (!id) return 0;
  const std::optional<StatValue> parent = frame.FindStat("Python parent id");
  const size_t* known = parent ? thread_of_frame_.Find(parent->bits) : nullptr;
  std::vector<int64_t>& ends = idle_thread_ends_ps_;
  size_t thread = known != nullptr ? *known : 0;
  if (known == nullptr) {
    while (thread < ends.size() && ends[thread] > frame.start_ps) ++thread;
    thread = std::min(thread, kMaxIdleThreads - 1);
    ends.resize(std::max(ends.size(), thread + 1));
    ends[thread] = frame.end_ps();
  }
  thread_of_frame_.Put(id->bits, thread);
  return thread;
}

int64_t TorchFrames::EndOf(const Event& frame, int64_t line, int64_t last_end_ps) {
  // Older traces round times to whole microseconds, so neighbours can overlap by that much.
  constexpr int64_t kRoundingPs = 1'000'000;
  std::vector<int64_t>& open = open_ends_ps_[line];
  int64_t end_ps = frame.end_ps();
  while (!open.empty() && open.back() < end_ps && open.back() <= frame.start_ps + kRoundingPs) {
    open.pop_back();
  }
  while (!open.empty() && open.back() <= frame.start_ps) open.pop_back();
  if (!open.empty() && end_ps > open.back() + kRoundingPs &&
      (end_ps + kRoundingPs >= last_end_ps || absl::StartsWith(frame.name(), "<built-in "))) {
    end_ps = open.back();
  }
  open.push_back(end_ps);
  return end_ps;
}

}  // namespace planetrace
