#include "server/capture/spool.h"

#include <fcntl.h>

#include "proto/base/status.h"
#include "proto/base/units.h"

namespace planetrace {

absl::StatusOr<std::unique_ptr<Spool>> Spool::Open(const std::filesystem::path& path,
                                                   std::shared_ptr<SpoolBudget> budget) {
  ASSIGN_OR_RETURN(File file, File::Open(path, O_RDWR | O_CREAT | O_NOFOLLOW, 0600));
  return std::unique_ptr<Spool>(new Spool(std::move(file), std::move(budget)));
}

Spool::Spool(File file, std::shared_ptr<SpoolBudget> budget)
    : budget_(std::move(budget)), file_(std::move(file)) {
  // An earlier daemon may have freed the start of it, or all.
  const off_t data_at = lseek(file_.fd(), 0, SEEK_DATA);
  if (data_at >= 0 || errno == ENXIO) freed_bytes_ = data_at >= 0 ? data_at : file_.size();
  budget_->used_bytes += file_.size() - freed_bytes_;
}

Spool::~Spool() { budget_->used_bytes -= file_.size() - freed_bytes_; }

absl::Status Spool::Append(absl::string_view frame) {
  const absl::MutexLock lock(&mutex_);
  if (!budget_->Admits(file_.size() - freed_bytes_, frame.size())) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the daemon's spool reached its limit of ", FormatBytes(budget_->max_bytes),
                     ": raise its --max-spool-size, or use a faster link"));
  }
  if (const absl::Status written = file_.Append(frame); !written.ok()) {
    return absl::ResourceExhaustedError(absl::StrCat(
        written.message(), ": make room there, or give the daemon another --spool-dir"));
  }
  budget_->used_bytes += frame.size();
  return absl::OkStatus();
}

void Spool::Close() {
  const absl::MutexLock lock(&mutex_);
  is_closed_ = true;
}

absl::StatusOr<std::string> Spool::Read(uint64_t offset, size_t max_bytes,
                                        absl::Duration patience) {
  const auto has_news = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    return is_closed_ || file_.size() != offset;
  };
  mutex_.LockWhenWithTimeout(absl::Condition(&has_news), patience);
  mutex_.Unlock();

  const absl::MutexLock reading(&reader_mutex_);
  {
    const absl::MutexLock lock(&mutex_);
    if (offset < freed_bytes_ || offset > file_.size()) {
      return absl::OutOfRangeError(absl::StrCat("the daemon holds bytes ", freed_bytes_, " to ",
                                                file_.size(), " of this capture, not ", offset));
    }
    max_bytes = std::min<uint64_t>(max_bytes, file_.size() - offset);
  }
  return file_.ReadAt(offset, max_bytes);
}

void Spool::Free(uint64_t offset) {
  const absl::MutexLock freeing(&reader_mutex_);
  {
    const absl::MutexLock lock(&mutex_);
    offset = std::min(offset, file_.size());
    if (offset <= freed_bytes_) return;
  }
  constexpr int kMode = FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE;
  if (fallocate(file_.fd(), kMode, 0, static_cast<off_t>(offset)) != 0) return;
  const absl::MutexLock lock(&mutex_);
  budget_->used_bytes -= offset - std::exchange(freed_bytes_, offset);
}

uint64_t Spool::size() const {
  const absl::MutexLock lock(&mutex_);
  return file_.size();
}

}  // namespace planetrace
