#include "client/session/session.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>

#include "absl/algorithm/container.h"
#include "absl/strings/str_join.h"
#include "client/session/host_names.h"
#include "client/session/jobs.h"
#include "client/session/manifest.h"
#include "proto/base/outcome.h"
#include "proto/base/status.h"
#include "proto/base/text.h"
#include "proto/base/units.h"
#include "proto/clock/common_clock.h"
#include "proto/stream/progress.h"
#include "proto/stream/stream_check.h"
#include "proto/xplane/time_base.h"

namespace planetrace {
namespace {

namespace fs = std::filesystem;

// The copy is open to nobody whom the original is closed to.
absl::Status CopyStream(const fs::path& from, const fs::path& to, PendingFiles& pending,
                        Progress& progress) {
  ASSIGN_OR_RETURN(const File original, File::Open(from, O_RDONLY));
  struct stat info {};
  fstat(original.fd(), &info);
  ASSIGN_OR_RETURN(File copy, pending.CreateFile(to, static_cast<int>(info.st_mode & 0066) | 0600));
  std::string block(1 << 20, '\0');
  while (copy.size() < original.size()) {
    const size_t count = std::min<uint64_t>(block.size(), original.size() - copy.size());
    RETURN_IF_ERROR(original.ReadAt(copy.size(), count, block.data()));
    RETURN_IF_ERROR(copy.Append({block.data(), count}));
    progress.Advance(count);
  }
  return absl::OkStatus();
}

}  // namespace

std::string FolderName(const fs::path& folder) {
  std::error_code ignored;
  const fs::path path = fs::absolute(folder, ignored).lexically_normal();
  return (path.has_filename() ? path : path.parent_path()).filename();
}

void MakeHostNamesUnique(v1::Manifest& manifest) {
  HostNames names;
  names.Reserve(manifest);
  for (v1::Host& host : *manifest.mutable_hosts()) names.MakeUnique(host);
}

absl::StatusOr<Session> Session::Open(const fs::path& folder,
                                      const std::set<std::string>& only_hosts) {
  Session session;
  session.name_ = FolderName(folder);
  ASSIGN_OR_RETURN(session.manifest_, ReadManifest(folder));
  session.origin_ns_ = session.manifest_.start_ns();
  for (const std::string& warning : session.TakeWarnings()) session.Warn(warning);
  // Each host carries its own from here on, since it may be merged with those of another capture.
  const bool is_merged =
      absl::c_any_of(session.manifest_.hosts(), std::mem_fn(&v1::Host::has_history_until_ns));
  const int64_t history_until_ns = is_merged ? 0 : session.manifest_.history_until_ns();
  for (v1::Host& host : *session.manifest_.mutable_hosts()) {
    if (history_until_ns != 0) host.set_history_until_ns(history_until_ns);
    LeaveOutUnaskedArguments(host);
    HostStream& stream = session.streams_.emplace_back();
    if (!only_hosts.empty() && !only_hosts.contains(host.name())) continue;
    RETURN_IF_ERROR(session.IndexHost(folder, host, stream));
  }
  return session;
}

absl::Status Session::IndexHost(const fs::path& folder, v1::Host& host, HostStream& stream) {
  if (host.stream().file().empty()) return absl::OkStatus();
  const absl::StatusOr<File> file = File::Open(folder / host.stream().file(), O_RDONLY);
  if (!file.ok()) {
    Warn(absl::StrCat("the events of ", host.name(), " are missing: ", file.status().message()));
    return absl::OkStatus();
  }
  stream.path = file->path();
  ASSIGN_OR_RETURN(CheckedFrames checked, CheckFrames(*file, host));
  SetFrames(std::move(checked.frames), host, stream);
  if (!checked.warning.empty()) Warn(checked.warning);
  return absl::OkStatus();
}

void Session::Verify() {
  Progress progress("Checking " + name_, StoredBytes());
  for (const HostStream& stream : streams_) {
    if (stream.frames.empty() && !stream.summary) continue;
    const absl::StatusOr<File> file = File::Open(stream.path, O_RDONLY);
    if (!file.ok()) {
      Warn(MessageOf(file.status()));
      continue;
    }
    const auto check = [&](const FrameLocation& frame) {
      const absl::Status status = CheckContent(*file, frame);
      if (!status.ok()) Warn(DescribeDamage(*file, frame, status));
      progress.Advance(frame.chunk_size);
    };
    if (stream.summary) check(*stream.summary);
    std::ranges::for_each(stream.frames, check);
  }
}

void Session::Delay(int64_t delay_ns) {
  for (v1::Host& host : *manifest_.mutable_hosts()) {
    host.mutable_clock()->set_offset_ns(host.clock().offset_ns() - delay_ns);
    if (host.has_history_until_ns()) host.set_history_until_ns(host.history_until_ns() + delay_ns);
  }
  if (manifest_.history_until_ns() != 0)
    manifest_.set_history_until_ns(manifest_.history_until_ns() + delay_ns);
  manifest_.set_start_ns(manifest_.start_ns() + delay_ns);
  manifest_.set_stop_ns(manifest_.stop_ns() + delay_ns);
  origin_ns_ += delay_ns;
}

absl::Status Session::SaveAs(const fs::path& folder) const {
  PendingFiles pending;
  ASSIGN_OR_RETURN(SessionFolder output, SessionFolder::Create(folder, pending));
  Progress progress("Writing " + folder.string(), StoredBytes());
  v1::Manifest manifest = manifest_;
  for (int i = 0; i < host_count(); ++i) {
    const std::string name = streams_[i].path.empty() ? "" : SessionFolder::StreamName(i);
    manifest.mutable_hosts(i)->mutable_stream()->set_file(name);
    if (name.empty()) continue;
    RETURN_IF_ERROR(CopyStream(streams_[i].path, folder / name, pending, progress));
  }
  return pending.KeepAfter([&] { return output.Finish(std::move(manifest)); });
}

void Session::KeepAlive(TemporaryFolder folder) { scratch_.push_back(std::move(folder)); }

void Session::NoteOnHosts(const std::string& note) {
  for (v1::Host& host : *manifest_.mutable_hosts()) AddNote(host, ValidUtf8(note));
}

std::vector<std::string> Session::Shortfalls() const {
  std::vector<std::string> lines(manifest_.warnings().begin(), manifest_.warnings().end());
  for (const v1::Host& host : manifest_.hosts()) {
    if (host.status() != kComplete && host.status() != kSkipped) {
      lines.push_back(absl::StrCat(host.name(), ": ", host.status(), ": ", host.reason()));
    }
    for (const v1::Process& process : host.processes()) {
      if (process.status() == kComplete || process.status() == kSkipped) continue;
      lines.push_back(absl::StrCat(host.name(), " ", ProcessLabel(process), ": ", process.status(),
                                   ": ", process.reason()));
    }
  }
  return lines;
}

std::vector<std::string> Session::ImportNotes() const {
  std::vector<std::string> lines;
  for (const v1::Host& host : manifest_.hosts()) {
    if (host.clock().method() != kRecordedClock) continue;
    for (const std::string& note : host.notes()) lines.push_back(host.name() + ": " + note);
  }
  if (std::string note = SummaryNote(); !note.empty()) lines.push_back(std::move(note));
  if (std::string note = ClockNote(); !note.empty()) lines.push_back(std::move(note));
  return lines;
}

bool Session::HasEventsOf(int index, uint32_t process_id) const {
  const v1::Stream& stream = host(index).stream();
  return !stream.has_summary() || absl::c_linear_search(stream.summary().detail(), process_id);
}

std::string Session::SummaryNote() const {
  size_t summed_up = 0;
  std::set<int> ranks;
  for (int i = 0; i < host_count(); ++i) {
    if (!host(i).stream().has_summary()) continue;
    for (const v1::Process& process : host(i).processes()) {
      if (!HasEventsOf(i, process.id())) {
        ++summed_up;
      } else if (process.rank() != kNoRank) {
        ranks.insert(process.rank());
      }
    }
  }
  if (summed_up == 0) return "";
  return absl::StrCat(
      "Of ", Plural(summed_up, "process", "processes"),
      " there is only a summary, which timelines and the kernels, ops, scopes and code views leave "
      "out",
      ranks.empty() ? "" : ". --rank " + absl::StrJoin(ranks, ",") + " has all events", ".");
}

std::string Session::ClockNote() const {
  const auto imported =
      std::count_if(manifest_.hosts().begin(), manifest_.hosts().end(),
                    [](const v1::Host& host) { return host.clock().method() == kRecordedClock; });
  if (imported == 0 || host_count() == 1) return "";
  return absl::StrCat("no bound is known for the clocks of ", imported, " of ", host_count(),
                      " hosts, which are aligned by their recorded start times");
}

}  // namespace planetrace
