// Finds damage in a host's stream.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/session.pb.h"
#include "proto/xplane/frame.h"

namespace planetrace {

struct CheckedFrames {
  std::vector<FrameLocation> frames;
  std::string warning;  // Empty if the file is as the manifest describes it.
};

// The frames that belong to the stream. Reads their headers alone.
absl::StatusOr<CheckedFrames> CheckFrames(const File& file, const v1::Host& host);

// Whether the frame's chunk or summary can be read.
absl::Status CheckContent(const File& file, const FrameLocation& frame);

// The warning for a frame that cannot.
std::string DescribeDamage(const File& file, const FrameLocation& frame, const absl::Status& why);

// How many of the file's first bytes are whole frames that decode, none of them repeated.
absl::StatusOr<uint64_t> SoundLength(const File& file);

}  // namespace planetrace
