// What a capture, or anything else that wants a process's events, gives to its recording.
#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "proto/session.pb.h"
#include "proto/xplane/chunk.h"
#include "server/convert/selection.h"
#include "server/convert/timeline.h"

namespace planetrace {

// Agents are started this long before a window opens, so that none is late for it.
inline constexpr int64_t kStartLeadNs = 500 * kNsPerMs;
inline constexpr int kSamplesPerSecond = 100;
// How long a brief subscription goes on after its first sample. A few more ticks make up for a
// stack that changed while it was read, and bring the native frames of running threads.
inline constexpr int64_t kBriefSamplingNs = 30 * kNsPerMs;

// A chunk on its way to the subscribers that get just these rows. It is compressed only once.
class SharedChunk {
 public:
  SharedChunk(Chunk& chunk, uint32_t process_id) : chunk_(chunk), process_id_(process_id) {}

  // Its times are on the daemon's clock.
  const Chunk& chunk() const { return chunk_; }
  uint32_t process_id() const { return process_id_; }
  // The chunk as a stream holds it, with `shift_ns` added to its times.
  const absl::StatusOr<std::string>& Frame(int64_t shift_ns);

 private:
  Chunk& chunk_;
  const uint32_t process_id_;
  std::optional<int64_t> frame_shift_ns_;
  absl::StatusOr<std::string> frame_;
};

// Its methods are called on the recordings' threads, which they must not hold up.
class Subscriber {
 public:
  enum class Stage { kPreparing, kPrepared, kRecording, kFinished };

  virtual ~Subscriber() = default;

  // On the daemon's clock. Wake the recording when it changes. Once its stop has passed, it stays.
  virtual Window window() const = 0;
  // After an error, the chunk's events count as dropped for that reason.
  virtual absl::Status Take(SharedChunk& chunk) = 0;
  // Only with `opens_in_past`: the subscriber gets every chunk from now on, and has had none.
  virtual void OnFollowing(uint32_t /*process_id*/) {}
  // Only with `sees_open_events`: those that are open, each time that the others have been given.
  virtual void SeeOpenEvents(uint32_t /*process_id*/, const Chunk& /*open*/) {}
  // How the process is doing. After kFinished, its recording never calls the subscriber again.
  virtual void OnProgress(Stage stage, v1::Process process) = 0;
};

struct SubscriptionRequest {
  Subscriber* subscriber = nullptr;
  Selection selection;
  int samples_per_second = kSamplesPerSecond;  // The agent takes the most that anyone asks for.
  bool cupti_teardown = false;
  bool with_arguments = false;  // Whether reports hold the whole command line.
  absl::Duration attach_timeout;
  // It wants one look at each thread and no events, and ends by itself once it has had that.
  bool is_brief = false;
  // The process came after the subscriber began, so a late start is no loss.
  bool is_latecomer = false;
  // It lasts for as long as the process does, so it must cost next to nothing.
  bool is_standing = false;
  bool sees_open_events = false;
  // It adds few events or none, so it leaves the sizing of the buffer to others.
  bool writes_little = false;
  // Its window opens before it subscribes, and it has that part from elsewhere.
  bool opens_in_past = false;
  // These size the buffer, unless another capture has: what the user asked for, or else, unless it
  // is a latecomer, its share of the budget.
  uint64_t asked_bytes = 0;
  uint64_t share_bytes = 0;
};

}  // namespace planetrace
