// Where each thread of a session was when it was last sampled.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "client/session/session.h"
#include "proto/xplane/sample.h"

namespace planetrace {

struct ThreadStack {
  const v1::Host* host = nullptr;
  const v1::Process* process = nullptr;
  int64_t thread_id = 0;
  std::string name;
  bool is_main = false;
  ThreadActivity activity = ThreadActivity::kRunning;
  std::string system_call;         // Empty unless it is blocked in a known one.
  std::string gil_holder;          // A thread's name. Empty unless it waits for a known one.
  std::vector<StackFrame> frames;  // The outermost first.
};

// It points into the session, which must outlive it.
class LastStacks {
 public:
  // A chunk that cannot be read is passed over with Session::Warn.
  explicit LastStacks(Session& session);
  LastStacks(const LastStacks&) = delete;
  LastStacks& operator=(const LastStacks&) = delete;

  // By host, process and thread. A thread that ended before its process's last sample is left out.
  const std::vector<ThreadStack>& threads() const { return threads_; }

 private:
  void ReadHost(Session& session, int host_index);
  std::vector<StackFrame> KeepFrames(std::vector<StackFrame> frames);

  std::set<std::string, std::less<>> texts_;  // Those of the frames, which all ranks share.
  std::vector<ThreadStack> threads_;
};

}  // namespace planetrace
