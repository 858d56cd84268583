#pragma once

#include <sys/types.h>

#include <atomic>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "server/capture/capture.h"
#include "server/capture/spool.h"
#include "server/recording/machine_clock.h"

namespace planetrace {

class SummaryTask;

// What a capture keeps in the spool folder: ID.chunks, and ID.report, which lets a daemon that has
// restarted hand the capture out. As it stands, this class is such a left-over capture.
class SpooledCapture : public Capture {
 public:
  static std::vector<std::shared_ptr<SpooledCapture>> LoadAll(
      const std::filesystem::path& folder, const std::shared_ptr<SpoolBudget>& budget,
      const MachineClock& machine);

  const std::string& id() const { return id_; }
  // Set if its caller could see only that user's processes.
  std::optional<uid_t> only_uid() const { return only_uid_; }
  Spool& spool() const { return *spool_; }

  void RenewLease();
  absl::Duration TimeUnused() const;
  // Ends it if it runs, and removes its files.
  virtual void Discard();

  int64_t NowNs() const override { return 0; }
  bool has_clock() const override { return false; }
  const std::string& peer_secret() const override { return peer_secret_; }
  absl::Status Start(int64_t start_ns, int64_t stop_ns) override;
  void Stop(int64_t /*stop_ns*/) override {}
  v1::CaptureReport Report() override { return stored_report_; }
  absl::StatusOr<std::string> Read(uint64_t offset, size_t max_bytes,
                                   absl::Duration patience) override;
  std::unique_ptr<FrameSource> Summary(const v1::SummaryOptions& options) override;

 protected:
  SpooledCapture(std::filesystem::path folder, std::string id, std::optional<uid_t> only_uid,
                 const MachineClock& machine);
  absl::Status OpenSpool(std::shared_ptr<SpoolBudget> budget);
  void SaveReport(const v1::CaptureReport& report) const;

 private:
  std::filesystem::path PathOf(absl::string_view extension) const;

  const std::filesystem::path folder_;
  const std::string id_;
  const std::optional<uid_t> only_uid_;
  const MachineClock& machine_;
  const std::string peer_secret_;
  std::unique_ptr<Spool> spool_;
  std::atomic<int64_t> last_use_ns_ = 0;
  v1::CaptureReport stored_report_;
  absl::Mutex summary_mutex_;
  std::shared_ptr<SummaryTask> summary_ ABSL_GUARDED_BY(summary_mutex_);  // The latest.
};

}  // namespace planetrace
