#pragma once

#include <atomic>
#include <filesystem>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "proto/session.pb.h"
#include "proto/xplane/frame.h"

namespace planetrace {

// Some hosts, and the files that hold their frames. This is what EventStream reads: in the client a
// stored session, and in a daemon the spool of one capture.
class HostStreams {
 public:
  struct HostStream {
    std::filesystem::path path;  // Empty if the host gave nothing.
    std::vector<FrameLocation> frames;
    uint64_t chunk_bytes = 0;  // Of those frames.
    // Set if its daemon sent a summary. `frames` then has the events of few processes, or of none.
    std::optional<FrameLocation> summary;
  };

  // Of the one host of a daemon's report, whose frames those are.
  static HostStreams OfHost(const v1::Host& host, int64_t start_ns, int64_t stop_ns,
                            const std::filesystem::path& path, std::vector<FrameLocation> frames);

  // For showing progress: the size of all chunks, and how much of that streams have read, counting
  // `bytes` more. The count starts over for a reader that goes through the streams again.
  uint64_t StoredBytes() const { return stored_bytes_; }
  uint64_t CountRead(uint64_t bytes);

  // Records data that is missing. Any warning makes the result partial. Several threads may warn at
  // once, and SortWarningsFrom then gives those from the nth on an order that timing has no part
  // in.
  void Warn(const std::string& text);
  void SortWarningsFrom(int first);

  const std::string& name() const { return name_; }
  const v1::Manifest& manifest() const { return manifest_; }
  int host_count() const { return manifest_.hosts_size(); }
  const v1::Host& host(int index) const { return manifest_.hosts(index); }
  const HostStream& stream(int index) const { return streams_[index]; }

  // Time zero of every event, in nanoseconds since 1970 on the common clock. None is earlier.
  int64_t origin_ns() const { return origin_ns_; }
  // From the origin to the end of the capture or of its last event, whichever is later. It can be
  // more than one timeline holds.
  absl::Duration Length() const;

 protected:
  // Makes those the frames of `stream`, which is the host's. The host gains an entry for each
  // process that has frames and is not listed.
  void SetFrames(std::vector<FrameLocation> frames, v1::Host& host, HostStream& stream);
  // Leaves the manifest with none.
  std::vector<std::string> TakeWarnings();

  std::string name_;
  v1::Manifest manifest_;
  std::vector<HostStream> streams_;
  int64_t origin_ns_ = 0;
  uint64_t stored_bytes_ = 0;

 private:
  std::set<std::string> warned_;
  std::unique_ptr<std::atomic<uint64_t>> bytes_read_ = std::make_unique<std::atomic<uint64_t>>(0);
};

}  // namespace planetrace
