// Tells from a sample's stack and state what its thread was busy with, or waiting for.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "proto/scan/profile.h"

namespace planetrace::report::explain {

enum class State : uint8_t {
  // The thread's own work.
  kRunning,
  kSleep,    // It is blocked for a time of its own choosing, or in a call that none below covers.
  kLock,     // On a lock, a queue or a pipe: another thread or process has the work.
  kIo,       // On a file.
  kNetwork,  // On a socket.
  kMemory,   // On a page fault, or in an allocator that asks the system for memory.
  // What keeps it from that.
  kCore,
  kGil,
  kAwaiting,       // Other ranks, or its GPU.
  kMaybeAwaiting,  // It runs while a collective's kernel does, and may be spinning on that.
};
inline constexpr size_t kStates = static_cast<size_t>(State::kMaybeAwaiting) + 1;

// Which of the process's collectives are under way during a sample.
enum class Meeting : uint8_t { kNone, kOnHost, kOnDevice };

// Whose code a frame is. The later ones tell a user more.
enum class Owner : uint8_t { kRuntime, kNative, kStandardLibrary, kPackage, kJob };

// What a frame, or one of its callers, says that the thread is in.
enum Mark : uint16_t {
  kInLoader = 1 << 0,
  kInGc = 1 << 1,
  kInCompiler = 1 << 2,
  kInImport = 1 << 3,
  kInClient = 1 << 4,        // It has asked a server for something.
  kInBlockingPop = 1 << 11,  // It has asked a server for its next piece of work.
  // These hold only until Python code of the job or a package is called.
  kInRankWait = 1 << 5,  // Native code that waits for ranks or for a GPU.
  kInDistributed = 1 << 6,
  kInAllocator = 1 << 7,
  kInSocket = 1 << 8,
  kInEngine = 1 << 9,     // PyTorch code that may wait for its own threads, which wait for ranks.
  kInHandOver = 1 << 10,  // The standard library waits to be handed something.
};

// It remembers its answers, so keep one for many samples.
class StackTraits {
 public:
  explicit StackTraits(const Profile& profile) : profile_(profile) {}

  Owner OwnerOf(NameId frame) { return TraitsOf(frame).owner; }
  uint16_t MarksOf(StackId stack);
  State StateOf(const StackAndState& key, Meeting meeting);

  // Whether it waits on a lock or for a client to send, as most threads do for their next request.
  bool AwaitsRequest(const StackAndState& key);
  // Whether it sleeps for a time of its own choosing.
  bool Sleeps(const StackAndState& key) const;
  // Whether a call or scope of this name waits for work, or is start-up.
  bool IsNoService(NameId frame) { return TraitsOf(frame).is_no_service; }

  // The labels of its frames, outermost first. Native frames are kept only below the last Python
  // frame, and the C library's and the interpreter's are left out.
  std::vector<std::string> LabelsOf(StackId stack);

  const Profile& profile() const { return profile_; }

 private:
  struct FrameTraits {
    Owner owner = Owner::kRuntime;
    uint16_t marks = 0;
    bool is_no_service = false;
  };

  FrameTraits TraitsOf(NameId frame);
  State StateOfBlocked(NameId system_call, uint16_t marks);

  const Profile& profile_;
  absl::flat_hash_map<NameId, FrameTraits> frames_;
  absl::flat_hash_map<StackId, uint16_t> marks_;
  absl::flat_hash_map<NameId, State> system_calls_;
};

// For the label of a frame, sampled or timed.
Owner OwnerOfLabel(const std::string& label);
uint16_t MarksOfLabel(const std::string& label);

}  // namespace planetrace::report::explain
