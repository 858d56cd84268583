#include "tracer/nccl/activation_mask.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "tracer/nccl/plugin_abi.h"

namespace planetrace::agent {
namespace {

constexpr int kOperationEvents = nccl::kGroup | nccl::kCollective | nccl::kPointToPoint;
constexpr int kCallEvents = nccl::kGroupApi | nccl::kCollectiveApi | nccl::kPointToPointApi;

ActivationMask activation_masks[4];
std::atomic<bool> masks_are_on;

}  // namespace

ActivationMask* ActivationMask::Adopt(int* bits, int interface, int release) {
  for (ActivationMask& mask : activation_masks) {
    int* held = nullptr;
    if (!mask.bits_.compare_exchange_strong(held, bits) && held != bits) continue;
    mask.interface_ = interface;
    mask.ChangeEnds(Ends::kUndecided, InitialEnds(interface, release));
    mask.WriteBits();
    return &mask;
  }
  *bits = 0;
  return nullptr;
}

// Before v5 nothing tells that a call is in a graph. NCCL 2.31 times its kernels in another way,
// which is reported to slow small collectives by up to 13%, so there the user has to ask.
ActivationMask::Ends ActivationMask::InitialEnds(int interface, int release) {
  if (interface < 5) return Ends::kNeverInThisRelease;
  const char* setting = getenv("PLANETRACE_NCCL_ENDS");
  if (setting != nullptr && strcmp(setting, "0") == 0) return Ends::kNeverByRequest;
  if (setting != nullptr && strcmp(setting, "1") == 0) return Ends::kAlwaysByRequest;
  return release >= 22800 && release < 23100 ? Ends::kDuringCaptures : Ends::kNeverInThisRelease;
}

bool ActivationMask::AnyIsAdopted() { return activation_masks[0].bits_ != nullptr; }

void ActivationMask::SwitchAll(bool on) {
  masks_are_on = on;
  for (ActivationMask& mask : activation_masks) {
    if (mask.bits_ != nullptr) mask.WriteBits();
  }
}

bool ActivationMask::AnyGraphKeepsEndsOn() {
  return std::ranges::any_of(activation_masks, [](const ActivationMask& mask) {
    return mask.ends_ == Ends::kAlwaysAfterGraph;
  });
}

const char* ActivationMask::WhyNoEnds() {
  for (const ActivationMask& mask : activation_masks) {
    switch (mask.ends_) {
      case Ends::kNeverInThisRelease:
        return "this NCCL is not asked for their ends. That takes 2.28 to 2.30, or a later one and "
               "PLANETRACE_NCCL_ENDS=1 in the job";
      case Ends::kNeverByRequest:
        return "the job has PLANETRACE_NCCL_ENDS=0";
      case Ends::kNeverAfterUnsafeCall:
        return "the job uses CUDA graphs, sends and receives or fused collectives, and NCCL can "
               "then hang if it is asked for ends only during captures. PLANETRACE_NCCL_ENDS=1 in "
               "the job asks from its start";
      default:
        break;
    }
  }
  return nullptr;
}

bool ActivationMask::AsksForEnds() const {
  return (std::atomic_ref(*bits_.load()).load() & nccl::kKernelChannel) != 0;
}

// NCCL reads the mask before it tells of the call, so the bit cannot be kept out of this one. From
// then on the only safe course is to leave it set.
bool ActivationMask::OnCallInGraph() {
  if (!AsksForEnds()) {
    if (ChangeEnds(Ends::kDuringCaptures, Ends::kNeverAfterUnsafeCall)) WriteBits();
    return false;
  }
  if (ends_ != Ends::kAlwaysByRequest) ends_ = Ends::kAlwaysAfterGraph;
  WriteBits();
  return true;
}

// The first unsafe group does no harm if all of it has the bit: the GPU only gets ahead of the
// host, and it has published every number on the way.
void ActivationMask::OnUnsafeGroupStart() {
  ++unsafe_groups_;
  const Ends next = AsksForEnds() ? Ends::kUntilGroupsEnd : Ends::kNeverAfterUnsafeCall;
  if (ChangeEnds(Ends::kDuringCaptures, next)) WriteBits();
}

void ActivationMask::OnUnsafeGroupEnd() {
  if (--unsafe_groups_ == 0 && ChangeEnds(Ends::kUntilGroupsEnd, Ends::kNeverAfterUnsafeCall)) {
    WriteBits();
  }
}

bool ActivationMask::ChangeEnds(Ends from, Ends to) {
  return ends_.compare_exchange_strong(from, to);
}

int ActivationMask::WantedBits() const {
  const bool on = masks_are_on;
  int bits = on ? kOperationEvents : 0;
  if (on && interface_ >= 5) bits |= kCallEvents | nccl::kKernelLaunch;
  switch (ends_) {
    case Ends::kDuringCaptures:
      return bits | (on ? nccl::kKernelChannel : kCallEvents);
    case Ends::kUntilGroupsEnd:
    case Ends::kAlwaysByRequest:
    case Ends::kAlwaysAfterGraph:
      return bits | kCallEvents | nccl::kKernelChannel;
    default:
      return bits;
  }
}

// The job's threads and the tracer's may be here at once. Whoever finds that the settings changed
// under it writes again, so the last write is always of the newest settings.
void ActivationMask::WriteBits() {
  int written = 0;
  do {
    written = WantedBits();
    std::atomic_ref(*bits_.load()).store(written);
  } while (written != WantedBits());
}

}  // namespace planetrace::agent
