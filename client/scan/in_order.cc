#include "client/scan/in_order.h"

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

namespace planetrace::report {

void RunInOrder(size_t count, size_t threads, absl::FunctionRef<void(size_t)> work,
                absl::FunctionRef<void(size_t)> finish) {
  std::mutex mutex;
  std::condition_variable has_room;
  size_t begun = 0;  // These three are guarded by `mutex`.
  size_t finished = 0;
  std::vector<bool> is_worked(count);
  const auto run = [&] {
    std::unique_lock lock(mutex);
    while (true) {
      has_room.wait(lock, [&] { return begun == count || begun < finished + 2 * threads; });
      if (begun == count) return;
      const size_t task = begun++;
      lock.unlock();
      work(task);
      lock.lock();
      is_worked[task] = true;
      // The thread of the oldest task finishes it, and all that have been waiting behind it.
      for (size_t next = task; next == finished && next < count && is_worked[next]; ++next) {
        lock.unlock();
        finish(next);
        lock.lock();
        ++finished;
        has_room.notify_all();
      }
    }
  };
  std::vector<std::thread> helpers;
  while (helpers.size() + 1 < std::min(threads, count)) helpers.emplace_back(run);
  run();
  for (std::thread& helper : helpers) helper.join();
}

}  // namespace planetrace::report
