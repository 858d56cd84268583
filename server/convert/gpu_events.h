#pragma once

#include <deque>
#include <filesystem>
#include <list>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "server/convert/cupti_clock.h"
#include "server/convert/device_plane.h"
#include "server/convert/launch_index.h"
#include "server/convert/name_table.h"
#include "server/convert/thread_names.h"

namespace planetrace {

// Ties one process's device events to their causes: correlation id, to the launch call's thread and
// time, to the scopes open there.
//
// Records come in any order. Each waits for the end of the next round of draining, by when the
// scopes written before it have been read, and then for its launch call, in a bounded queue.
class GpuEvents {
 public:
  GpuEvents(PlaneOutput& output, NameTable& names, const ThreadNames& thread_names,
            const StreamNames& stream_names, const std::filesystem::path& scratch_folder);

  ScopeHistory& history() { return history_; }
  // Those that the subscribers have, without repeats. Each gets device planes of its own.
  void SetSelections(const std::vector<Selection>& selections);

  // False if the record, which includes its head, is malformed.
  bool Add(abi::RecordType type, absl::string_view record);
  void AddClockPair(const abi::RecordHead& head, uint64_t cupti_time);
  void ForgetNameIds() { names_by_id_.clear(); }

  void EndRound();
  void Flush();
  // Work that began by then waits no longer for its launch call.
  void Settle(int64_t until_ns);

  // For each GPU that ran into the window with work from before CUPTI attached, one event.
  std::vector<ConvertedChunk> ShowUnseenWork(Selection selection, Window window);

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
  struct Device {
    std::optional<Named<abi::GpuDevice>> description;
    UnseenWork unseen;
  };
  struct View {
    View(ScopeHistory& history, Selection selection)
        : selection(selection), cause(history, selection) {}

    const Selection selection;
    LaunchCause cause;
    std::map<uint32_t, DevicePlane> planes;
  };

  template <typename Record>
  bool Read(absl::string_view bytes, Named<Record>& named);
  void Describe(const Named<abi::GpuDevice>& device);
  DevicePlane& PlaneOf(View& view, uint32_t device);
  std::optional<Span> SpanOf(uint64_t start, uint64_t end);
  void Convert(Round& round);
  void AddCall(const Named<abi::ApiCall>& call, uint32_t device);
  void AddHostRow(uint32_t thread_id, LineKind kind, Span span, const std::string& name,
                  std::span<const NamedStat> stats);
  void FlushCalls();
  uint32_t DeviceOf(const abi::GpuActivity& work, bool is_last_try) const;
  void AddToDevice(const Named<abi::GpuActivity>& work, uint32_t device, Span span,
                   const std::optional<Launch>& launch);
  bool TryToAdd(const Named<abi::GpuActivity>& work, bool is_last_try);
  void RetryWaiting();

  PlaneOutput& output_;
  NameTable& names_;
  const ThreadNames& thread_names_;
  const StreamNames& stream_names_;
  ScopeHistory history_;
  CuptiClock clock_;
  LaunchIndex launches_;
  PlaneBuilder calls_;
  Round this_round_;
  Round last_round_;
  std::deque<Named<abi::GpuActivity>> waiting_;
  int64_t next_retry_ns_ = 0;
  absl::flat_hash_map<uint32_t, Name> names_by_id_;
  absl::flat_hash_map<std::string, Name> names_by_text_;
  size_t name_bytes_ = 0;
  std::list<View> views_;
  std::map<uint32_t, Device> devices_;
  std::set<uint32_t> visible_devices_;
  absl::flat_hash_map<uint32_t, uint32_t> device_of_context_;
  uint32_t first_device_ = abi::kNoId;                        // Of the first context.
  absl::flat_hash_map<uint32_t, uint32_t> device_of_thread_;  // Where its last work ran.
  ScopeHistory::Context step_ = 0;
  uint32_t step_thread_ = 0;
  bool is_traced_from_start_ = false;
};

}  // namespace planetrace
