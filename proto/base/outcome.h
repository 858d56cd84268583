#pragma once

#include <algorithm>
#include <string>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "proto/base/contract.h"
#include "proto/session.pb.h"

namespace planetrace {

// A skipped process does not count against a capture, so `skipped` must not hide a loss.
inline int StatusSeverity(absl::string_view status) {
  return status == kFailed ? 3 : status == kPartial ? 2 : status == kSkipped ? 1 : 0;
}

// Records something missing from a v1::Host or v1::Process. Reasons add up, and the worst status
// stays.
template <typename HostOrProcess>
void Degrade(HostOrProcess& subject, absl::string_view status, absl::string_view reason) {
  if (StatusSeverity(status) > StatusSeverity(subject.status()))
    subject.set_status(std::string(status));
  if (absl::StrContains(subject.reason(), reason)) return;
  subject.set_reason(absl::StrCat(subject.reason(), subject.reason().empty() ? "" : "; ", reason));
}

template <typename HostOrProcess>
void AddNote(HostOrProcess& subject, const std::string& note) {
  const auto& notes = subject.notes();
  if (std::find(notes.begin(), notes.end(), note) == notes.end()) subject.add_notes(note);
}

// "rank 3 (pid 41)", or "pid 41".
inline std::string ProcessLabel(const v1::Process& process) {
  if (process.rank() == kNoRank) return absl::StrCat("pid ", process.pid());
  return absl::StrCat("rank ", process.rank(), " (pid ", process.pid(), ")");
}

}  // namespace planetrace
