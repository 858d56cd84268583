#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <string>

#include "absl/strings/string_view.h"
#include "server/stacks/mapped_file.h"
#include "server/stacks/native_frame.h"

namespace planetrace {

// The native part of a sample.
struct UnwoundStack {
  abi::NativeStack head;
  std::optional<NativeTrace> trace;  // Empty if it was not unwound in time.
};

// Passes one sampler's records on in order, once their native stacks are unwound. That reads the
// job's files, which may be large or on a disk that hangs. So it happens on a thread of its own,
// and the caller goes on draining the job's events.
class UnwindQueue {
 public:
  struct Item {
    abi::RecordType type;
    std::string record;
    std::optional<UnwoundStack> native;
  };

  explicit UnwindQueue(FileSource files);
  UnwindQueue(const UnwindQueue&) = delete;
  UnwindQueue& operator=(const UnwindQueue&) = delete;
  ~UnwindQueue();

  // `record` includes its head. False if its native part is malformed. A kMappings ends here.
  bool Push(abi::RecordType type, absl::string_view record);
  // Empty if there is none, or if the next is not ready and `may_wait` is false. No record is held
  // back for more than a few seconds, or behind more than a few megabytes.
  std::optional<Item> Pop(bool may_wait);

 private:
  struct Job;
  class Worker;
  struct Waiting {
    abi::RecordType type;
    std::string record;
    std::shared_ptr<Job> job;  // Null if it has no native part.
  };

  const std::shared_ptr<Worker> worker_;
  std::deque<Waiting> waiting_;
  size_t waiting_bytes_ = 0;
  bool has_used_worker_ = false;
};

}  // namespace planetrace
