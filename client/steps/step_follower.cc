#include "client/steps/step_follower.h"

#include <fcntl.h>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "client/session/jobs.h"
#include "proto/base/contract.h"
#include "proto/base/outcome.h"
#include "proto/base/units.h"
#include "proto/clock/common_clock.h"

namespace planetrace {
namespace {

constexpr int64_t kSecondNs = 1'000'000'000;
// By then a process's events, and its daemon's report on it, have reached the client.
constexpr int64_t kDeliveryNs = 2 * kSecondNs;
// A job is given up when it has made no step for this long, and for as long as this many take it.
constexpr int64_t kLeastPatienceNs = 30 * kSecondNs;
constexpr int64_t kStepsOfPatience = 5;
// The same for a job that is inside a step of unknown length: without events, and at most.
constexpr int64_t kQuietStepPatienceNs = 60 * kSecondNs;
constexpr int64_t kLongStepPatienceNs = 1800 * kSecondNs;
// For HasSeenEnough. A hung job and one in a long step look alike at first, and whoever asks why a
// job hangs is waiting for the answer.
constexpr int64_t kLookPatienceNs = 10 * kSecondNs;
constexpr int64_t kStepsOfLookPatience = 3;
constexpr int64_t kGpuPatienceNs = 5 * kSecondNs;
// Ranks begin up to a step apart, and so may need this many more than were asked for.
constexpr size_t kSpareSteps = 2;
// Ranks that do not wait for each other may be this many steps apart.
constexpr size_t kMaxStepsApart = 1 << 15;
// It keeps one call short, so that the caller can look for Ctrl-C.
constexpr size_t kMaxFramesAtOnce = 256;

bool IsFromRepeats(analysis::StepOrigin origin) {
  using enum analysis::StepOrigin;
  return origin == kLoading || origin == kBackward || origin == kCollective;
}

std::string WaitText(int64_t ns) { return FormatNanoseconds(static_cast<double>(ns)); }

}  // namespace

StepFollower::StepFollower(std::filesystem::path folder, size_t count, bool has_time_limit)
    : folder_(std::move(folder)), count_(count), has_time_limit_(has_time_limit) {}

// Errors are passed over here: the download reports a file that it cannot write, and readers of the
// session report damage.
void StepFollower::ReadStream(int index, const v1::Host& host, size_t max_frames) {
  if (host.stream().file().empty()) return;
  const absl::StatusOr<File> file = File::Open(folder_ / host.stream().file(), O_RDONLY);
  if (!file.ok()) return;
  const absl::StatusOr<FrameIndex> added = IndexFrames(*file, read_until_[index]);
  if (!added.ok()) return;
  for (const FrameLocation& frame : added->frames) {
    const ProcessKey key(index, frame.header.process_id());
    if (frame.header.events() > 0 && key.second != 0) {
      const auto followed = followed_.find(key);
      // A process's first events may arrive before the report that lists it.
      if (followed == followed_.end() && max_frames != SIZE_MAX) return;
      if (max_frames != SIZE_MAX && max_frames-- == 0) return;
      const absl::StatusOr<Chunk> chunk = ReadChunk(*file, frame);
      if (chunk.ok() && followed != followed_.end()) followed->second.steps.Add(*chunk);
    }
    read_until_[index] = frame.chunk_offset + frame.chunk_size;
  }
}

void StepFollower::FollowEvents(const ProcessKey& key, int64_t now_ns, Followed& followed) const {
  if (!choice_.steps.contains(key)) followed.steps.Analyze();
  const size_t progress = std::min(followed.steps.list().steps.size(), count_ + kSpareSteps) +
                          (followed.steps.has_ended_a_cut_step() ? 1 : 0);
  if (std::exchange(followed.progress, progress) != progress) followed.progress_ns = now_ns;
  const uint64_t activity = followed.steps.activity();
  if (std::exchange(followed.activity, activity) != activity) followed.activity_ns = now_ns;
}

void StepFollower::FollowCounts(const v1::Process& process, const HostStepStatus& status,
                                int64_t now_ns, Followed& followed) {
  const auto ended = status.ended_steps.find(process.id());
  if (ended != status.ended_steps.end() && ended->second > followed.ended_steps) {
    if (followed.ended_steps != 0) {
      const auto added = static_cast<int64_t>(ended->second - followed.ended_steps);
      followed.longest_step_ns =
          std::max(followed.longest_step_ns, (now_ns - followed.progress_ns) / added);
    }
    followed.progress = followed.ended_steps = ended->second;
    followed.progress_ns = now_ns;
  }
  if (std::exchange(followed.activity, process.events()) != process.events()) {
    followed.activity_ns = now_ns;
  }
}

void StepFollower::Read(const v1::Manifest& manifest, std::span<const HostStepStatus> statuses,
                        int64_t now_ns, size_t max_frames) {
  for (int i = 0; i < manifest.hosts_size(); ++i) {
    const v1::Host& host = manifest.hosts(i);
    const int64_t zero_ns = ToHostNs(host.clock(), manifest.start_ns()) - kDayNs;
    for (const v1::Process& process : host.processes()) {
      if (followed_.contains({i, process.id()})) continue;
      followed_.emplace(ProcessKey(i, process.id()),
                        Followed{ProcessSteps(zero_ns, process.pid(), 8 * count_ + kMaxStepsApart,
                                              names_, budget_),
                                 now_ns, now_ns, now_ns});
    }
    if (!host.stream().has_summary()) {
      ReadStream(i, host, max_frames);
      continue;
    }
    for (const v1::Process& process : host.processes()) {
      FollowCounts(process, statuses[i], now_ns, followed_.at({i, process.id()}));
    }
  }
  for (auto& [key, followed] : followed_) {
    const HostStepStatus& status = statuses[key.first];
    if (!manifest.hosts(key.first).stream().has_summary()) FollowEvents(key, now_ns, followed);
    if (followed.finished_ns == 0 && (status.is_done || status.finished.contains(key.second))) {
      followed.finished_ns = now_ns;
    }
    followed.is_stepping = status.stepping.contains(key.second);
    const auto usual = status.usual_step_ns.find(key.second);
    if (usual != status.usual_step_ns.end()) followed.usual_step_ns = usual->second;
  }
}

// A process with no rank counts only once it shows a sign of training, since it may be a shell or a
// viewer that runs beside the job.
std::vector<StepFollower::Group> StepFollower::GroupsOf(const v1::Manifest& manifest) {
  std::vector<Group> groups;
  std::map<std::string, Group> jobs;
  for (int i = 0; i < manifest.hosts_size(); ++i) {
    const v1::Host& host = manifest.hosts(i);
    for (const v1::Process& process : host.processes()) {
      const ProcessKey key(i, process.id());
      Followed& followed = followed_.at(key);
      if (process.no_agent() || process.role() == kWorkerRole) continue;
      if (IsRank(process)) {
        jobs[process.job()].push_back({key, &host, &process, &followed});
      } else if (followed.is_stepping || followed.progress > 0 || followed.steps.has_phases()) {
        groups.push_back({{key, &host, &process, &followed}});
      }
    }
  }
  for (auto& [name, ranks] : jobs) {
    absl::c_stable_sort(ranks, [](const Member& a, const Member& b) {
      return a.process->rank() < b.process->rank();
    });
    const auto have_one_rank = [](const Member& a, const Member& b) {
      return a.process->rank() == b.process->rank();
    };
    if (absl::c_adjacent_find(ranks, have_one_rank) == ranks.end()) {
      groups.push_back(std::move(ranks));
      continue;
    }
    // These are several jobs of one name, and nothing says which ranks belong together.
    for (const Member& member : ranks) groups.push_back({member});
  }
  return groups;
}

// A step shows only when it ends. Until then, the batches of one long step would pass for steps.
const StepList& StepFollower::StepsOf(const Member& member, int64_t now_ns) const {
  static const auto& none = *new StepList;
  const Followed& followed = *member.followed;
  const StepList& list = followed.steps.list();
  const bool may_be_in_step = followed.is_stepping || now_ns - followed.seen_ns < kDeliveryNs;
  return IsFromRepeats(list.origin) && may_be_in_step ? none : list;
}

// Returns how many of the steps the group has. Once it has them all, they are its choice, unless
// another rank joins it.
size_t StepFollower::Choose(const Group& group, int64_t now_ns) {
  if (absl::c_all_of(group, [&](const Member& one) { return choice_.steps.contains(one.key); })) {
    return count_;
  }
  for (const Member& member : group) choice_.steps.erase(member.key);
  std::vector<RankSteps> ranks;
  for (const Member& member : group) {
    ranks.push_back({&StepsOf(member, now_ns), &member.host->clock()});
  }
  std::vector<StepList> common = FindCommonSteps(ranks, count_);
  if (const size_t found = common[0].steps.size(); found < count_) return found;
  for (size_t i = 0; i < group.size(); ++i) {
    choice_.steps[group[i].key] = std::move(common[i]);
    group[i].followed->progress_ns = now_ns;
  }
  return count_;
}

bool StepFollower::AwaitsGpu(const Group& group, int64_t now_ns) const {
  return absl::c_any_of(group, [&](const Member& member) {
    const auto chosen = choice_.steps.find(member.key);
    if (chosen == choice_.steps.end()) return false;
    const RecordedStep& last = chosen->second.steps.back();
    const Followed& followed = *member.followed;
    return followed.finished_ns == 0 && followed.steps.MayAwaitGpu(last.end_ns) &&
           now_ns - followed.progress_ns < kGpuPatienceNs + (last.end_ns - last.start_ns);
  });
}

// Empty if the group may still get its steps.
std::string StepFollower::WhyToGiveUp(const Group& group, int64_t now_ns) const {
  const auto has_ended = [&](const Member& member) {
    const int64_t finished_ns = member.followed->finished_ns;
    return finished_ns != 0 && now_ns - finished_ns >= kDeliveryNs;
  };
  int64_t pace_ns = 0;
  int64_t progress_ns = 0;
  int64_t activity_ns = 0;
  bool has_ended_a_cut_step = false;
  bool is_in_step = false;
  for (const Member& member : group) {
    const Followed& followed = *member.followed;
    const std::vector<RecordedStep>& steps = StepsOf(member, now_ns).steps;
    if (has_ended(member) && (steps.size() < count_ || absl::c_all_of(group, has_ended))) {
      return absl::StrCat(ProcessLabel(*member.process), " on ", member.host->name(),
                          " ended or was lost");
    }
    pace_ns = std::max(pace_ns, followed.usual_step_ns);
    for (const RecordedStep& step : steps) pace_ns = std::max(pace_ns, step.end_ns - step.start_ns);
    progress_ns = std::max(progress_ns, followed.progress_ns);
    activity_ns = std::max(activity_ns, followed.activity_ns);
    has_ended_a_cut_step = has_ended_a_cut_step || followed.steps.has_ended_a_cut_step();
    is_in_step = is_in_step || followed.is_stepping || followed.steps.has_phases();
  }
  int64_t patience_ns = kLeastPatienceNs;
  if (pace_ns > 0) {
    patience_ns = std::max(patience_ns, kStepsOfPatience * pace_ns);
  } else if (has_ended_a_cut_step) {
    patience_ns = kLongStepPatienceNs;
  } else if (is_in_step) {
    patience_ns = std::clamp(activity_ns - progress_ns + kQuietStepPatienceNs, kQuietStepPatienceNs,
                             kLongStepPatienceNs);
  }
  if (has_time_limit_ || now_ns - progress_ns < patience_ns) return "";
  return absl::StrCat("it came no further in ", WaitText(patience_ns), " (-d waits longer)");
}

bool StepFollower::Follow(const v1::Manifest& manifest, std::span<const HostStepStatus> statuses,
                          int64_t now_ns) {
  Read(manifest, statuses, now_ns, kMaxFramesAtOnce);
  const std::vector<Group> groups = GroupsOf(manifest);
  steps_so_far_ = groups.empty() ? 0 : count_;
  bool must_wait = false;
  size_t members = 0;
  for (const Group& group : groups) {
    const size_t found = Choose(group, now_ns);
    steps_so_far_ = std::min(steps_so_far_, found);
    std::string& failure = group[0].followed->failure;
    failure = found == count_ ? "" : WhyToGiveUp(group, now_ns);
    must_wait = must_wait || (found == count_ ? AwaitsGpu(group, now_ns) : failure.empty());
    members += group.size();
  }
  const int64_t waited_ns = now_ns - manifest.start_ns();
  // Another process may be a job whose first sign of training is still on its way.
  if (!groups.empty())
    return !must_wait && (members == followed_.size() || waited_ns >= kDeliveryNs);
  has_given_up_on_all_ = !has_time_limit_ && waited_ns >= kLeastPatienceNs;
  return has_given_up_on_all_ ||
         (!followed_.empty() && absl::c_all_of(followed_, [&](const auto& entry) {
           return entry.second.finished_ns != 0 && now_ns - entry.second.finished_ns >= kDeliveryNs;
         }));
}

bool StepFollower::IsWorthWaitingFor(const Group& group, int64_t now_ns) const {
  int64_t patience_ns = kLookPatienceNs;
  int64_t sign_ns = 0;  // The last sign that a step is coming.
  for (const Member& member : group) {
    const Followed& followed = *member.followed;
    if (followed.finished_ns != 0) return false;
    patience_ns = std::max(patience_ns, kStepsOfLookPatience * followed.longest_step_ns);
    for (const RecordedStep& step : followed.steps.list().steps) {
      patience_ns = std::max(patience_ns, kStepsOfLookPatience * (step.end_ns - step.start_ns));
    }
    // A server is at work all the time, and will never make a step.
    const bool trains =
        followed.is_stepping || followed.progress > 0 || followed.steps.has_phases();
    sign_ns = std::max(
        sign_ns, trains ? std::max(followed.activity_ns, followed.progress_ns) : followed.seen_ns);
  }
  return now_ns - sign_ns < patience_ns;
}

bool StepFollower::HasSeenEnough(const v1::Manifest& manifest,
                                 std::span<const HostStepStatus> statuses, int64_t now_ns) {
  Read(manifest, statuses, now_ns, kMaxFramesAtOnce);
  const std::vector<Group> groups = GroupsOf(manifest);
  steps_so_far_ = groups.empty() ? 0 : count_;
  bool must_wait = false;
  for (const Group& group : groups) {
    // A rank that makes no steps at all, such as a parameter server, is not waited for.
    size_t fewest = 0;
    for (const Member& member : group) {
      const size_t steps =
          std::max(StepsOf(member, now_ns).steps.size(), member.followed->ended_steps);
      if (steps > 0) fewest = fewest == 0 ? steps : std::min(fewest, steps);
    }
    steps_so_far_ = std::min(steps_so_far_, fewest);
    must_wait = must_wait || (fewest < count_ && IsWorthWaitingFor(group, now_ns));
  }
  if (!groups.empty()) return !must_wait;
  // A process that has been silent so far may be in a long step that began before the capture.
  for (int i = 0; i < manifest.hosts_size(); ++i) {
    for (const v1::Process& process : manifest.hosts(i).processes()) {
      const Followed& followed = followed_.at({i, process.id()});
      const bool is_silent = !process.no_agent() && followed.activity == 0;
      if (is_silent && followed.finished_ns == 0 && now_ns - followed.seen_ns < kLookPatienceNs) {
        return false;
      }
    }
  }
  return true;
}

std::string StepFollower::DescribeShortfall(const Group& group, size_t common) const {
  const auto steps_of = [](const Member& one) { return one.followed->steps.list().steps.size(); };
  const auto [fewest, most] = absl::c_minmax_element(
      group, [&](const Member& a, const Member& b) { return steps_of(a) < steps_of(b); });
  const Member& first = group[0];
  std::string text = IsRank(*first.process) && !first.process->job().empty()
                         ? "the job " + first.process->job()
                         : absl::StrCat(ProcessLabel(*first.process), " on ", first.host->name());
  if (steps_of(*most) == 0) {
    absl::StrAppend(&text, " made no whole step");
  } else {
    absl::StrAppend(&text, " made only ", common, " of ", Plural(count_, "step"));
    if (steps_of(*most) > common) {
      absl::StrAppend(&text, " on all its ranks (rank ", fewest->process->rank(), " made ",
                      steps_of(*fewest), ", and rank ", most->process->rank(), " made ",
                      steps_of(*most), ")");
    }
  }
  const std::string& failure = first.followed->failure;
  return absl::StrCat(text, failure.empty() ? " before the capture ended" : ": " + failure,
                      "; all that was recorded of it is kept");
}

StepChoice StepFollower::Finish(std::span<const HostStepStatus> statuses, v1::Manifest& manifest) {
  Read(manifest, statuses, manifest.stop_ns(), SIZE_MAX);
  const std::vector<Group> groups = GroupsOf(manifest);
  for (const Group& group : groups) {
    const size_t found = Choose(group, INT64_MAX);  // Nothing is on its way any more.
    if (found == count_) continue;
    choice_.unfinished_jobs.insert(group[0].process->job());
    manifest.add_warnings(DescribeShortfall(group, found));
  }
  if (groups.empty() && !followed_.empty()) {
    manifest.add_warnings(absl::StrCat(
        "no process made a step in ", WaitText(manifest.stop_ns() - manifest.start_ns()),
        has_given_up_on_all_ ? " (-d waits longer)" : "",
        ", so all that was recorded is kept: start the job with `planetrace run`, and if its loop "
        "is not PyTorch's or JAX's, mark its steps with planetrace.step"));
  }
  return std::move(choice_);
}

}  // namespace planetrace
