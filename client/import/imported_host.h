#pragma once

#include <map>
#include <optional>
#include <string>

#include "client/import/imported_jobs.h"
#include "client/session/import_marks.h"
#include "client/session/session.h"
#include "proto/xplane/chunk_builder.h"

namespace planetrace {

// In 2096. The sum of two times up to this still fits in 63 bits.
inline constexpr int64_t kLatestImportNs = 4'000'000'000'000'000'000;

// Whether a time counts from 1970, and not from a boot or from the start of a profile.
constexpr bool IsCalendarTime(int64_t time_ns) { return time_ns >= 1'000'000'000'000'000'000; }

// The job of profiles from JAX and TensorFlow, which do not name theirs.
inline constexpr char kXlaJobName[] = "imported-xla";

// In Process.counts: the steps that were added to a trace which marks none.
inline constexpr char kFoundStepsCount[] = "steps found by the optimizer";

// Writes what one process of another tool recorded as a session in a temporary folder.
class ImportedHost {
 public:
  static constexpr uint32_t kProcessId = 1;

  static absl::StatusOr<ImportedHost> Create();

  absl::Status AddChunk(const Chunk& chunk, uint32_t process_id = kProcessId);

  // A plane whose chunks are written for the caller, who calls FlushIfFull after each event.
  ChunkBuilder& PlaneOf(const std::string& name, int64_t id, uint32_t process_id = kProcessId);
  // It is full at that `share` of the most that a chunk may hold.
  absl::Status FlushIfFull(ChunkBuilder& plane, uint32_t process_id = kProcessId, double share = 1);

  // Widens the window, as each event does.
  void Cover(int64_t time_ns);

  // The end that the profile gives itself, though its last events may end a little later.
  void SetStop(int64_t time_ns) { recorded_stop_ns_ = time_ns; }

  // Makes the host partial, for something that the capture lacked before it was exported.
  void AddExportedShortfall(absl::string_view text);

  // Writes what the planes hold, which frees their memory. References to them stay valid.
  absl::Status Flush();
  // Ends the writing of events, and completes the clues with the rank and the window.
  absl::Status Close(const std::string& name);
  // Follows Close. Until then, the host and its process can still be changed.
  absl::StatusOr<Session> Finish() &&;

  v1::Host& host() { return host_; }
  v1::Process& process() { return *host_.mutable_processes(0); }
  JobClues& clues() { return clues_; }
  const JobClues& clues() const { return clues_; }
  const std::filesystem::path& folder() const { return folder_.path(); }

 private:
  explicit ImportedHost(TemporaryFolder folder) : folder_(std::move(folder)) {}

  TemporaryFolder folder_;
  File stream_;
  v1::Host host_;
  JobClues clues_;
  std::map<std::pair<uint32_t, std::string>, ChunkBuilder> planes_;
  uint32_t checksum_ = 0;
  int64_t start_ns_ = INT64_MAX;
  int64_t stop_ns_ = INT64_MIN;
  std::optional<int64_t> recorded_stop_ns_;
};

}  // namespace planetrace
