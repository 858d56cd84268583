#include "server/stacks/unwind_queue.h"

#include <cstring>
#include <thread>
#include <variant>

#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "server/stacks/record_parts.h"
#include "server/stacks/unwinder.h"
#include "server/stacks/user_counts.h"
#include "tracer/abi/stack_records.h"

namespace planetrace {
namespace {

constexpr absl::Duration kUnwindPatience = absl::Seconds(3);
constexpr size_t kMostWaitingBytes = 4 << 20;
constexpr size_t kMostQueuedMappings = 4096;
constexpr size_t kLongestMappedPath = 1024;
constexpr int64_t kMostAbandonedWorkersOfUser = 64;

// The workers that are still stuck in a file after their queues have gone.
UserCounts& AbandonedWorkers() {
  static auto& counts = *new UserCounts;
  return counts;
}

// While a user's file system hangs, each of their new processes would leave one more thread behind.
FileSource UnlessManyWorkersAreStuck(FileSource files) {
  if (!files.open) return files;
  return {files.user, [files](const MappedFile& file) {
            const bool may_open = AbandonedWorkers().Of(files.user) < kMostAbandonedWorkersOfUser;
            return may_open ? files.open(file) : UniqueFd();
          }};
}

std::optional<MappedFile> ParseMapping(absl::string_view record) {
  MappedFile file;
  if (!TakePart(record, file.mapping)) return std::nullopt;
  if (file.mapping.path_bytes > record.size() || file.mapping.start >= file.mapping.end) {
    return std::nullopt;
  }
  file.path =
      std::string(record.substr(0, std::min<size_t>(file.mapping.path_bytes, kLongestMappedPath)));
  return file;
}

// A record that is too short for its parts has none here, and is refused when it is resolved.
absl::string_view NativeBytesOf(absl::string_view record) {
  abi::ThreadSample sample;
  if (!TakePart(record, sample)) return "";
  const size_t at = sample.python_frames * sizeof(abi::PythonFrame);
  return at + sample.native_bytes > record.size() ? "" : record.substr(at, sample.native_bytes);
}

}  // namespace

struct UnwindQueue::Job {
  const StackCopy stack;
  const absl::Time deadline = absl::Now() + kUnwindPatience;
  std::optional<NativeTrace> trace;  // Under the worker's mutex.
};

// Its thread runs only while there is work, and keeps it alive until then.
class UnwindQueue::Worker : public std::enable_shared_from_this<Worker> {
 public:
  struct CloseFiles {};
  using Task = std::variant<MappedFile, std::shared_ptr<Job>, CloseFiles>;

  explicit Worker(FileSource files)
      : user_(files.user), space_(UnlessManyWorkersAreStuck(std::move(files))) {}
  ~Worker() {
    if (is_abandoned_) AbandonedWorkers().Add(user_, -1);
  }

  // False if far more mappings wait than any process has.
  bool Add(Task task) {
    const absl::MutexLock lock(&mutex_);
    if (std::holds_alternative<MappedFile>(task)) {
      if (queued_mappings_ == kMostQueuedMappings) return false;
      ++queued_mappings_;
    }
    tasks_.push_back(std::move(task));
    if (!std::exchange(has_thread_, true)) std::thread(&Worker::Run, shared_from_this()).detach();
    return true;
  }

  // Empty if the job is not done by then.
  std::optional<NativeTrace> Await(Job& job, absl::Time deadline) {
    const auto is_settled = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
      return job.trace.has_value() || is_stalled_;
    };
    const absl::MutexLock lock(&mutex_);
    if (deadline > absl::InfinitePast()) {
      mutex_.AwaitWithDeadline(absl::Condition(&is_settled), deadline);
    }
    return std::move(job.trace);
  }

  // Nobody waits for the worker again until it has finished the task that it is at.
  void GiveUp(const std::shared_ptr<Job>& job) {
    const absl::MutexLock lock(&mutex_);
    is_stalled_ = has_thread_;
    const auto task = std::ranges::find_if(tasks_, [&job](const Task& one) {
      return std::holds_alternative<std::shared_ptr<Job>>(one) &&
             std::get<std::shared_ptr<Job>>(one) == job;
    });
    if (task != tasks_.end()) tasks_.erase(task);
  }

  // Unless the worker is stuck, the files are closed when this returns.
  void Stop() {
    Add(CloseFiles{});
    const auto is_settled = [this]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
      return !has_thread_ || is_stalled_;
    };
    const absl::MutexLock lock(&mutex_);
    is_stopping_ = true;
    mutex_.AwaitWithTimeout(absl::Condition(&is_settled), kUnwindPatience);
    is_abandoned_ = has_thread_;
    if (is_abandoned_) AbandonedWorkers().Add(user_, 1);
  }

 private:
  std::optional<Task> NextTask() {
    // Longer than the second between two readings of a quiet job, which would each start a thread.
    constexpr absl::Duration kLinger = absl::Seconds(5);
    const auto has_news = [this]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
      return !tasks_.empty() || is_stopping_;
    };
    const absl::MutexLock lock(&mutex_);
    is_stalled_ = false;
    mutex_.AwaitWithTimeout(absl::Condition(&has_news), kLinger);
    if (tasks_.empty()) {
      has_thread_ = false;
      return std::nullopt;
    }
    std::optional<Task> task(std::move(tasks_.front()));
    tasks_.pop_front();
    if (std::holds_alternative<MappedFile>(*task)) --queued_mappings_;
    return task;
  }

  void Run() {
    while (const std::optional<Task> task = NextTask()) {
      if (const auto* file = std::get_if<MappedFile>(&*task)) {
        space_.Add(*file);
      } else if (const auto* job = std::get_if<std::shared_ptr<Job>>(&*task)) {
        NativeTrace trace = Unwind(space_, (*job)->stack);
        const absl::MutexLock lock(&mutex_);
        (*job)->trace = std::move(trace);
      } else {
        space_.Clear();
      }
    }
  }

  const uid_t user_;
  AddressSpace space_;  // The thread's own.
  absl::Mutex mutex_;
  std::deque<Task> tasks_ ABSL_GUARDED_BY(mutex_);
  size_t queued_mappings_ ABSL_GUARDED_BY(mutex_) = 0;
  bool has_thread_ ABSL_GUARDED_BY(mutex_) = false;
  bool is_stalled_ ABSL_GUARDED_BY(mutex_) = false;
  bool is_stopping_ ABSL_GUARDED_BY(mutex_) = false;
  bool is_abandoned_ ABSL_GUARDED_BY(mutex_) = false;
};

UnwindQueue::UnwindQueue(FileSource files) : worker_(std::make_shared<Worker>(std::move(files))) {}

UnwindQueue::~UnwindQueue() {
  if (has_used_worker_) worker_->Stop();
}

bool UnwindQueue::Push(abi::RecordType type, absl::string_view record) {
  if (type == abi::RecordType::kMappings) {
    std::optional<MappedFile> file = ParseMapping(record);
    has_used_worker_ = true;
    return file && worker_->Add(*std::move(file));
  }
  std::shared_ptr<Job> job;
  const absl::string_view native =
      type == abi::RecordType::kThreadSample ? NativeBytesOf(record) : "";
  if (!native.empty()) {
    std::optional<StackCopy> stack = StackCopy::Parse(native);
    if (!stack) return false;
    job = std::make_shared<Job>(Job{*std::move(stack)});
    has_used_worker_ = true;
    worker_->Add(job);
  }
  waiting_.push_back({type, std::string(record), std::move(job)});
  waiting_bytes_ += sizeof(Waiting) + record.size();
  return true;
}

std::optional<UnwindQueue::Item> UnwindQueue::Pop(bool may_wait) {
  if (waiting_.empty()) return std::nullopt;
  Item item{waiting_.front().type};
  if (const std::shared_ptr<Job>& job = waiting_.front().job) {
    item.native = {job->stack.head,
                   worker_->Await(*job, may_wait ? job->deadline : absl::InfinitePast())};
    if (!item.native->trace) {
      if (!may_wait && waiting_bytes_ < kMostWaitingBytes && absl::Now() < job->deadline) {
        return std::nullopt;
      }
      worker_->GiveUp(job);
    }
  }
  item.record = std::move(waiting_.front().record);
  waiting_bytes_ -= sizeof(Waiting) + item.record.size();
  waiting_.pop_front();
  return item;
}

}  // namespace planetrace
