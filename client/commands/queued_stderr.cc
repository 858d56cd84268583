#include "client/commands/queued_stderr.h"

#include <condition_variable>
#include <cstdio>
#include <mutex>
#include <string>
#include <utility>

namespace planetrace {
namespace {

struct StderrQueue {
  std::mutex mutex;  // For all below.
  std::condition_variable changed;
  std::string text;
  bool has_writer = false;
  bool is_closing = false;
};

StderrQueue& TheStderrQueue() {
  static StderrQueue& queue = *new StderrQueue;
  return queue;
}

void DrainStderrQueue() {
  StderrQueue& queue = TheStderrQueue();
  std::unique_lock lock(queue.mutex);
  while (true) {
    queue.changed.wait(lock, [&] { return !queue.text.empty() || queue.is_closing; });
    if (queue.text.empty()) break;
    const std::string text = std::exchange(queue.text, {});
    lock.unlock();
    fwrite(text.data(), 1, text.size(), stderr);
    lock.lock();
  }
  queue.has_writer = false;
}

}  // namespace

QueuedStderr::QueuedStderr() {
  StderrQueue& queue = TheStderrQueue();
  const std::lock_guard lock(queue.mutex);
  queue.has_writer = true;
  queue.is_closing = false;
  writer_ = std::thread(DrainStderrQueue);
}

QueuedStderr::~QueuedStderr() {
  StderrQueue& queue = TheStderrQueue();
  {
    const std::lock_guard lock(queue.mutex);
    queue.is_closing = true;
  }
  queue.changed.notify_one();
  writer_.join();
}

void WriteStderr(absl::string_view text) {
  StderrQueue& queue = TheStderrQueue();
  std::unique_lock lock(queue.mutex);
  if (queue.has_writer) {
    queue.text.append(text.data(), text.size());
    queue.changed.notify_one();
    return;
  }
  lock.unlock();
  fwrite(text.data(), 1, text.size(), stderr);
}

bool IsStderrBehind() {
  StderrQueue& queue = TheStderrQueue();
  const std::lock_guard lock(queue.mutex);
  return !queue.text.empty();
}

}  // namespace planetrace
