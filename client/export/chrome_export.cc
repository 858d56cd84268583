#include "client/export/chrome_export.h"

#include <map>

#include "client/export/chrome_writer.h"
#include "client/session/import_marks.h"
#include "client/session/jobs.h"
#include "proto/base/outcome.h"
#include "proto/base/status.h"
#include "re2/re2.h"

namespace planetrace {
namespace {

namespace fs = std::filesystem;

// What goes into one file: a rank with its workers, or one process that is no rank.
struct ProcessGroup {
  int host = 0;
  const v1::Process* first = nullptr;
  std::vector<uint32_t> process_ids;
};

struct JobGroups {
  std::string name;
  std::map<int, ProcessGroup> ranks;

  // What the rank states itself, else the least that fits all ranks of the job.
  int WorldSizeOf(const v1::Process& process) const {
    if (process.rank() >= 0 && process.world_size() > process.rank()) return process.world_size();
    int64_t size = int64_t{ranks.rbegin()->first} + 1;
    for (const auto& entry : ranks)
      size = std::max<int64_t>(size, entry.second.first->world_size());
    return static_cast<int>(std::min<int64_t>(size, INT32_MAX));
  }
};

struct SessionGroups {
  std::vector<JobGroups> jobs;
  std::vector<ProcessGroup> others;

  // The same rank on another host is another job's, even where jobs have no names.
  ProcessGroup& GroupOfRank(int host, const v1::Process& process) {
    const ProcessGroup fresh{host, &process};
    for (JobGroups& job : jobs) {
      if (job.name != process.job()) continue;
      ProcessGroup& group = job.ranks.try_emplace(process.rank(), fresh).first->second;
      if (group.host == host) return group;
    }
    return jobs.emplace_back(JobGroups{process.job()}).ranks[process.rank()] = fresh;
  }
};

SessionGroups GroupByRank(const Session& session, const std::vector<int>& hosts) {
  SessionGroups groups;
  for (const int host : hosts) {
    std::set<uint32_t> with_events;
    for (const FrameLocation& frame : session.stream(host).frames) {
      if (frame.header.rows() > 0) with_events.insert(frame.header.process_id());
    }
    for (const v1::Process& process : session.host(host).processes()) {
      if (with_events.erase(process.id()) == 0) continue;
      const bool has_rank = process.rank() >= 0 && process.role() != kLauncherRole;
      ProcessGroup& group = has_rank ? groups.GroupOfRank(host, process)
                                     : groups.others.emplace_back(ProcessGroup{host, &process});
      if (IsRank(process) && !IsRank(*group.first)) group.first = &process;
      group.process_ids.push_back(process.id());
    }
  }
  return groups;
}

// Tools want every file to have a rank, so where there is none, processes are numbered.
void NumberIfUnranked(SessionGroups& groups) {
  if (!groups.jobs.empty()) return;
  std::map<std::string, JobGroups> numbered;
  for (ProcessGroup& group : std::exchange(groups.others, {})) {
    const v1::Process& process = *group.first;
    if (process.role() == kWorkerRole || process.role() == kLauncherRole) {
      groups.others.push_back(std::move(group));
      continue;
    }
    auto& ranks = numbered.try_emplace(process.job(), JobGroups{process.job()}).first->second.ranks;
    ranks.emplace(static_cast<int>(ranks.size()), std::move(group));
  }
  for (auto& entry : numbered) groups.jobs.push_back(std::move(entry.second));
}

// Tools read all files of a folder as the ranks of one job, so anything else gets a subfolder.
fs::path PathInSet(const fs::path& path, const std::string& subfolder, const std::string& name) {
  std::string stem;
  std::string ending;
  if (RE2::FullMatch(path.filename().string(), R"((.+?)((?:\.json)?\.gz|\.json))", &stem,
                     &ending)) {
    return path.parent_path() / subfolder / absl::StrCat(stem, "-", name, ending);
  }
  return path / subfolder / (name + ".json");
}

std::optional<ChromeWriter::Rank> OnlyRankOf(const Session& session, const SessionGroups& groups) {
  if (session.host_count() != 1 || !groups.others.empty() || groups.jobs.size() != 1 ||
      groups.jobs[0].ranks.size() != 1) {
    return std::nullopt;
  }
  const v1::Process& process = *groups.jobs[0].ranks.begin()->second.first;
  if (HasRankFromName(process)) return std::nullopt;  // Its world size would be a guess.
  return ChromeWriter::Rank{process.rank(), groups.jobs[0].WorldSizeOf(process)};
}

class RankFileWriter {
 public:
  explicit RankFileWriter(Session& session) : session_(session) {}

  absl::Status Add(const ProcessGroup& group, std::optional<ChromeWriter::Rank> rank,
                   const fs::path& path, std::string note) {
    ASSIGN_OR_RETURN(const std::unique_ptr<OutputFile> output, OutputFile::Create(path, set_));
    ChromeWriter writer(session_, *output, rank, /*as_pytorch=*/true);
    for (const uint32_t id : group.process_ids) RETURN_IF_ERROR(writer.AddProcess(group.host, id));
    // The host's counters go into its first file.
    if (hosts_met_.insert(group.host).second) RETURN_IF_ERROR(writer.AddProcess(group.host, 0));
    RETURN_IF_ERROR(writer.Finish());
    if (!rank || rank->rank != group.first->rank()) {
      note = absl::StrCat(session_.host(group.host).name(), " ", ProcessTitle(*group.first),
                          ", which has no rank of its own");
    }
    files_.push_back({path, std::move(note), output->bytes_written()});
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<RankFile>> Publish() {
    if (files_.empty()) {
      return absl::NotFoundError("no process of " + session_.name() + " has events");
    }
    RETURN_IF_ERROR(set_.Publish());
    return files_;
  }

 private:
  Session& session_;
  OutputSet set_;
  std::set<int> hosts_met_;
  std::vector<RankFile> files_;
};

}  // namespace

absl::StatusOr<uint64_t> ExportChrome(Session& session, const fs::path& path) {
  ASSIGN_OR_RETURN(const std::vector<int> hosts, HostsWithData(session));
  ASSIGN_OR_RETURN(const std::unique_ptr<OutputFile> output, OutputFile::Create(path));
  ChromeWriter writer(session, *output, OnlyRankOf(session, GroupByRank(session, hosts)),
                      /*as_pytorch=*/false);
  for (const int host : hosts) {
    for (const uint32_t process : ProcessIdsOf(session.host(host))) {
      RETURN_IF_ERROR(writer.AddProcess(host, process));
    }
  }
  RETURN_IF_ERROR(writer.Finish());
  return output->bytes_written();
}

absl::StatusOr<std::vector<RankFile>> ExportChromePerRank(Session& session, const fs::path& path) {
  ASSIGN_OR_RETURN(const std::vector<int> hosts, HostsWithData(session));
  SessionGroups groups = GroupByRank(session, hosts);
  NumberIfUnranked(groups);
  RankFileWriter writer(session);
  for (size_t i = 0; i < groups.jobs.size(); ++i) {
    const JobGroups& job = groups.jobs[i];
    const std::string subfolder = groups.jobs.size() > 1 ? absl::StrCat("job-", i + 1) : "";
    const std::string note = subfolder.empty() || job.name.empty() ? "" : "the job " + job.name;
    for (const auto& [rank, group] : job.ranks) {
      RETURN_IF_ERROR(writer.Add(group, {{rank, job.WorldSizeOf(*group.first)}},
                                 PathInSet(path, subfolder, absl::StrCat("rank-", rank)), note));
    }
  }
  for (size_t i = 0; i < groups.others.size(); ++i) {
    RETURN_IF_ERROR(writer.Add(groups.others[i], std::nullopt,
                               PathInSet(path, "other", absl::StrCat("process-", i + 1)), ""));
  }
  return writer.Publish();
}

}  // namespace planetrace
