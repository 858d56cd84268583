#include "client/import/inputs.h"

#include <deque>
#include <map>
#include <set>

#include "absl/strings/str_join.h"
#include "client/import/input_file.h"
#include "client/import/named_input.h"
#include "client/import/profile_search.h"
#include "client/import/samples/sample_import.h"
#include "client/session/manifest.h"
#include "client/session/session_merger.h"
#include "proto/base/status.h"
#include "proto/base/text.h"
#include "proto/base/units.h"

namespace planetrace {
namespace {

namespace fs = std::filesystem;

// A job's output folder holds its configuration and metrics too, as JSON or in a database.
void PassOverOtherFiles(std::deque<NamedInput>& inputs) {
  const auto with_host = std::find_if(inputs.begin(), inputs.end(), [](const NamedInput& input) {
    return input.is_in_folder && !input.hosts.empty();
  });
  if (with_host == inputs.end()) return;
  std::map<std::string, std::vector<fs::path>> others;
  for (NamedInput& input : inputs) {
    if (!input.is_in_folder || input.other_kind.empty()) continue;
    input.sessions.clear();
    others[input.other_kind].push_back(input.paths[0]);
  }
  for (const auto& [kind, paths] : others) {
    with_host->notes.push_back(absl::StrCat("passed over ", Plural(paths.size(), kind),
                                            " with no trace events, such as ", paths[0].string()));
  }
}

// "rank0-trace" and "rank1-trace" say more than "trace" and "trace-2".
void NameHostsAfterFolders(std::deque<NamedInput>& inputs) {
  std::map<std::string, std::set<std::string>> folders;
  const auto folder_of = [](const NamedInput& input) {
    return ValidUtf8(FolderName(input.paths[0].parent_path() / "."));
  };
  for (NamedInput& input : inputs) {
    for (ImportedHost& host : input.hosts) folders[host.host().name()].insert(folder_of(input));
  }
  for (NamedInput& input : inputs) {
    for (ImportedHost& host : input.hosts) {
      const std::string& name = host.host().name();
      if (folders[name].size() < 2 || host.clues().job_name == kXlaJobName) continue;
      host.host().set_name(absl::StrCat(folder_of(input), "-", name));
    }
  }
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
    // The processes that py-spy followed may be anything.
    const bool is_rank =
        clues[i].rank != kNoRank || (sizes[jobs[i]] > 1 && clues[i].job_name != kSampledJobName);
    processes[i]->set_job(ValidUtf8(jobs[i]));
    processes[i]->set_role(clues[i].is_worker ? kWorkerRole : is_rank ? kRankRole : kOtherRole);
  }
}

OpenedInputs OpenEach(const std::vector<std::string>& paths) {
  std::deque<NamedInput> inputs;
  for (const std::string& path : paths) AddInputs(path, inputs);
  ImportAll(inputs);
  PassOverOtherFiles(inputs);
  AssignJobs(inputs);
  NameHostsAfterFolders(inputs);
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
  SessionMerger merger;
  std::vector<std::string> failures;
  for (absl::StatusOr<Session>& one : opened) {
    const absl::Status status = one.ok() ? merger.Add(*std::move(one)) : one.status();
    if (!status.ok()) failures.emplace_back(status.message());
  }
  Session all = std::move(merger).Finish();
  if (failures.size() == opened.size()) {
    // A folder of some other kind can hold thousands of JSON files.
    constexpr size_t kMaxListedFailures = 20;
    if (failures.size() > kMaxListedFailures) {
      failures[kMaxListedFailures] =
          absl::StrCat("and ", failures.size() - kMaxListedFailures, " more");
      failures.resize(kMaxListedFailures + 1);
    }
    return absl::InvalidArgumentError(absl::StrJoin(failures, "; "));
  }
  for (const std::string& failure : failures) all.Warn("an input is left out: " + failure);
  return all;
}

}  // namespace planetrace
