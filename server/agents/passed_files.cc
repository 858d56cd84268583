#include "server/agents/passed_files.h"

#include <sys/resource.h>

#include <algorithm>
#include <thread>
#include <vector>

namespace planetrace {
namespace {

constexpr absl::Duration kPassedFileLife = absl::Seconds(10);
constexpr rlim_t kMostPassedFilesOfUser = 16384;

}  // namespace

bool PassedFiles::HasRoomFor(uid_t uid) const {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  const absl::MutexLock lock(&mutex_);
  const auto count = counts_.find(uid);
  return entries_.size() < limit.rlim_cur / 2 &&
         (count == counts_.end() ||
          count->second < std::min(kMostPassedFilesOfUser, limit.rlim_cur / 4));
}

void PassedFiles::Put(uid_t uid, uint64_t ticket, UniqueFd fd, absl::Time now) {
  const absl::MutexLock lock(&mutex_);
  entries_.emplace(std::pair(uid, ticket), Entry{std::move(fd), now});
  ++counts_[uid];
}

UniqueFd PassedFiles::Take(uid_t uid, uint64_t ticket, absl::Duration patience) {
  const std::pair key(uid, ticket);
  const auto has_come = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS { return entries_.contains(key); };
  const absl::MutexLock lock(&mutex_);
  if (!mutex_.AwaitWithTimeout(absl::Condition(&has_come), patience)) return {};
  if (--counts_[uid] == 0) counts_.erase(uid);
  return std::move(entries_.extract(key).mapped().fd);
}

void PassedFiles::Expire(absl::Time now) {
  std::vector<UniqueFd> expired;
  const absl::MutexLock lock(&mutex_);
  for (auto next = entries_.begin(); next != entries_.end();) {
    const auto entry = next++;
    if (now - entry->second.arrival < kPassedFileLife) continue;
    if (const uid_t uid = entry->first.first; --counts_[uid] == 0) counts_.erase(uid);
    expired.push_back(std::move(entries_.extract(entry).mapped().fd));
  }
  // Closing can block, as on a file of a FUSE server that hangs, and the caller hears all agents.
  if (!expired.empty()) std::thread([to_close = std::move(expired)] {}).detach();
}

}  // namespace planetrace
