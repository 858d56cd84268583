// A session that `why` or `watch` has just captured, and what it shows.
//
// From many hosts it holds a summary of each process. Judging those says whose events are needed.
// These are fetched, and all is judged again, until the findings need no more.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <span>

#include "client/capture/fetch.h"
#include "client/commands/cluster_flags.h"
#include "client/report/report.h"

namespace planetrace {

// --detail: whose events are downloaded.
class DetailFlag {
 public:
  void AddTo(Command& command);

  bool WantsSummaries(const Cluster& cluster) const;
  // For ClusterPlan::summary_kept. `answers` are the hosts' to ListProcesses.
  uint32_t SummaryKept(const Cluster& cluster,
                       std::span<const v1::ListProcessesResponse> answers) const;

 private:
  std::string choice_ = "auto";
};

struct Judged {
  std::unique_ptr<report::Profile> profile;
  report::Report report;
};

// Adds the events of those processes to the session, and returns a line for each host that failed.
using DetailFetcher =
    std::function<absl::StatusOr<std::vector<std::string>>(const ProcessesByHost&)>;

// Judges the session in `folder` as it is. `name` is for the report.
absl::StatusOr<Judged> JudgeSession(const std::filesystem::path& folder, const std::string& name,
                                    report::Format format);
// Goes on from `judged`, which JudgeSession gave for the session with this manifest.
absl::StatusOr<Judged> JudgeWithDetail(const std::filesystem::path& folder,
                                       const v1::Manifest& manifest, Judged judged,
                                       report::Format format, const DetailFetcher& fetch);

// Keeps the daemons' captures for as long as it lives.
class Evidence {
 public:
  // CaptureCluster has written `manifest` into `folder`. The cluster must outlive this.
  Evidence(std::filesystem::path folder, v1::Manifest manifest, const Cluster& cluster,
           absl::Duration timeout);
  Evidence(const Evidence&) = delete;
  Evidence& operator=(const Evidence&) = delete;
  ~Evidence();

  const v1::Manifest& manifest() const { return manifest_; }
  absl::StatusOr<Judged> Judge(const std::string& name, report::Format format) const {
    return JudgeSession(folder_, name, format);
  }
  absl::StatusOr<Judged> AddDetail(Judged judged, report::Format format);
  // The session's files are in `folder` now, and outlive the command.
  void NoteKeptIn(std::filesystem::path folder) { kept_folder_ = std::move(folder); }

 private:
  const std::filesystem::path folder_;
  std::filesystem::path kept_folder_;
  v1::Manifest manifest_;
  const Cluster& cluster_;
  const absl::Duration timeout_;
};

}  // namespace planetrace
