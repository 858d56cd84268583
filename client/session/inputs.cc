#include "client/session/inputs.h"

#include <deque>
#include <map>
#include <set>

#include "absl/strings/str_join.h"
#include "client/session/imported_host.h"
#include "client/session/manifest.h"
#include "client/session/profile_search.h"
#include "client/session/torch_import.h"
#include "client/session/xspace_import.h"
#include "proto/common/status.h"
#include "proto/common/text.h"

namespace planetrace {
namespace {

namespace fs = std::filesystem;

using OpenedInputs = std::vector<absl::StatusOr<Session>>;

// One session, or the files of one host of another tool.
struct NamedInput {
  std::vector<fs::path> paths;
  bool is_in_folder = false;  // The user named a folder above it.
  std::vector<std::string> notes;
  OpenedInputs sessions;
  std::vector<ImportedHost> hosts;  // These become sessions once their jobs are known.
};

absl::Status Import(NamedInput& input) {
  std::vector<InputFile> parts;
  for (const fs::path& path : input.paths) {
    ASSIGN_OR_RETURN(InputFile part, InputFile::Open(path));
    parts.push_back(std::move(part));
  }
  // In a logdir, the file's name is the host's.
  const std::string name = input.is_in_folder ? ProfileStem(input.paths[0]) : "";
  ASSIGN_OR_RETURN(ImportedHost host, parts[0].kind() == InputFile::Kind::kJson && parts.size() == 1
                                          ? ImportTorchTrace(parts[0])
                                          : ConvertXSpace(parts, name));
  input.hosts.push_back(std::move(host));
  return absl::OkStatus();
}

void AddInputs(const fs::path& path, std::deque<NamedInput>& inputs) {
  std::error_code ignored;
  if (path.filename() == kManifestName) {
    inputs.emplace_back().sessions.push_back(Session::Open(path.parent_path()));
  } else if (!fs::is_directory(path, ignored)) {
    inputs.emplace_back().paths = {path};
  } else if (fs::exists(path / kManifestName, ignored)) {
    inputs.emplace_back().sessions.push_back(Session::Open(path));
  } else if (absl::StatusOr<FoundProfiles> found = FindProfiles(path); !found.ok()) {
    inputs.emplace_back().sessions.emplace_back(found.status());
  } else {
    for (std::vector<fs::path>& parts : found->hosts) {
      inputs.push_back({std::move(parts), true, std::exchange(found->notes, {})});
    }
  }
}

void AssignJobs(std::deque<NamedInput>& inputs) {
  std::vector<v1::Process*> processes;
  std::vector<JobClues> clues;
  std::set<std::string> seen;
  for (NamedInput& input : inputs) {
    // A profile that is named twice counts once, and is no second job.
    std::erase_if(input.hosts, [&](ImportedHost& host) {
      return !seen.insert(host.host().stream().capture_id()).second;
    });
    for (ImportedHost& host : input.hosts) {
      processes.push_back(&host.process());
      clues.push_back(host.clues());
    }
  }
  const std::vector<std::string> jobs = NameJobs(clues);
  std::map<std::string, int> sizes;
  for (const std::string& job : jobs) ++sizes[job];
  for (size_t i = 0; i < jobs.size(); ++i) {
    // The hosts of a JAX job are its ranks, though their profiles do not number them.
    const bool is_rank = clues[i].rank != kNoRank || sizes[jobs[i]] > 1;
    processes[i]->set_job(ValidUtf8(jobs[i]));
    processes[i]->set_role(clues[i].is_worker ? kWorkerRole : is_rank ? kRankRole : kOtherRole);
  }
}

OpenedInputs OpenEach(const std::vector<std::string>& paths) {
  std::deque<NamedInput> inputs;
  for (const std::string& path : paths) AddInputs(path, inputs);
  for (NamedInput& input : inputs) {
    if (input.paths.empty()) continue;
    if (absl::Status status = Import(input); !status.ok()) input.sessions.emplace_back(status);
  }
  AssignJobs(inputs);
  OpenedInputs opened;
  std::vector<std::string> notes;
  for (NamedInput& input : inputs) {
    std::move(input.sessions.begin(), input.sessions.end(), std::back_inserter(opened));
    notes.insert(notes.end(), input.notes.begin(), input.notes.end());
    for (ImportedHost& host : input.hosts) {
      absl::StatusOr<Session>& session = opened.emplace_back(std::move(host).Finish());
      if (!session.ok()) continue;
      const fs::path& path = input.paths[0];
      session->set_name(input.is_in_folder ? FolderName(path.parent_path()) : ProfileStem(path));
      for (const std::string& note : std::exchange(notes, {})) session->NoteOnHosts(note);
    }
  }
  return opened;
}

// Inputs with no calendar time keep their distance from each other, and start with the rest.
void AlignUndated(OpenedInputs& opened) {
  int64_t dated_ns = INT64_MAX;
  int64_t undated_ns = INT64_MAX;
  std::vector<Session*> undated;
  for (absl::StatusOr<Session>& session : opened) {
    if (!session.ok() || session->host_count() == 0) continue;
    if (IsCalendarTime(session->origin_ns())) {
      dated_ns = std::min(dated_ns, session->origin_ns());
    } else if (session->host(0).clock().method() == kRecordedClock) {
      undated_ns = std::min(undated_ns, session->origin_ns());
      undated.push_back(&*session);
    }
  }
  if (dated_ns == INT64_MAX) return;
  for (Session* session : undated) {
    session->Delay(dated_ns - undated_ns);
    session->NoteOnHosts("it records no start time, so it is placed at the start of the others");
  }
}

}  // namespace

absl::StatusOr<Session> OpenInputs(const std::vector<std::string>& paths) {
  OpenedInputs opened = OpenEach(paths);
  AlignUndated(opened);
  Session all;
  std::vector<std::string> failures;
  for (absl::StatusOr<Session>& one : opened) {
    const absl::Status status = one.ok() ? all.Absorb(*std::move(one)) : one.status();
    if (!status.ok()) failures.emplace_back(status.message());
  }
  if (failures.size() == opened.size()) {
    return absl::InvalidArgumentError(absl::StrJoin(failures, "; "));
  }
  for (const std::string& failure : failures) all.Warn("an input is left out: " + failure);
  return all;
}

}  // namespace planetrace
