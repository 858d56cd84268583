// Adds up the work of one process's GPUs. All calls must come in the order of their events' starts.
#pragma once

#include <vector>

#include "proto/scan/attribution.h"
#include "proto/scan/idle_tally.h"
#include "proto/scan/training_time.h"

namespace planetrace::report {

class DeviceScan {
 public:
  DeviceScan(ProcessProfile& process, EventDecoder& decoder, Attribution& attribution,
             TrainingTime& training, IdleTally& idle, size_t max_kept)
      : process_(process),
        decoder_(decoder),
        attribution_(attribution),
        training_(training),
        idle_(idle),
        max_kept_(max_kept) {}

  void Add(const DecodedEvent& event, GpuUse& gpu, bool is_imported);
  void AddStep(const Interval& step);

  // The time of each node of Profile::kernels in training, or without steps in all. The process's
  // steps must be final.
  std::vector<int64_t> TakeKernelTimes();

 private:
  void CountLaunch(const DecodedEvent& kernel, const Attribution::Origin* launch);

  ProcessProfile& process_;
  EventDecoder& decoder_;
  Attribution& attribution_;
  TrainingTime& training_;
  IdleTally& idle_;
  const size_t max_kept_;
  uint64_t last_correlation_ = 0;  // Of a kernel.
  bool has_steps_ = false;
  int64_t first_step_end_ps_ = INT64_MAX;  // 0 once the second has begun.
  std::vector<int64_t> kernel_ps_;         // These three are by node.
  std::vector<int64_t> first_step_ps_;
  absl::flat_hash_map<NodeId, int64_t> since_last_step_ps_;  // It counts only if a step follows.
};

}  // namespace planetrace::report
