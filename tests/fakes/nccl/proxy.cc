#include "tests/fakes/nccl/proxy.h"

#include <chrono>
#include <utility>

#include "tests/fakes/knobs.h"

namespace fakes::nccl {

Proxy::~Proxy() {
  std::unique_lock lock(mutex_);
  is_stopping_ = true;
  changed_.notify_all();
  lock.unlock();
  if (thread_.joinable()) thread_.join();
}

void Proxy::RunOnGpu(bool publishes, uint64_t start_ns, uint64_t end_ns) {
  const std::lock_guard lock(mutex_);
  const uint64_t count = ++gpu_count_;
  if (!publishes) return;
  for (int channel = 0; channel < kChannels; ++channel) {
    const uint64_t done_ns = start_ns + (end_ns - start_ns) * (channel + 1) / kChannels;
    future_writes_.insert({start_ns, {&started_[channel][count % kSlots], count}});
    future_writes_.insert({done_ns, {&completed_[channel][count % kSlots], count}});
  }
  if (!thread_.joinable()) thread_ = std::thread(&Proxy::Run, this);
  changed_.notify_all();
}

uint64_t Proxy::CountOnHost() {
  const std::lock_guard lock(mutex_);
  return ++host_count_;
}

void Proxy::Watch(uint64_t count, void* parent) {
  static const auto skipped_work = static_cast<uint64_t>(NumberKnob("FAKE_NCCL_SKIP_WORK"));
  static const int64_t skipped_channels = NumberKnob("FAKE_NCCL_SKIP_CHANNELS", 1);
  const std::lock_guard lock(mutex_);
  ++watched_;
  for (int channel = 0; channel < kChannels; ++channel) {
    polls_.push_back(
        {count, channel, parent, watched_ == skipped_work && channel < skipped_channels});
  }
  has_news_ = true;
  if (!thread_.joinable()) thread_ = std::thread(&Proxy::Run, this);
  changed_.notify_all();
}

size_t Proxy::Drain() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return future_writes_.empty() && !has_news_; });
  return polls_.size();
}

bool Proxy::Advance(Poll& poll) {
  const size_t slot = poll.count % kSlots;
  if (!poll.has_started && !poll.is_skipped && started_[poll.channel][slot] >= poll.count) {
    poll.has_started = true;
    poll.handle = StartEvent(
        communicator_, {.type = kKernelChannel, .parent = poll.parent, .channel = poll.channel});
  }
  if (completed_[poll.channel][slot] < poll.count) return false;
  // The real thread can miss a start, and then stops whichever handle its memory last held.
  if (poll.has_started) last_handle_ = poll.handle;
  RecordState(last_handle_, kKernelChannelStop);
  StopEvent(last_handle_);
  return true;
}

// The real thread spins, which would starve other tests of a core.
void Proxy::Run() {
  std::unique_lock lock(mutex_);
  while (!is_stopping_) {
    const auto due = future_writes_.upper_bound(NowNs());
    for (auto it = future_writes_.begin(); it != due; ++it) *it->second.slot = it->second.count;
    future_writes_.erase(future_writes_.begin(), due);
    for (auto it = polls_.begin(); it != polls_.end();) {
      it = Advance(*it) ? polls_.erase(it) : std::next(it);
    }
    has_news_ = false;
    changed_.notify_all();
    if (future_writes_.empty()) {
      changed_.wait(lock);
    } else {
      const std::chrono::nanoseconds next(future_writes_.begin()->first);
      changed_.wait_until(lock, std::chrono::system_clock::time_point(next));
    }
  }
}

}  // namespace fakes::nccl
