#pragma once

#include <map>
#include <tuple>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "client/import/imported_host.h"
#include "client/import/trace/staged_stream.h"

namespace planetrace {

// Writes the events of one window of a JSON trace, and decides which plane and line each goes to.
class TorchWriter {
 public:
  struct Target {
    ChunkBuilder* plane = nullptr;
    LineInfo line;
  };

  // `advance` is told now and then how many more events are written.
  TorchWriter(const TraceWindow& window, absl::FunctionRef<void(uint64_t)> advance,
              ImportedHost& output)
      : window_(window), trace_(*window.trace), advance_(advance), output_(output) {}

  // `thread` tells apart threads that the trace gives one tid. The result is valid until the next
  // call.
  const Target& TargetOf(const StagedStream::Item& event, LineKind kind, size_t thread = 0);

  absl::Status Write(const Target& target, int64_t start_ps, int64_t duration_ps,
                     absl::string_view name, const std::vector<NamedStat>& stats);
  // Writes a staged event with its own name and stats, and then those that are `added`. That is
  // faster than Write, since each text is looked up once for a chunk.
  absl::Status Copy(const Target& target, const StagedStream::Item& event,
                    const std::vector<NamedStat>& added);

  // Adds one to an entry of the process's Process.counts.
  void Count(const char* what) { ++(*output_.process().mutable_counts())[what]; }

  absl::Status Finish();

 private:
  absl::Status EndEvent(ChunkBuilder& plane);

  const TraceWindow& window_;
  const StagedTrace& trace_;
  absl::FunctionRef<void(uint64_t)> advance_;
  ImportedHost& output_;
  uint64_t written_ = 0;
  // A staged chunk's memos hold indexes in the output, below the number of the chunk they are of.
  uint64_t chunk_number_ = 1;
  std::vector<Stat> stats_;
  absl::flat_hash_map<std::tuple<const Track*, LineKind, size_t>, Target> targets_;
  // The ids that were made up for lines, by the pid, tid and thread that they stand for.
  std::map<std::tuple<int, int64_t, size_t>, int64_t> spare_lines_;
};

}  // namespace planetrace
