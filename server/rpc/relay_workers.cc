#include "server/rpc/relay_workers.h"

#include "proto/base/status.h"

namespace planetrace {
namespace {

constexpr size_t kMaxLookupThreads = 16;

}  // namespace

RelayWorkers::~RelayWorkers() {
  {
    const absl::MutexLock lock(&mutex_);
    is_stopping_ = true;
  }
  for (std::thread& thread : lookup_threads_) thread.join();
}

absl::StatusOr<SocketLoop*> RelayWorkers::Loop() {
  const absl::MutexLock lock(&mutex_);
  if (loop_ == nullptr) {
    ASSIGN_OR_RETURN(loop_, SocketLoop::Start());
  }
  return loop_.get();
}

void RelayWorkers::LookUp(std::function<void()> task) {
  const absl::MutexLock lock(&mutex_);
  if (is_stopping_) return;
  lookups_.push_back(std::move(task));
  if (lookup_threads_.size() < std::min(++unfinished_lookups_, kMaxLookupThreads)) {
    lookup_threads_.emplace_back([this] { RunLookups(); });
  }
}

void RelayWorkers::RunLookups() {
  const absl::MutexLock lock(&mutex_);
  while (true) {
    mutex_.Await(absl::Condition(this, &RelayWorkers::HasWork));
    if (is_stopping_) return;
    const std::function<void()> task = std::move(lookups_.front());
    lookups_.pop_front();
    mutex_.Unlock();
    task();
    mutex_.Lock();
    --unfinished_lookups_;
  }
}

}  // namespace planetrace
