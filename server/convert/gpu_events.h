#pragma once

#include <deque>
#include <filesystem>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "server/convert/device_plane.h"
#include "server/convert/launch_index.h"
#include "server/convert/name_table.h"
#include "server/convert/thread_names.h"

namespace planetrace {

struct GpuCounts {
  uint64_t unjoined = 0;   // Delivered without the scopes of their launch.
  uint64_t off_clock = 0;  // Dropped: their times fit no clock.
  uint64_t unidentified_collectives = 0;
  uint64_t without_device = 0;   // Delivered on the host's plane.
  uint64_t unknown_records = 0;  // Skipped: the agent is newer than the daemon.
  int64_t unseen_ps = 0;         // How long a GPU ran work that was launched before CUPTI attached.
  bool has_stepped = false;      // CUPTI's clock.
};

// Ties one process's device events to their causes: correlation id, to the launch call's thread and
// time, to the scopes open there.
//
// Records come in any order. Each waits for the end of the next round of draining, by when the
// scopes written before it have been read, and then for its launch call, in a bounded queue.
class GpuEvents {
 public:
  GpuEvents(const PlaneOutput& output, NameTable& names, ThreadNames& thread_names,
            const std::filesystem::path& scratch_folder);

  ScopeHistory& history() { return history_; }

  // False if the record, which includes its head, is malformed.
  bool Add(abi::RecordType type, absl::string_view record);
  void AddClockPair(const abi::RecordHead& head, uint64_t cupti_time);
  void NameStream(uint32_t stream, absl::string_view name);

  void EndRound();
  void Flush();
  void Finish();

  const GpuCounts& counts() const { return counts_; }

 private:
  using Name = std::shared_ptr<const std::string>;
  template <typename Record>
  struct Named {
    Record record;
    Name name;
  };
  struct Round {
    std::vector<Named<abi::ApiCall>> calls;
    std::vector<Named<abi::GpuActivity>> work;
  };

  template <typename Record>
  bool Read(absl::string_view bytes, Named<Record>& named);
  DevicePlane& PlaneOf(uint32_t device);
  std::optional<CuptiClock::Span> SpanOf(uint64_t start, uint64_t end);
  void Convert(Round& round);
  void AddCall(const Named<abi::ApiCall>& call, uint32_t device);
  void AddHostRow(uint32_t thread_id, LineKind kind, CuptiClock::Span span, const std::string& name,
                  std::span<const NamedStat> stats);
  void FlushCalls();
  uint32_t DeviceOf(const abi::GpuActivity& work, bool is_last_try) const;
  void AddToDevice(const Named<abi::GpuActivity>& work, uint32_t device, CuptiClock::Span span,
                   const std::optional<Launch>& launch);
  bool TryToAdd(const Named<abi::GpuActivity>& work, bool is_last_try);
  void RetryWaiting(bool is_last_try);

  const PlaneOutput& output_;
  NameTable& names_;
  ThreadNames& thread_names_;
  ScopeHistory history_;
  LaunchCause cause_;
  CuptiClock clock_;
  LaunchIndex launches_;
  ChunkBuilder calls_;
  int64_t now_ps_ = 0;
  Round this_round_;
  Round last_round_;
  std::deque<Named<abi::GpuActivity>> waiting_;
  int64_t next_retry_ps_ = 0;
  absl::flat_hash_map<uint32_t, Name> names_by_id_;
  absl::flat_hash_map<std::string, Name> names_by_text_;
  size_t name_bytes_ = 0;
  StreamNames stream_names_;
  std::map<uint32_t, DevicePlane> planes_;
  std::set<uint32_t> visible_devices_;
  absl::flat_hash_map<uint32_t, uint32_t> device_of_context_;
  uint32_t first_device_ = abi::kNoId;                        // Of the first context.
  absl::flat_hash_map<uint32_t, uint32_t> device_of_thread_;  // Where its last work ran.
  ScopeHistory::Context step_ = 0;
  uint32_t step_thread_ = 0;
  bool is_traced_from_start_ = false;
  GpuCounts counts_;
};

}  // namespace planetrace
