#pragma once

#include <filesystem>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/stream/host_streams.h"

namespace planetrace {

// The clock method of a host that another tool profiled.
inline constexpr char kRecordedClock[] = "recorded";

// A stored session, open for reading. EventStream reads its events.
class Session : public HostStreams {
 public:
  // A damaged or missing stream is no failure: it becomes one of the manifest's warnings.
  //
  // If `only_hosts` names any, the others are listed but have no frames. Whoever reads one host of
  // a thousand should not have to touch the others' files, or to have them at all.
  static absl::StatusOr<Session> Open(const std::filesystem::path& folder,
                                      const std::set<std::string>& only_hosts = {});

  // Decodes every chunk, so that damage inside one becomes a warning too. Reading the events does
  // the same.
  void Verify();

  // Moves every event later on the common clock.
  void Delay(int64_t delay_ns);

  // Writes a copy that stands alone into a new folder.
  absl::Status SaveAs(const std::filesystem::path& folder) const;

  // Ties the life of a folder that this session reads from to the session.
  void KeepAlive(TemporaryFolder folder);

  void NoteOnHosts(const std::string& note);

  // Everything that is not complete, one line each. FoldLines makes that fit for people to read.
  std::vector<std::string> Shortfalls() const;

  // What a reader should know about summaries and inputs from other tools, though nothing is
  // missing.
  std::vector<std::string> ImportNotes() const;
  // One of those: that hosts share no measured clock. Empty if they do.
  std::string ClockNote() const;
  // Another: which processes have only a summary. Empty if none does.
  std::string SummaryNote() const;

  // False for a process of which the host's stream has only a summary.
  bool HasEventsOf(int host, uint32_t process_id) const;

  void set_name(std::string name) { name_ = std::move(name); }

  // Up to this time on the common clock, the host's events come from the history, which has no
  // kernels, operators or calls. 0 if none do.
  int64_t HistoryUntilNs(int index) const { return host(index).history_until_ns(); }

 private:
  friend class SessionMerger;

  absl::Status IndexHost(const std::filesystem::path& folder, v1::Host& host, HostStream& stream);

  std::vector<TemporaryFolder> scratch_;
};

// The last part of a folder's absolute path.
std::string FolderName(const std::filesystem::path& folder);

// Renames later hosts that share a name with an earlier one: node, node-2, node-3.
void MakeHostNamesUnique(v1::Manifest& manifest);

}  // namespace planetrace
