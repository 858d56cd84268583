#pragma once

#include <map>

#include "proto/analysis/process_analysis.h"
#include "proto/stream/event_stream.h"

namespace planetrace {

// Finds the steps of each process of one stream, as a report does, while the stream is exported.
class HostSteps {
 public:
  HostSteps(const EventStream& stream, size_t max_steps) : stream_(stream), max_steps_(max_steps) {}

  void AddChunk(const LoadedChunk& loaded);

  // From the chunks so far.
  analysis::StepSummary StepsOf(const v1::Process& process) const;

 private:
  const EventStream& stream_;
  size_t max_steps_;
  analysis::Names names_;
  analysis::MemoryBudget budget_;
  std::map<const v1::Process*, analysis::ProcessAnalysis> analyses_;
};

}  // namespace planetrace
