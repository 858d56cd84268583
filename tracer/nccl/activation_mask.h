// Chooses the events that NCCL reports. NCCL has one activation mask for the whole process, which
// the plugin may change at any time, and which NCCL reads at the start of every call.
//
// Most bits only add callbacks. kKernelChannel, the only one that tells when a collective ends, is
// different. NCCL numbers each channel's work twice, on the GPU and on the host, and its proxy
// thread waits for the GPU to publish the host's number. The GPU publishes a number only for work
// that was called with the bit set. In NCCL 2.28 to 2.30 these calls can break that:
//
//   - A call in a CUDA graph counts once on the host, and at every replay on the GPU.
//   - A send to oneself, or one that leaves a channel idle, counts only on the GPU. A send and a
//     receive that share their work also share the bit, even if the mask changed between them.
//   - Among collectives that are fused into one kernel, broadcasts count only on the GPU, and the
//     GPU misreads the bit of those that have registered buffers.
//
// If the bit is then switched, the proxy thread may spin on a number that is never published, and
// ncclCommDestroy waits for that thread. So the bit follows the captures only while the job has
// made none of those calls. To know that, the plugin watches calls between captures too.
#pragma once

#include <atomic>
#include <cstdint>

namespace planetrace::agent {

// The mask of one copy of NCCL. Starts as all zeros, and any thread may use it.
class ActivationMask {
 public:
  // Takes charge of `bits`, which must stay mapped. `release` reads like 22809, or is 0 if unknown.
  // Returns null if the process has too many copies of NCCL; that copy then reports nothing.
  static ActivationMask* Adopt(int* bits, int interface, int release);
  static bool AnyIsAdopted();

  // Turns the reporting of collectives on or off, in every copy of NCCL.
  static void SwitchAll(bool on);

  // Why some copy of NCCL is not asked for ends, as the rest of a sentence. Null if all are.
  static const char* WhyNoEnds();
  // Whether a graph that was built during a capture has forced kKernelChannel to stay set.
  static bool AnyGraphKeepsEndsOn();

  // Whether a call that is being made now has kKernelChannel set.
  bool AsksForEnds() const;

  // The job is putting a call into a CUDA graph. Returns whether that call has kKernelChannel,
  // which every replay then has too.
  bool OnCallInGraph();
  // These bracket a group that holds one of the other calls listed above.
  void OnUnsafeGroupStart();
  void OnUnsafeGroupEnd();

 private:
  // When kKernelChannel is set.
  enum class Ends : uint8_t {
    kUndecided,
    kDuringCaptures,
    kUntilGroupsEnd,  // Then never again. Clearing it inside a group could split a pair.
    kAlwaysByRequest,
    kAlwaysAfterGraph,
    kNeverInThisRelease,
    kNeverByRequest,
    kNeverAfterUnsafeCall,
  };

  static Ends InitialEnds(int interface, int release);
  bool ChangeEnds(Ends from, Ends to);
  int WantedBits() const;
  void WriteBits();

  std::atomic<int*> bits_;
  std::atomic<int> interface_;
  std::atomic<Ends> ends_;
  std::atomic<int> unsafe_groups_;
};

}  // namespace planetrace::agent
