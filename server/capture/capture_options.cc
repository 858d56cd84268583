#include "server/capture/capture_options.h"

#include "absl/strings/str_cat.h"
#include "proto/base/units.h"
#include "server/history/follower.h"
#include "tracer/abi/shared_memory.h"

namespace planetrace {
namespace {

constexpr uint32_t kDefaultLevel = 2;
constexpr absl::Duration kDefaultAttachTimeout = absl::Seconds(20);
constexpr absl::Duration kLongestAttachTimeout = absl::Minutes(10);
constexpr absl::Duration kLongestBriefCapture = absl::Seconds(5);
constexpr absl::Duration kDefaultLease = absl::Seconds(30);

absl::Duration DurationOr(int64_t ns, absl::Duration fallback) {
  return ns > 0 ? absl::Nanoseconds(ns) : fallback;
}

Selection SelectionOf(const v1::CaptureOptions& options) {
  if (options.only_samples()) return {.tracers = Selection::kSamples};
  Selection selection{.tracers = Selection::kNvtx};
  selection.level =
      options.level() == 0 ? kDefaultLevel : std::min<uint32_t>(options.level(), abi::kMaxLevel);
  if (!options.no_gpu()) selection.tracers |= Selection::kCupti;
  if (!options.no_nccl()) selection.tracers |= Selection::kNccl;
  if (!options.no_samples()) selection.tracers |= Selection::kSamples;
  if (!options.no_steps()) selection.tracers |= Selection::kTraining | Selection::kDistributed;
  if (options.python()) selection.tracers |= Selection::kPython;
  if (options.torch()) selection.tracers |= Selection::kTorch;
  if (options.torch_shapes()) selection.tracers |= Selection::kTorch | Selection::kTorchShapes;
  return selection;
}

}  // namespace

absl::Status CheckOptions(const v1::CaptureOptions& options) {
  const uint64_t bytes = options.buffer_bytes();
  if (bytes == 0 || (bytes >= abi::kMinBufferBytes && bytes <= abi::kMaxBufferBytes)) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(absl::StrCat("the buffer size must be from ",
                                                 FormatBytes(abi::kMinBufferBytes), " to ",
                                                 FormatBytes(abi::kMaxBufferBytes)));
}

bool IsAllPast(const v1::PrepareRequest& request) {
  return request.history_ns() != 0 && request.duration_ns() == 0;
}

SubscriptionRequest SubscriptionFor(const v1::PrepareRequest& request) {
  const v1::CaptureOptions& options = request.options();
  const bool opens_in_past = request.history_ns() != 0;
  const bool is_all_past = IsAllPast(request);
  const Selection selection = SelectionOf(options);
  return {.selection = is_all_past ? selection & kHistorySelection : selection,
          .samples_per_second = is_all_past ? kHistorySamplesPerSecond : kSamplesPerSecond,
          .cupti_teardown = options.cupti_teardown(),
          .with_arguments = options.arguments(),
          .attach_timeout = std::min(DurationOr(request.timeout_ns(), kDefaultAttachTimeout),
                                     kLongestAttachTimeout),
          .is_brief = options.only_samples(),
          .sees_open_events = request.steps() != 0,
          .writes_little = is_all_past || options.only_samples(),
          .opens_in_past = opens_in_past,
          .asked_bytes = options.buffer_bytes()};
}

absl::Duration LongestLookOf(const v1::PrepareRequest& request) {
  return std::min(DurationOr(request.duration_ns(), kLongestBriefCapture), kLongestBriefCapture);
}

absl::Duration LeaseOf(const v1::PrepareRequest& request) {
  return DurationOr(request.lease_ns(), kDefaultLease);
}

}  // namespace planetrace
