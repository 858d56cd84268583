// Where a thread that may hang is, and what its stack says about it.
#pragma once

#include <string>
#include <vector>

#include "proto/scan/profile.h"
#include "re2/re2.h"

namespace planetrace::report::hang {

inline constexpr int64_t kSecondPs = 1'000'000'000'000;
// Nothing that is shorter counts as standing still.
inline constexpr int64_t kShortestStayPs = LongCall::kMinPs;

struct Place {
  struct Frame {
    NameId name = kNoName;
    int32_t line = 0;  // The one that is running, or 0 if that is not known.
    bool is_native = false;
  };
  enum class Waits : uint8_t {
    kUnknown,  // It has no stack.
    kNo,
    kMaybe,  // It spins on one line in a CUDA process, as a wait for the GPU does.
    kYes,    // For other ranks, or for its GPU, on which a collective may be queued.
  };

  std::vector<Frame> frames;  // Outermost first.
  bool is_sampled = false;    // Otherwise it is from timed calls, which have no state.
  StackAndState state;
  int64_t stay_ps = 0;     // For how long it has been in just these functions.
  bool is_moving = false;  // It goes through many functions, and `frames` are only the commonest.
  Waits waits = Waits::kUnknown;

  bool MayWait() const { return waits == Waits::kMaybe || waits == Waits::kYes; }
  bool IsBlocked() const { return is_sampled && state.activity == ThreadActivity::kBlocked; }
};

// Of the thread that drives the process, at the end of `still`.
Place PlaceOf(const Profile& profile, const ProcessProfile& process, const Interval& still);
Place PlaceOfThread(const Profile& profile, const ThreadTimeline& thread, const Interval& still);

// Whether `pattern` matches a part of any frame's name, which includes its file or library.
bool HasFrame(const Profile& profile, const Place& place, const RE2& pattern);

bool IsInLoader(const Profile& profile, const Place& place);  // Waits for a batch, or makes one.
bool IsCompiling(const Profile& profile, const Place& place);
// It moves, imports modules, or saves or loads a checkpoint.
bool IsAtWork(const Profile& profile, const Place& place);
// It waits to be handed something to do, as a server's loop does.
bool AwaitsRequests(const Profile& profile, const Place& place);

// The name of the system call that it is blocked in. Empty if there is none.
std::string SystemCallOf(const Profile& profile, const Place& place);

// The index of the frame that a finding names: the innermost of the job's own code, or failing that
// of a package. The place must have frames.
size_t TellingFrameOf(const Profile& profile, const Place& place);

// "train.py:12 log_metrics", with the line that is running.
std::string LineText(const Profile& profile, const Place& place);
// That frame with its callers, and then the innermost that says what it waits in.
std::string StackText(const Profile& profile, const Place& place);

}  // namespace planetrace::report::hang
