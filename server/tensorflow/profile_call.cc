#include "server/tensorflow/profile_call.h"

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "proto/base/contract.h"
#include "proto/base/status.h"
#include "proto/base/units.h"
#include "proto/xplane/frame.h"
#include "server/convert/timeline.h"
#include "server/log.h"
#include "server/tensorflow/reply_space.h"

namespace planetrace {
namespace {

constexpr uint64_t kLongestProfileMs = 3'600'000;
// For the agents to switch on.
constexpr int64_t kProfileLeadNs = 150 * kNsPerMs;
constexpr absl::Duration kProfileTick = absl::Milliseconds(50);
constexpr absl::Duration kTimeToPrepare = absl::Seconds(10);
constexpr uint64_t kSmallestEventBytes = 8;
constexpr uint32_t kVerboseHostLevel = 3;

absl::Status ReplyTooLarge(const ProfileCall& call) {
  return absl::ResourceExhaustedError(
      absl::StrCat("this profile is larger than the ", FormatBytes(call.max_reply_bytes),
                   " that a reply may hold: ask for less time, or use `planetrace capture "
                   "--logdir`, which has no limit"));
}

v1::CaptureOptions CaptureOptionsOf(const tensorflow::ProfileOptions& asked) {
  v1::CaptureOptions options;
  if (asked.version() == 0) return options;
  options.set_level(std::max(asked.host_tracer_level(), 1U));
  options.set_torch(asked.host_tracer_level() >= kVerboseHostLevel);
  options.set_no_gpu(asked.device_tracer_level() == 0);
  options.set_python(asked.python_tracer_level() > 0);
  return options;
}

// During a delay the jobs are left alone.
absl::Status AwaitTimeToPrepare(const ProfileCall& call, uint64_t start_ns) {
  const absl::Time start = absl::UnixEpoch() + absl::Nanoseconds(1) * static_cast<double>(start_ns);
  if (start - absl::Now() > absl::Milliseconds(kLongestProfileMs)) {
    return absl::InvalidArgumentError(
        "the profile would start in more than an hour: check the delay, and the client's clock");
  }
  for (; absl::Now() + kTimeToPrepare < start; absl::SleepFor(kProfileTick)) {
    if (call.is_cancelled() || call.is_terminated()) {
      return absl::CancelledError("the profile was ended before it started");
    }
  }
  return absl::OkStatus();
}

// Moves the spool into `frames` until the capture is over, or is certain to be too large.
absl::StatusOr<v1::CaptureReport> FollowCapture(const ProfileCall& call, Capture& capture,
                                                v1::ReleaseRequest release, File& frames) {
  while (!call.is_cancelled()) {
    if (call.is_terminated()) capture.Stop(0);
    ASSIGN_OR_RETURN(const std::string data, capture.Read(frames.size(), 1 << 20, kProfileTick));
    RETURN_IF_ERROR(frames.Append(data));
    release.set_before_offset(frames.size());
    RETURN_IF_ERROR(call.coordinator.Release(call.caller, release));
    v1::CaptureReport report = capture.Report();
    uint64_t events = 0;
    for (const v1::Process& process : report.host().processes()) events += process.events();
    if (std::max(frames.size(), events * kSmallestEventBytes) > call.max_reply_bytes) {
      return ReplyTooLarge(call);
    }
    if (report.finished() && frames.size() >= report.spool_bytes()) return report;
  }
  return absl::CancelledError("the caller went away");
}

absl::StatusOr<std::string> FoldFrames(const ProfileCall& call, const v1::CaptureReport& report,
                                       const File& frames) {
  static absl::Mutex one_at_a_time(absl::kConstInit);  // Each takes a few times the reply's size.
  const absl::MutexLock lock(&one_at_a_time);
  ASSIGN_OR_RETURN(FrameIndex index, IndexFrames(frames));
  // NVML's planes, which have the process id 0, are then the ones that give cards their numbers.
  std::stable_sort(index.frames.begin(), index.frames.end(), [](const auto& a, const auto& b) {
    return std::pair(a.header.rows() != 0, a.header.process_id()) <
           std::pair(b.header.rows() != 0, b.header.process_id());
  });
  ReplySpace space(report);
  for (const FrameLocation& frame : index.frames) {
    ASSIGN_OR_RETURN(const Chunk chunk, ReadChunk(frames, frame));
    space.Add(chunk, frame.header.process_id());
    if (space.size() > call.max_reply_bytes) return ReplyTooLarge(call);
  }
  return std::move(space).Finish();
}

}  // namespace

absl::StatusOr<tensorflow::ProfileResponse> AnswerProfile(
    const ProfileCall& call, const tensorflow::ProfileRequest& request) {
  const tensorflow::ProfileOptions& asked = request.opts();
  const uint64_t duration_ms =
      asked.duration_ms() != 0 ? asked.duration_ms() : request.duration_ms();
  if (duration_ms == 0 || duration_ms > kLongestProfileMs) {
    return absl::InvalidArgumentError(
        absl::StrCat("duration_ms must be from 1 to ", kLongestProfileMs));
  }
  RETURN_IF_ERROR(AwaitTimeToPrepare(call, asked.start_timestamp_ns()));
  ASSIGN_OR_RETURN(File frames, File::Scratch(call.scratch_folder));
  v1::PrepareRequest prepare;
  prepare.set_owner("a TensorFlow profiler client");
  prepare.set_duration_ns(static_cast<int64_t>(duration_ms) * kNsPerMs);
  *prepare.mutable_options() = CaptureOptionsOf(asked);
  ASSIGN_OR_RETURN(const auto prepared,
                   call.coordinator.Prepare(call.caller, prepare, call.is_cancelled));
  v1::ReleaseRequest release;
  release.set_capture_id(prepared.capture_id());
  const absl::Cleanup forget = [&] {
    call.coordinator.Release(call.caller, release).IgnoreError();
  };
  ASSIGN_OR_RETURN(const auto capture, call.coordinator.Find(call.caller, prepared.capture_id()));

  const auto soonest_ns = static_cast<uint64_t>(capture->NowNs() + kProfileLeadNs);
  const uint64_t start_ns = std::max<uint64_t>(asked.start_timestamp_ns(), soonest_ns);
  RETURN_IF_ERROR(capture->Start(static_cast<int64_t>(start_ns),
                                 static_cast<int64_t>(start_ns) + prepare.duration_ns()));
  ASSIGN_OR_RETURN(const v1::CaptureReport report, FollowCapture(call, *capture, release, frames));

  tensorflow::ProfileResponse response;
  ASSIGN_OR_RETURN(std::string space, FoldFrames(call, report, frames));
  // The stock client shows nothing else as a failure, and cannot be told the reason.
  response.set_empty_trace(report.host().processes().empty());
  if (response.empty_trace()) {
    Log(Severity::kWarning, "empty profile", {{"why", report.host().reason()}});
  }
  if (request.emit_xspace()) {
    response.set_xspace(std::move(space));
  } else {
    tensorflow::ProfileToolData& file = *response.add_tool_data();
    file.set_name("xplane.pb");
    file.set_data(std::move(space));
  }
  return response;
}

}  // namespace planetrace
