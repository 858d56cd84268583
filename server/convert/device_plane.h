#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "server/convert/launch_cause.h"
#include "server/convert/plane_output.h"
#include "server/convert/unseen_work.h"
#include "tracer/abi/gpu_records.h"

namespace planetrace {

using StreamNames = absl::flat_hash_map<uint32_t, std::string>;

// One process's work on one GPU, for the subscribers that have one selection.
class DevicePlane {
 public:
  DevicePlane(uint32_t id, PlaneOutput& output, Selection selection,
              const StreamNames& stream_names);

  void Describe(const abi::GpuDevice& device, absl::string_view name);

  // `cause` is null if the launch is unknown. A correlation id of kNoId is left out.
  void Add(const abi::GpuActivity& work, absl::string_view name, Span span,
           const LaunchCause* cause);
  // A chunk with one event, for the work that ran into the window unseen.
  ConvertedChunk ShowUnseenWork(const UnseenWork::Backlog& backlog, Window window);
  void Flush();

 private:
  void NameLines();
  ConvertedChunk FinishChunk();
  Stat DetailsStat(const abi::GpuActivity& work);
  void UseCause(const LaunchCause* cause);
  Stat OpStat(const abi::GpuActivity& work, absl::string_view name, const LaunchCause* cause);

  PlaneOutput& output_;
  const Selection selection_;
  const StreamNames& stream_names_;
  abi::GpuDevice device_{};
  std::string device_name_;
  bool is_described_ = false;
  PlaneBuilder builder_;
  absl::flat_hash_map<uint32_t, uint32_t> kinds_on_stream_;
  std::vector<Stat> stats_;

  // These hold indexes into the builder, and go when it starts afresh.
  absl::flat_hash_map<std::string, Stat> details_;
  std::vector<Stat> cause_stats_;
  std::optional<Stat> op_stat_;
  absl::flat_hash_map<std::pair<uint32_t, uint64_t>, Stat> own_ops_;  // By type and op_stat_.
  uint64_t cause_version_ = 0;
};

}  // namespace planetrace
