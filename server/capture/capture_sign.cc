#include "server/capture/capture_sign.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tracer/abi/messages.h"

namespace planetrace {

CaptureSign::CaptureSign(const std::filesystem::path& runtime_dir)
    : path_(runtime_dir / abi::kCaptureSignName) {}

void CaptureSign::Raise() {
  const absl::MutexLock lock(&mutex_);
  ++holders_;
  Renew();
}

void CaptureSign::Lower() {
  const absl::MutexLock lock(&mutex_);
  if (--holders_ == 0) unlink(path_.c_str());
}

// Neither call follows a link or needs a descriptor. mknod does nothing if the file is there.
void CaptureSign::Renew() const {
  mknod(path_.c_str(), S_IFREG | 0444, 0);
  utimensat(AT_FDCWD, path_.c_str(), nullptr, AT_SYMLINK_NOFOLLOW);
}

}  // namespace planetrace
