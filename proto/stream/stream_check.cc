#include "proto/stream/stream_check.h"

#include <set>

#include "proto/base/contract.h"
#include "proto/base/status.h"
#include "proto/base/units.h"
#include "proto/stream/progress.h"
#include "proto/xplane/compression.h"
#include "proto/xplane/framing.h"

namespace planetrace {
namespace {

class SeenFrames {
 public:
  // False for a repetition: a frame with an earlier one's process, times, counts and size.
  bool Add(const FrameLocation& frame) {
    return seen_.emplace(frame.header.SerializeAsString(), frame.chunk_size).second ||
           frame.header.rows() == 0;
  }

 private:
  std::set<std::pair<std::string, uint32_t>> seen_;
};

// Takes out the frames past the recorded length that are not the stream's, such as those of a copy
// that was appended to itself. A client that is killed has written more than its last manifest
// says, so for a host that is not complete only repeated frames go. Returns whether any did.
bool DropStrayFrames(const v1::Host& host, std::vector<FrameLocation>& frames) {
  SeenFrames seen;
  std::vector<FrameLocation> kept;
  for (FrameLocation& frame : frames) {
    const bool is_new = seen.Add(frame);
    if (EndOfFrame(frame) <= host.stream().bytes() || (is_new && host.status() != kComplete)) {
      kept.push_back(std::move(frame));
    }
  }
  frames.swap(kept);
  return frames.size() < kept.size();
}

}  // namespace

absl::StatusOr<CheckedFrames> CheckFrames(const File& file, const v1::Host& host) {
  ASSIGN_OR_RETURN(FrameIndex index, IndexFrames(file));
  CheckedFrames checked{.frames = std::move(index.frames)};
  const std::string name = file.path().string();
  const uint64_t recorded = host.stream().bytes();
  if (file.size() < recorded) {
    checked.warning = absl::StrCat(name, " is cut short: it has ", FormatCount(file.size()), " of ",
                                   FormatCount(recorded), " bytes");
  } else if (file.size() > recorded &&
             (DropStrayFrames(host, checked.frames) || host.status() == kComplete)) {
    checked.warning = absl::StrCat(name, " is too long: it has ", FormatCount(file.size()),
                                   " bytes and should have ", FormatCount(recorded),
                                   ", so what was added is left out");
  } else if (index.damaged_bytes > 0 && !host.stream().unfinished()) {
    checked.warning = absl::StrCat(name, " is damaged: ", FormatBytes(index.damaged_bytes),
                                   " of it cannot be read");
  }
  return checked;
}

std::string DescribeDamage(const File& file, const FrameLocation& frame, const absl::Status& why) {
  const v1::FrameHeader& header = frame.header;
  if (header.is_summary()) {
    return absl::StrCat(file.path().string(),
                        " is damaged, which loses its summary: ", why.message());
  }
  const bool holds_samples = header.rows() > 0 && header.events() == 0;
  return absl::StrCat(
      file.path().string(), " is damaged at byte ", frame.chunk_offset, ", which loses ",
      holds_samples ? Plural(header.rows(), "row") + " of samples" : Plural(header.rows(), "event"),
      ": ", why.message());
}

absl::Status CheckContent(const File& file, const FrameLocation& frame) {
  if (!frame.header.is_summary()) return ReadChunk(file, frame).status();
  ASSIGN_OR_RETURN(const std::string packed, file.ReadAt(frame.chunk_offset, frame.chunk_size));
  return Decompress(packed).status();
}

absl::StatusOr<uint64_t> SoundLength(const File& file) {
  ASSIGN_OR_RETURN(const FrameIndex index, IndexFrames(file));
  Progress progress("Checking " + file.path().string(), file.size());
  uint64_t length = 0;
  SeenFrames seen;
  for (const FrameLocation& frame : index.frames) {
    if (StartOfFrame(frame) != length || !seen.Add(frame) || !CheckContent(file, frame).ok()) break;
    length = EndOfFrame(frame);
    progress.AdvanceTo(length);
  }
  return length;
}

}  // namespace planetrace
