#include "server/agents/descriptors.h"

#include <sys/eventfd.h>
#include <sys/resource.h>

#include <algorithm>

#include "proto/base/file.h"
#include "proto/base/status.h"
#include "server/log.h"

namespace planetrace {
namespace {

constexpr rlim_t kSpareDescriptors = 16;

rlim_t DescriptorLimit() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return limit.rlim_cur;
}

void LogShortage(int error) {
  static LogLimiter limiter(absl::Seconds(10));
  if (!limiter.IsDue()) return;
  Log(Severity::kError,
      error == EMFILE || error == ENFILE ? "out of file descriptors" : "cannot accept connections",
      {{"why", std::generic_category().message(error)},
       {"limit", absl::StrCat(DescriptorLimit())}});
}

}  // namespace

absl::Status CheckDescriptors() {
  const rlim_t limit = DescriptorLimit();
  // A new descriptor gets the lowest free number, so all below it are in use.
  const UniqueFd probe(eventfd(0, EFD_CLOEXEC));
  if (probe.valid() && probe.get() + std::min(kSpareDescriptors, limit / 4) < limit) {
    return absl::OkStatus();
  }
  LogShortage(probe.valid() ? EMFILE : errno);
  return absl::ResourceExhaustedError(absl::StrCat(
      "the daemon is out of file descriptors, so it takes no more processes or captures: raise its "
      "limit of ",
      limit, " with `ulimit -n` or LimitNOFILE="));
}

bool NoteFailedAccept(int error) {
  if (error != EMFILE && error != ENFILE && error != ENOBUFS && error != ENOMEM) return false;
  LogShortage(error);
  return true;
}

}  // namespace planetrace
