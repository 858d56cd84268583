// A frame that is encoded once, and can then be given any time for the cost of a copy.
//
// A capture's window is not known until it starts, and encoding the chunks of 10,000 ranks anew
// would take longer than all that the client does. But a chunk's rows count from the timestamps of
// its runs, so only those need to change. They are kept apart, and go in front of the rest as an
// uncompressed block of the same zstd frame. Protobuf takes fields in any order.
//
//   frame header | zstd's header | raw block: the runs | compressed blocks: all other fields
//
// Unlike a daemon's, the zstd frame has no checksum.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "proto/chunk.pb.h"
#include "proto/xplane/chunk.h"
#include "server/convert/timeline.h"

namespace planetrace::fleet {

class StoredFrame {
 public:
  static absl::StatusOr<StoredFrame> Of(const Chunk& chunk, uint32_t process_id);

  // Its bytes in a stream, with all its times later by that much.
  std::string Shifted(int64_t shift_ns) const;
  // The part of it in the window.
  absl::StatusOr<StoredFrame> CutTo(Window window) const;

  const v1::FrameHeader& header() const { return header_; }
  uint64_t samples() const { return samples_; }

 private:
  v1::FrameHeader header_;
  uint64_t samples_ = 0;
  std::string runs_;  // An EncodedChunk with nothing else.
  std::string blocks_;
  size_t plain_size_ = 0;  // Of what the blocks hold.
};

}  // namespace planetrace::fleet
