#pragma once

#include <filesystem>
#include <memory>

#include "absl/status/status.h"
#include "server/convert/gpu_events.h"
#include "server/convert/host_events.h"
#include "server/convert/sample_events.h"

namespace planetrace {

// Turns one process's records into chunks, in bounded memory, whatever the records hold. It does so
// once, however many subscribers there are.
class ProcessConverter {
 public:
  // `untrusted_names` is the name table in shared memory.
  ProcessConverter(PlaneOutput& output, std::span<const char> untrusted_names,
                   std::filesystem::path scratch_folder, FileSource files = {});

  // What the subscribers ask for. GPU records are converted only while one of them has CUPTI.
  void SetSelections(std::span<const Selection> selections);

  // A private copy of some whole records. Each writer's come in the order written. A record of a
  // type that a newer agent has added is counted and skipped.
  absl::Status Add(uint32_t writer, uint32_t thread_id, absl::string_view records);
  void EndWriter(uint32_t writer);
  // Must come before the scopes that device events are to be joined with.
  void ExpectGpuWork() { Gpu(); }
  // No record that is still to come has the id of a name from that period.
  void ForgetNames(uint32_t period);

  // Ends a pass over all that the process has written so far. Threads are read one after another,
  // so a record that depends on other threads' records takes effect at the end of the next pass.
  void EndRound();
  // Delivers what is finished, although the chunks are not full.
  void Flush();
  void FlushSamples() { samples_.FlushReady(); }
  // Likewise, and also all samples, and the device events up to then that were still waiting for
  // their launches.
  void Settle(int64_t until_ns);
  // The process has ended, and with it the scopes that are still open.
  void Finish(int64_t time_ns);

  // These are not delivered, but are for a subscriber whose window has closed.
  // The scopes, ranges and collectives that are open now.
  ConvertedChunk OpenEvents() { return host_.OpenEvents(output_.now_ns); }
  std::vector<ConvertedChunk> UnseenGpuWork(Selection selection, Window window);
  const ThreadNames& thread_names() const { return thread_names_; }

 private:
  struct TracerStop {
    abi::Source source;
    int64_t time_ns;
    uint64_t round;
  };

  GpuEvents* Gpu();
  bool AddWide(HostEvents::Thread& thread, const abi::RecordHead& head, absl::string_view record);
  void NameStream(uint32_t stream, absl::string_view name);
  void NoteTracerStop(uint64_t source, int64_t time_ns);

  PlaneOutput& output_;
  std::filesystem::path scratch_folder_;
  NameTable names_;
  ThreadNames thread_names_;
  StreamNames stream_names_;
  HostEvents host_;
  SampleEvents samples_;
  std::vector<Selection> gpu_selections_;
  std::unique_ptr<GpuEvents> gpu_;
  WideRecord wide_;
  uint64_t round_ = 0;
  std::vector<TracerStop> tracer_stops_;
  // When the last record was written. A thread's very last one is written as it ends.
  absl::flat_hash_map<uint32_t, int64_t> last_ns_of_writer_;
};

}  // namespace planetrace
