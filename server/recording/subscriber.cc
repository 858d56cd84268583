#include "server/recording/subscriber.h"

#include "proto/xplane/frame.h"
#include "proto/xplane/sample.h"

namespace planetrace {

const absl::StatusOr<std::string>& SharedChunk::Frame(int64_t shift_ns) {
  if (std::exchange(frame_shift_ns_, shift_ns) == shift_ns) return frame_;
  for (Run& run : chunk_.runs) run.line.timestamp_ns += shift_ns;
  frame_ = EncodeFrame(chunk_, process_id_, HoldsSamples(chunk_) ? 0 : chunk_.RowCount());
  for (Run& run : chunk_.runs) run.line.timestamp_ns -= shift_ns;
  return frame_;
}

}  // namespace planetrace
