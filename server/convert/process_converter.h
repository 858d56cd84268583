#pragma once

#include <filesystem>
#include <memory>

#include "absl/status/status.h"
#include "server/convert/gpu_events.h"
#include "server/convert/host_events.h"

namespace planetrace {

// Turns one process's records into chunks, in bounded memory, whatever the records hold.
class ProcessConverter {
 public:
  // `untrusted_names` is the name table in shared memory. `output` may change between calls.
  ProcessConverter(const PlaneOutput& output, std::span<const char> untrusted_names,
                   std::filesystem::path scratch_folder);

  // A private copy of some whole records. Each writer's come in the order written. A record of a
  // type that a newer agent has added is counted and skipped.
  absl::Status Add(uint32_t writer, uint32_t thread_id, absl::string_view records);
  void EndWriter(uint32_t writer);
  // Must come before the scopes that device events are to be joined with.
  void ExpectGpuWork() { Gpu(); }

  // Ends a pass over all that the process has written so far.
  void EndRound();
  // Delivers what is finished, although the chunks are not full.
  void Flush();
  // Scopes that are still open end at `time_ps`.
  void Finish(int64_t time_ps);

  GpuCounts gpu_counts() const;

 private:
  GpuEvents& Gpu();
  bool AddWide(HostEvents::Thread& thread, const abi::RecordHead& head, absl::string_view record);

  const PlaneOutput& output_;
  std::filesystem::path scratch_folder_;
  NameTable names_;
  ThreadNames thread_names_;
  HostEvents host_;
  std::unique_ptr<GpuEvents> gpu_;
  WideRecord wide_;
  uint64_t unknown_records_ = 0;
  // When the last record was written. A thread's very last one is written as it ends.
  absl::flat_hash_map<uint32_t, int64_t> last_ps_of_writer_;
};

}  // namespace planetrace
