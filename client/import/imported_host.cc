#include "client/import/imported_host.h"

#include <fcntl.h>

#include "client/session/manifest.h"
#include "proto/base/contract.h"
#include "proto/base/outcome.h"
#include "proto/base/status.h"
#include "proto/base/text.h"
#include "proto/xplane/sample.h"

namespace planetrace {

absl::StatusOr<ImportedHost> ImportedHost::Create() {
  ASSIGN_OR_RETURN(TemporaryFolder folder, TemporaryFolder::Create());
  ImportedHost imported(std::move(folder));
  const std::string file = SessionFolder::StreamName(0);
  ASSIGN_OR_RETURN(imported.stream_, File::Open(imported.folder() / file, O_WRONLY | O_CREAT));
  v1::Host& host = imported.host_;
  host.set_status(kComplete);
  host.mutable_stream()->set_file(file);
  host.mutable_clock()->set_method(kRecordedClock);
  host.mutable_clock()->set_error_bound_ns(kUnknownBound);
  v1::Process& process = *host.add_processes();
  process.set_id(kProcessId);
  process.set_rank(kNoRank);
  process.set_local_rank(kNoRank);
  process.set_status(kComplete);
  return imported;
}

absl::Status ImportedHost::AddChunk(const Chunk& chunk, uint32_t process_id) {
  const uint64_t events = HoldsSamples(chunk) ? 0 : chunk.RowCount();
  ASSIGN_OR_RETURN(const std::string frame, EncodeFrame(chunk, process_id, events));
  for (const Run& run : chunk.runs) {
    if (run.rows.empty()) continue;
    int64_t end_ps = run.rows[0].start_ps;
    for (const Row& row : run.rows) end_ps = std::max(end_ps, row.end_ps());
    Cover(run.line.timestamp_ns + run.rows[0].start_ps / 1000 -
          (run.rows[0].start_ps % 1000 < 0 ? 1 : 0));
    Cover(run.line.timestamp_ns + (end_ps + 999) / 1000);
  }
  process().set_events(process().events() + events);
  if (HoldsSamples(chunk)) process().set_samples(process().samples() + CountSamples(chunk));
  checksum_ = Crc32(frame, checksum_);
  return stream_.Append(frame);
}

ChunkBuilder& ImportedHost::PlaneOf(const std::string& name, int64_t id, uint32_t process_id) {
  return planes_.try_emplace({process_id, name}, name, id).first->second;
}

absl::Status ImportedHost::FlushIfFull(ChunkBuilder& plane, uint32_t process_id, double share) {
  return plane.Fullness() >= share ? AddChunk(plane.Finish(), process_id) : absl::OkStatus();
}

void ImportedHost::Cover(int64_t time_ns) {
  start_ns_ = std::min(start_ns_, time_ns);
  stop_ns_ = std::max(stop_ns_, time_ns);
}

void ImportedHost::AddExportedShortfall(absl::string_view text) {
  constexpr size_t kMaxReasonBytes = 1 << 14;
  if (host_.reason().size() >= kMaxReasonBytes) return;
  Degrade(host_, kPartial, "it was exported from a partial capture");
  Degrade(host_, kPartial, ValidUtf8(text.substr(0, kMaxReasonBytes)));
}

absl::Status ImportedHost::Flush() {
  for (auto& [key, plane] : planes_) {
    if (plane.row_count() == 0 && plane.chunk().plane_stats.empty()) continue;
    RETURN_IF_ERROR(AddChunk(plane.Finish(), key.first));
  }
  return absl::OkStatus();
}

absl::Status ImportedHost::Close(const std::string& name) {
  RETURN_IF_ERROR(Flush());
  planes_.clear();
  if (start_ns_ > stop_ns_) Cover(0);
  host_.set_name(ValidUtf8(name));
  host_.mutable_stream()->set_bytes(stream_.size());
  // By content, so that a profile that is named twice, or gzipped once, counts once.
  host_.mutable_stream()->set_capture_id(absl::StrCat("import-", absl::Hex(checksum_), "-",
                                                      stream_.size(), "-", process().rank(), "-",
                                                      host_.name()));
  stream_ = File();
  clues_.rank = process().rank();
  clues_.world_size = process().world_size();
  clues_.start_ns = start_ns_;
  clues_.stop_ns = stop_ns_;
  return absl::OkStatus();
}

absl::StatusOr<Session> ImportedHost::Finish() && {
  v1::Manifest manifest;
  manifest.set_start_ns(start_ns_);
  manifest.set_stop_ns(recorded_stop_ns_.value_or(stop_ns_));
  *manifest.add_hosts() = host_;
  RETURN_IF_ERROR(SessionFolder::Reopen(folder()).Save(std::move(manifest)));
  ASSIGN_OR_RETURN(Session session, Session::Open(folder()));
  session.set_name(host_.name());
  session.KeepAlive(std::move(folder_));
  return session;
}

}  // namespace planetrace
