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
  return count_of_all_ < limit.rlim_cur / 2 &&
         (count == counts_.end() ||
          count->second < std::min(kMostPassedFilesOfUser, limit.rlim_cur / 4));
}

void PassedFiles::Put(uid_t uid, uint64_t ticket, UniqueFd fd, absl::Time now) {
  const absl::MutexLock lock(&mutex_);
  entries_.emplace(std::pair(uid, ticket), Entry{std::move(fd), now});
  ++counts_[uid];
  ++count_of_all_;
}

void PassedFiles::Discharge(uid_t uid, size_t count) {
  count_of_all_ -= count;
  if ((counts_[uid] -= count) == 0) counts_.erase(uid);
}

UniqueFd PassedFiles::Take(uid_t uid, uint64_t ticket, absl::Duration patience) {
  const std::pair key(uid, ticket);
  const auto has_come = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS { return entries_.contains(key); };
  const absl::MutexLock lock(&mutex_);
  if (!mutex_.AwaitWithTimeout(absl::Condition(&has_come), patience)) return {};
  Discharge(uid, 1);
  return std::move(entries_.extract(key).mapped().fd);
}

// Closing can block, as on a file of a FUSE server that hangs, and the caller hears all agents. So
// threads do it, and no more than one for each user.
void PassedFiles::Expire(absl::Time now) {
  const absl::MutexLock lock(&mutex_);
  for (auto next = closing_.begin(); next != closing_.end();) {
    const auto closing = next++;
    if (!closing->second.thread.expired()) continue;
    Discharge(closing->first, closing->second.count);
    closing_.erase(closing);
  }
  std::map<uid_t, std::vector<UniqueFd>> expired;
  for (auto next = entries_.begin(); next != entries_.end();) {
    const auto entry = next++;
    const uid_t uid = entry->first.first;
    if (now - entry->second.arrival < kPassedFileLife || closing_.contains(uid)) continue;
    expired[uid].push_back(std::move(entries_.extract(entry).mapped().fd));
  }
  for (auto& [uid, files] : expired) {
    auto running = std::make_shared<bool>();
    closing_[uid] = {running, files.size()};
    std::thread([to_close = std::move(files), running = std::move(running)]() mutable {
      to_close.clear();
      running.reset();
    }).detach();
  }
}

}  // namespace planetrace
