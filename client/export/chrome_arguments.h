#pragma once

#include <optional>

#include "client/export/json_text.h"
#include "client/export/timeline.h"

namespace planetrace {

// Turns events' stats into the "args" of one file of Chrome's trace JSON, under PyTorch's names.
class ChromeArguments {
 public:
  // With `as_pytorch`, each step has a ProfilerStep around it.
  explicit ChromeArguments(bool as_pytorch) : as_pytorch_(as_pytorch) {}

  void BeginProcess() { correlation_offset_.reset(); }

  // Writes what goes between the braces. It uses the string memos of the event's chunk.
  void Put(const Event& event, const TrackTraits& track, const EventLinks& links, JsonText& json);

 private:
  uint64_t CorrelationOf(uint64_t id);

  const bool as_pytorch_;
  uint64_t launching_processes_ = 0;
  std::optional<uint64_t> correlation_offset_;  // Of the current process.
};

}  // namespace planetrace
