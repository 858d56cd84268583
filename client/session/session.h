#pragma once

#include <atomic>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "proto/session.pb.h"
#include "proto/xplane/frame.h"

namespace planetrace {

// The clock method of a host that another tool profiled.
inline constexpr char kRecordedClock[] = "recorded";

// A stored session, open for reading. EventStream reads its events.
class Session {
 public:
  struct HostStream {
    std::filesystem::path path;  // Empty if the host gave nothing.
    std::vector<FrameLocation> frames;
    uint64_t chunk_bytes = 0;  // Of those frames.
  };

  // A damaged or missing stream is no failure: it becomes one of the manifest's warnings.
  static absl::StatusOr<Session> Open(const std::filesystem::path& folder);

  // Adds the other's hosts with their clocks. A stream that is here already is not added twice.
  absl::Status Absorb(Session other);

  // Decodes every chunk, so that damage inside one becomes a warning too. Reading the events does
  // the same.
  void Verify();

  // For showing progress: the size of all chunks, and how much of that streams have read, counting
  // `bytes` more. The count starts over for a reader that goes through the session again.
  uint64_t StoredBytes() const;
  uint64_t CountRead(uint64_t bytes);

  // Moves every event later on the common clock.
  void Delay(int64_t delay_ns);

  // Writes a copy that stands alone into a new folder.
  absl::Status SaveAs(const std::filesystem::path& folder) const;

  // Ties the life of a folder that this session reads from to the session.
  void KeepAlive(TemporaryFolder folder);

  // Records data that is missing. Any warning makes the result partial.
  void Warn(const std::string& text);
  void NoteOnHosts(const std::string& note);

  // Everything that is not complete, one line each, for a viewer or a report.
  std::vector<std::string> Shortfalls() const;

  // What a reader should know about inputs from other tools, though nothing is missing.
  std::vector<std::string> ImportNotes() const;
  // One of those: that hosts share no measured clock. Empty if they do.
  std::string ClockNote() const;

  const std::string& name() const { return name_; }
  void set_name(std::string name) { name_ = std::move(name); }
  const v1::Manifest& manifest() const { return manifest_; }
  int host_count() const { return manifest_.hosts_size(); }
  const v1::Host& host(int index) const { return manifest_.hosts(index); }
  const HostStream& stream(int index) const { return streams_[index]; }

  // Up to this time on the common clock, the host's events come from the history, which has no
  // kernels, operators or calls. 0 if none do.
  int64_t HistoryUntilNs(int index) const { return host(index).history_until_ns(); }

  // Time zero of every event, in nanoseconds since 1970 on the common clock. None is earlier.
  int64_t origin_ns() const { return origin_ns_; }
  // From the origin to the end of the capture or of its last event, whichever is later. It can be
  // more than one timeline holds.
  absl::Duration Length() const;

 private:
  absl::Status IndexHost(const std::filesystem::path& folder, v1::Host& host);

  std::string name_;
  v1::Manifest manifest_;
  std::vector<HostStream> streams_;
  int64_t origin_ns_ = 0;
  std::vector<TemporaryFolder> scratch_;
  std::unique_ptr<std::atomic<uint64_t>> bytes_read_ = std::make_unique<std::atomic<uint64_t>>(0);
};

// The last part of a folder's absolute path.
std::string FolderName(const std::filesystem::path& folder);

// Renames later hosts that share a name with an earlier one: node, node-2, node-3.
void MakeHostNamesUnique(v1::Manifest& manifest);

}  // namespace planetrace
