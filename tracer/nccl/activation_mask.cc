#include "tracer/nccl/activation_mask.h"

#include <atomic>
#include <cstdlib>
#include <cstring>

#include "tracer/agent/lifecycle.h"
#include "tracer/agent/system.h"
#include "tracer/nccl/plugin_abi.h"

namespace planetrace::agent {
namespace {

constexpr int kOperationEvents = nccl::kGroup | nccl::kCollective | nccl::kPointToPoint;
constexpr int kCallEvents =
    nccl::kGroupApi | nccl::kCollectiveApi | nccl::kPointToPointApi | nccl::kKernelLaunch;

struct ActivationMask {
  std::atomic<int*> bits;
  std::atomic<int> capture_bits;  // Those that are set during captures.
};

ActivationMask activation_masks[4];
std::atomic<bool> masks_are_on;
bool job_asks_for_ends;

// It is read only once, so a job that changes its environment cannot switch the bit.
__attribute__((constructor(kSettingsFirst))) void ReadEndsSetting() {
  const char* setting = getenv("PLANETRACE_NCCL_ENDS");
  job_asks_for_ends = setting != nullptr && strcmp(setting, "1") == 0;
}

// The job's threads and the tracer's may be here at once. Whoever finds that the switch moved under
// it writes again, so the last write always agrees with the switch.
void WriteCaptureBits(const ActivationMask& mask) {
  const std::atomic_ref bits(*mask.bits.load());
  bool on = false;
  do {
    on = masks_are_on;
    if (on) {
      bits |= mask.capture_bits;
    } else {
      bits &= nccl::kKernelChannel;
    }
  } while (on != masks_are_on);
}

}  // namespace

bool AdoptActivationMask(int* bits, int interface) {
  // Before v5 nothing tells that a call is in a graph, so no end could be trusted.
  const bool asks_for_ends = job_asks_for_ends && interface >= 5;
  for (ActivationMask& mask : activation_masks) {
    int* held = nullptr;
    if (!mask.bits.compare_exchange_strong(held, bits) && held != bits) continue;
    mask.capture_bits = kOperationEvents | (interface >= 5 ? kCallEvents : 0);
    if (asks_for_ends) std::atomic_ref(*bits).fetch_or(nccl::kKernelChannel);
    WriteCaptureBits(mask);
    return asks_for_ends;
  }
  *bits = 0;
  return false;
}

bool AnyMaskIsAdopted() { return activation_masks[0].bits != nullptr; }

void SwitchActivationMasks(bool on) {
  masks_are_on = on;
  for (const ActivationMask& mask : activation_masks) {
    if (mask.bits != nullptr) WriteCaptureBits(mask);
  }
}

}  // namespace planetrace::agent
