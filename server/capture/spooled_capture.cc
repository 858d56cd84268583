#include "server/capture/spooled_capture.h"

#include "proto/base/outcome.h"
#include "proto/base/status.h"
#include "proto/base/text.h"
#include "proto/spool.pb.h"
#include "server/capture/summary_stream.h"

namespace planetrace {
namespace {

constexpr absl::string_view kChunksExtension = ".chunks";
constexpr absl::string_view kReportExtension = ".report";
constexpr size_t kPeerSecretBytes = 16;

void MarkInterrupted(v1::CaptureReport& report) {
  constexpr char kReason[] = "the daemon was restarted in mid-capture, so the events end early";
  Degrade(*report.mutable_host(), kPartial, kReason);
  for (v1::Process& process : *report.mutable_host()->mutable_processes()) {
    Degrade(process, kPartial, kReason);
  }
  report.set_finished(true);
}

}  // namespace

std::vector<std::shared_ptr<SpooledCapture>> SpooledCapture::LoadAll(
    const std::filesystem::path& folder, const std::shared_ptr<SpoolBudget>& budget,
    const MachineClock& machine) {
  std::vector<std::shared_ptr<SpooledCapture>> captures;
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator(folder, error)) {
    v1::StoredCapture stored;
    // Whatever else is there is not the daemon's to touch.
    if (entry.path().extension().string() != kReportExtension ||
        !stored.ParseFromString(ReadFile(entry.path(), kMaxRpcMessageBytes).value_or("")) ||
        stored.capture_id() != entry.path().stem()) {
      continue;
    }
    const std::shared_ptr<SpooledCapture> capture(new SpooledCapture(
        folder, stored.capture_id(),
        stored.has_only_uid() ? std::optional<uid_t>(stored.only_uid()) : std::nullopt, machine));
    if (!capture->OpenSpool(budget).ok()) continue;
    capture->spool().Close();
    capture->stored_report_ = stored.report();
    capture->stored_report_.set_spool_bytes(capture->spool().size());
    if (!stored.report().finished()) MarkInterrupted(capture->stored_report_);
    captures.push_back(capture);
  }
  return captures;
}

SpooledCapture::SpooledCapture(std::filesystem::path folder, std::string id,
                               std::optional<uid_t> only_uid, const MachineClock& machine)
    : folder_(std::move(folder)),
      id_(std::move(id)),
      only_uid_(only_uid),
      machine_(machine),
      peer_secret_(RandomBytes(kPeerSecretBytes)) {
  RenewLease();
}

std::filesystem::path SpooledCapture::PathOf(absl::string_view extension) const {
  return folder_ / absl::StrCat(id_, extension);
}

absl::Status SpooledCapture::OpenSpool(std::shared_ptr<SpoolBudget> budget) {
  ASSIGN_OR_RETURN(spool_, Spool::Open(PathOf(kChunksExtension), std::move(budget)));
  return absl::OkStatus();
}

void SpooledCapture::SaveReport(const v1::CaptureReport& report) const {
  v1::StoredCapture stored;
  stored.set_capture_id(id_);
  if (only_uid_) stored.set_only_uid(*only_uid_);
  *stored.mutable_report() = report;
  // It matters only after a restart, and a full disk shows in the report itself.
  ReplaceFile(PathOf(kReportExtension), stored.SerializeAsString(), 0600).IgnoreError();
}

void SpooledCapture::RenewLease() { last_use_ns_ = machine_.SteadyNs(); }

absl::Duration SpooledCapture::TimeUnused() const {
  return absl::Nanoseconds(machine_.SteadyNs() - last_use_ns_);
}

void SpooledCapture::Discard() {
  unlink(PathOf(kChunksExtension).c_str());
  unlink(PathOf(kReportExtension).c_str());
}

absl::Status SpooledCapture::Start(int64_t /*start_ns*/, int64_t /*stop_ns*/) {
  return absl::FailedPreconditionError("the daemon has restarted since the capture was prepared");
}

absl::StatusOr<std::string> SpooledCapture::Read(uint64_t offset, size_t max_bytes,
                                                 absl::Duration patience) {
  RenewLease();
  return spool_->Read(offset, max_bytes, patience);
}

std::unique_ptr<FrameSource> SpooledCapture::Summary(const v1::SummaryOptions& options) {
  return NewSummaryStream(*this, options, [this, options](v1::CaptureReport report) {
    const absl::MutexLock lock(&summary_mutex_);
    if (summary_ == nullptr || !summary_->Serves(options)) {
      summary_ =
          std::make_shared<SummaryTask>(PathOf(kChunksExtension), std::move(report), options);
    }
    return summary_;
  });
}

}  // namespace planetrace
