#include "server/history/history.h"

#include <algorithm>

#include "absl/algorithm/container.h"
#include "proto/xplane/frame.h"

namespace planetrace {
namespace {

constexpr absl::Duration kHistoryUpkeep = absl::Seconds(1);
constexpr CounterPace kHistoryCounterPace{.sample_period = absl::Seconds(1),
                                          .flush_period = absl::Seconds(10),
                                          .traced_work_patience = absl::ZeroDuration(),
                                          .cards_go_to_holders = true};
// A capture is told how far back the history reaches some time before it takes its frames.
constexpr int64_t kHistorySlackNs = 30'000 * kNsPerMs;
// A job that dies at night is looked at in the morning.
constexpr int64_t kFailuresAreKeptNs = int64_t{24} * 3'600'000 * kNsPerMs;
// The host's faults around a failure stay as long, and one may be noticed a little late.
constexpr int64_t kFaultsAfterFailureNs = 5000 * kNsPerMs;
constexpr size_t kMaxEndedProcesses = 4096;

}  // namespace

History::History(const HistoryOptions& options, const RecordingContext& context,
                 std::vector<CounterSource> counter_sources)
    : options_(options),
      context_(context),
      began_ns_(context.clock.NowNs()),
      ring_(options.max_bytes),
      counters_(began_ns_, std::move(counter_sources),
                std::bind_front(&History::KeepCounters, this), kHistoryCounterPace),
      task_(context.scheduler.NewTask([this] { return Step(); })) {}

History::~History() { Shutdown(); }

void History::Follow(const std::shared_ptr<Recording>& recording) {
  const absl::MutexLock lock(&mutex_);
  if (is_shut_down_ || followers_.contains(recording->agent().id())) return;
  auto follower = std::make_shared<Follower>(recording, ring_, context_.clock);
  follower->Maintain();
  followers_[recording->agent().id()] = std::move(follower);
  if (followers_.size() == 1) task_->Wake();
}

void History::Shutdown() {
  constexpr absl::Duration kPollPause = absl::Milliseconds(5);
  {
    const absl::MutexLock lock(&mutex_);
    is_shut_down_ = true;
  }
  const std::vector<std::shared_ptr<Follower>> followers = Followers();
  for (const auto& follower : followers) follower->Stop();
  while (absl::c_any_of(followers, std::mem_fn(&Follower::is_subscribed))) {
    context_.scheduler.Sleep(kPollPause);
  }
}

std::vector<std::shared_ptr<Follower>> History::Followers() const {
  std::vector<std::shared_ptr<Follower>> followers;
  const absl::MutexLock lock(&mutex_);
  followers.reserve(followers_.size());
  for (const auto& [id, follower] : followers_) followers.push_back(follower);
  return followers;
}

uint64_t History::bytes() const { return ring_.bytes(); }

std::vector<RememberedProcess> History::Processes() const {
  std::vector<RememberedProcess> processes;
  for (const auto& follower : Followers()) processes.push_back(follower->Remembered());
  return processes;
}

void History::List(absl::FunctionRef<bool(const RememberedProcess&)> is_wanted, bool with_arguments,
                   v1::ListProcessesResponse& listing) const {
  v1::HistoryStatus& status = *listing.mutable_history();
  for (const auto& follower : Followers()) {
    // This comes first, so that a process that is listed as ended has its exit.
    v1::Progress progress = follower->Progress();
    if (progress.ended_ns() != 0 && follower->failed_ns() == kNeverNs) continue;
    RememberedProcess remembered = follower->Remembered();
    if (!is_wanted(remembered)) continue;
    if (!with_arguments) remembered.process.set_command(remembered.short_command);
    // A listing is asked for twice a second, and only a capture needs this.
    if (remembered.process.has_exit()) remembered.process.mutable_exit()->clear_traceback();
    *listing.mutable_host()->add_processes() = std::move(remembered.process);
    *status.add_progress() = std::move(progress);
  }
  status.set_now_ns(context_.clock.NowNs());
}

bool History::AwaitsLastEvents() const {
  return absl::c_any_of(Followers(), std::mem_fn(&Follower::AwaitsLastEvents));
}

// The last minutes of a process that failed stay for much longer than the history lasts.
int64_t History::KeepsFromNs(int64_t failed_ns, int64_t now_ns) const {
  const bool is_recent = failed_ns != kNeverNs && now_ns - failed_ns < kFailuresAreKeptNs;
  return (is_recent ? failed_ns : now_ns) - absl::ToInt64Nanoseconds(options_.length);
}

int64_t History::ReachNs(absl::FunctionRef<bool(const RememberedProcess&)> is_wanted,
                         absl::Duration asked) const {
  const int64_t now_ns = context_.clock.NowNs();
  int64_t reach_ns = KeepsFromNs(kNeverNs, now_ns);
  for (const auto& follower : Followers()) {
    const int64_t failed_ns = follower->failed_ns();
    if (failed_ns == kNeverNs || absl::Nanoseconds(now_ns - failed_ns) > asked) continue;
    if (const RememberedProcess remembered = follower->Remembered(); is_wanted(remembered)) {
      reach_ns = std::min(reach_ns, std::max(remembered.since_ns, KeepsFromNs(failed_ns, now_ns)));
    }
  }
  return std::max(reach_ns, began_ns_);
}

void History::KeepCounters(const Chunk& chunk, uint32_t process_id) {
  if (chunk.RowCount() == 0) return;
  if (const absl::StatusOr<std::string> frame = EncodeFrame(chunk, process_id, 0); frame.ok()) {
    const absl::MutexLock lock(&mutex_);
    if (process_id != kHost && !followers_.contains(process_id)) return;
    ring_.Add(process_id, KeptFrame::Of(chunk, *frame, 0));
  }
}

void History::FlushCounters() {
  const absl::MutexLock lock(&counters_mutex_);
  counters_.Flush(context_.clock.NowNs());
}

Excerpt History::Read(uint32_t process_id, Window window) const {
  if (process_id == kHost) return {.frames = ring_.FramesIn(kHost, window)};
  const absl::MutexLock lock(&mutex_);
  const auto found = followers_.find(process_id);
  return found == followers_.end() ? Excerpt() : found->second->Read(window);
}

Excerpt History::ReadWhole(uint32_t process_id) const {
  const int64_t now_ns = context_.clock.NowNs();
  const absl::MutexLock lock(&mutex_);
  const auto found = followers_.find(process_id);
  if (found == followers_.end()) return {};
  const Follower& follower = *found->second;
  const int64_t from_ns = std::max(follower.Remembered().since_ns, KeepsFromNs(kNeverNs, now_ns));
  return follower.Read({from_ns, kNeverNs});
}

void History::ForgetWhatIsOld(int64_t now_ns) {
  // Each has whether it failed, when it ended, and its id: the order in which they make room.
  std::vector<std::tuple<bool, int64_t, uint32_t>> ended;
  std::vector<Window> failures;
  const absl::MutexLock lock(&mutex_);
  std::erase_if(followers_, [&](const auto& entry) {
    const auto& [id, follower] = entry;
    const int64_t failed_ns = follower->failed_ns();
    const int64_t from_ns = KeepsFromNs(failed_ns, now_ns) - kHistorySlackNs;
    follower->ForgetBefore(from_ns);
    const int64_t ended_ns = follower->ended_ns();
    if (ended_ns < from_ns) {
      ring_.Forget(id);
      return true;
    }
    if (ended_ns != kNeverNs) ended.emplace_back(failed_ns != kNeverNs, ended_ns, id);
    if (failed_ns != kNeverNs) failures.push_back({from_ns, failed_ns + kFaultsAfterFailureNs});
    return false;
  });
  ring_.SetExpendableBefore(KeepsFromNs(kNeverNs, now_ns));
  ring_.ForgetBefore(kHost, KeepsFromNs(kNeverNs, now_ns) - kHistorySlackNs, failures);
  if (ended.size() <= kMaxEndedProcesses) return;
  absl::c_sort(ended);
  ended.resize(ended.size() - kMaxEndedProcesses);
  for (const auto& [has_failed, ended_ns, id] : ended) {
    followers_.erase(id);
    ring_.Forget(id);
  }
}

Pause History::Step() {
  std::vector<SampledProcess> living;
  for (const auto& follower : Followers()) {
    follower->Maintain();
    if (follower->ended_ns() == kNeverNs) living.push_back(follower->sampled());
  }
  const int64_t now_ns = context_.clock.NowNs();
  {
    const absl::MutexLock lock(&counters_mutex_);
    counters_.Update(now_ns, {began_ns_, kNeverNs}, std::move(living));
  }
  ForgetWhatIsOld(now_ns);
  const absl::MutexLock lock(&mutex_);
  return followers_.empty() ? Pause() : Pause{kHistoryUpkeep};
}

}  // namespace planetrace
