// A capture as a client reads it that asks for a summary:
//
//   | summary | the host's faults | the frames of one process | of another | ...
//
// The summary is made once the capture has finished, and kept for as long as the capture is. The
// frames after it are read from the spool.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <thread>

#include "absl/synchronization/notification.h"
#include "proto/xplane/frame.h"
#include "server/capture/capture.h"

namespace planetrace {

// Makes the summary of one finished capture, on a thread of its own, so that its readers go on
// getting reports meanwhile.
class SummaryTask {
 public:
  struct Result {
    std::string summary;                // As frames.
    std::vector<FrameLocation> frames;  // Those of the spool.
  };

  SummaryTask(std::filesystem::path spool, v1::CaptureReport report, v1::SummaryOptions options);

  // Whether a reader with those options gets this summary.
  bool Serves(const v1::SummaryOptions& options) const;
  // Null if it is not done within `patience`.
  const absl::StatusOr<Result>* Await(absl::Duration patience) const;

 private:
  absl::StatusOr<Result> Run(const std::stop_token& stop) const;

  const std::filesystem::path spool_;
  const v1::CaptureReport report_;
  const v1::SummaryOptions options_;
  absl::StatusOr<Result> result_;
  absl::Notification done_;
  std::jthread thread_;
};

// `task_for` is called once, with the last report of `capture`, which must outlive the result.
std::unique_ptr<FrameSource> NewSummaryStream(
    FrameSource& capture, const v1::SummaryOptions& options,
    std::function<std::shared_ptr<SummaryTask>(v1::CaptureReport)> task_for);

}  // namespace planetrace
