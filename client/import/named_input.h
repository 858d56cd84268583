// Hands each input to the importer for its kind, several at a time.
#pragma once

#include <deque>
#include <filesystem>
#include <string>
#include <vector>

#include "client/import/imported_host.h"
#include "client/import/trace/trace_layout.h"

namespace planetrace {

using OpenedInputs = std::vector<absl::StatusOr<Session>>;

// One session, or the files of one host of another tool.
struct NamedInput {
  std::vector<std::filesystem::path> paths;
  bool is_in_folder = false;  // The user named a folder above it.
  std::vector<std::string> notes;
  std::string other_kind;  // "JSON file" or "database", if it is one that holds no profile.
  std::vector<TraceWindow> windows;  // Other files may hold more windows of their processes.
  OpenedInputs sessions;
  std::vector<ImportedHost> hosts;  // These become sessions once their jobs are known.

  void Take(absl::StatusOr<ImportedHost> host) {
    if (host.ok()) {
      hosts.push_back(*std::move(host));
    } else {
      sessions.emplace_back(host.status());
    }
  }
};

// Fills in the hosts of those that have paths, or a failure among their sessions.
void ImportAll(std::deque<NamedInput>& inputs);

}  // namespace planetrace
