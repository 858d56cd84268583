#include "client/diagnose/losses/slow_calls_sampled.h"

#include <cmath>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/match.h"

namespace planetrace::report::explain {
namespace {

constexpr double kMinSlowStayNs = 100e6;
constexpr double kMaxChance = 1e-6;  // Thousands of places are tried.
constexpr int64_t kMinBriefVisits = 3;
constexpr int kBriefPercentile = 25;
constexpr double kMostOfSlowTime = 0.6;
constexpr int64_t kMaxGapInStayPs = 100'000'000'000;
constexpr size_t kMaxPlaces = 200'000;
constexpr size_t kMaxLongStays = 500'000;
constexpr size_t kMaxPlaceDepth = 256;

struct Stay : Interval {
  int process = 0;
  double work_ns = 0;
  double samples = 0;  // Of that work.
  double longest_row_ns = 0;
  StackAndState longest_row;
};

struct StayTotals {
  double count = 0;
  double work_ns = 0;
  double samples = 0;

  void Add(const Stay& stay) {
    ++count;
    work_ns += stay.work_ns;
    samples += stay.samples;
  }
};

// A function under its callers, or one line of such a function. The two alternate along a path.
struct Place {
  uint32_t parent = 0;
  NameId name = kNoName;
  int32_t line = 0;  // 0 for the whole function.
  uint32_t depth = 0;
  uint32_t wait_depth = 0;  // Of the innermost function on its path whose name says that it waits.
  bool is_dispatched = false;  // A pool, a server or an event loop calls it.
  bool is_on_other_thread = false;
  Durations visits;
  double work_ns = 0;
  StayTotals short_stays;
  Interval seen{INT64_MAX, 0};
  int visitor = -1;  // The latest process to come here, which the next is about.
  int64_t first_visit_end_ps = INT64_MAX;
  std::vector<Stay> long_stays;
};

class StayFinder {
 public:
  explicit StayFinder(StackTraits& traits) : traits_(traits), profile_(traits.profile()) {}

  void AddProcess(int index) {
    const ProcessProfile& process = profile_.processes[index];
    for (const ThreadTimeline& thread : process.threads) {
      int64_t until_ps = 0;
      for (const SampleRow& row : thread.rows) {
        if (row.start_ps - until_ps > kMaxGapInStayPs) CloseTo(0, true);
        until_ps = row.end_ps;
        AddRow(index, row, thread.id != process.pid);
      }
      // A call that has not ended may be stuck, or be the server itself.
      CloseTo(0, false);
    }
    for (const uint32_t id : std::exchange(with_long_stays_, {})) {
      for (uint32_t above = places_[id].parent; above != 0; above = places_[above].parent) {
        first_visit_ends_ps_[{above, index}] = places_[above].first_visit_end_ps;
      }
    }
    end_ps_ = std::max(end_ps_, process.seen.end_ps);
  }

  std::optional<SlowCalls> Finish() {
    std::vector<std::pair<uint32_t, SlowCalls>> found;
    double most_ns = 0;
    for (uint32_t id = 1; id < places_.size(); ++id) {
      if (std::optional<SlowCalls> calls = Judge(id)) {
        most_ns = std::max(most_ns, calls->slow_ns);
        found.emplace_back(id, *std::move(calls));
      }
    }
    std::erase_if(found, [&](auto& one) { return one.second.slow_ns < kMostOfSlowTime * most_ns; });
    if (found.empty()) return std::nullopt;
    return std::ranges::max_element(found, {}, [&](auto& one) { return places_[one.first].depth; })
        ->second;
  }

 private:
  uint32_t ChildOf(uint32_t parent, NameId name, int32_t line) {
    const auto known = children_.find(std::tuple(parent, name, line));
    if (known != children_.end()) return known->second;
    if (places_.size() == kMaxPlaces || places_[parent].depth == kMaxPlaceDepth) return parent;
    const uint32_t depth = places_[parent].depth + 1;
    const bool waits = line == 0 && traits_.IsNoService(name);
    places_.push_back({parent, name, line, depth, waits ? depth : places_[parent].wait_depth});
    return children_[{parent, name, line}] = places_.size() - 1;
  }

  // Whether the frame calls what it is handed, again and again, as a thread's start does not.
  bool Dispatches(NameId caller) {
    const std::string& label = profile_.names[caller];
    return caller != kNoName && traits_.OwnerOf(caller) != Owner::kJob &&
           !absl::StrContains(label, "/threading.py:") && !absl::StrContains(label, "runpy") &&
           !absl::StrContains(label, "/multiprocessing/process.py:");
  }

  // The line of the innermost frame outside the standard library.
  uint32_t PlaceOf(StackId stack) {
    if (const auto known = place_of_.find(stack); known != place_of_.end()) return known->second;
    std::vector<const SampledStacks::Frame*> frames;
    for (StackId at = stack; at != kNoStack; at = profile_.samples[at].caller) {
      if (!profile_.samples[at].is_native) frames.push_back(&profile_.samples[at]);
    }
    uint32_t place = 0;
    NameId caller = kNoName;
    for (auto frame = frames.rbegin(); frame != frames.rend(); ++frame) {
      const NameId name = (*frame)->name;
      if (traits_.OwnerOf(name) >= Owner::kPackage) {
        place = ChildOf(place, name, 0);
        places_[place].is_dispatched = Dispatches(caller);
        place = ChildOf(place, name, std::max((*frame)->line, 1));
      }
      caller = name;
    }
    return place_of_[stack] = place;
  }

  bool IsWorking(const SampleRow& row) {
    const State state = traits_.StateOf(row.key, Meeting::kNone);
    if (traits_.AwaitsRequest(row.key)) return false;
    if (state == State::kMemory && row.key.detail == kNoName) {
      return row.key.activity != ThreadActivity::kBlocked;  // The kernel may hide system calls.
    }
    return state < State::kCore;
  }

  void AddRow(int process, const SampleRow& row, bool is_on_other_thread) {
    if ((traits_.MarksOf(row.key.stack) & kInImport) != 0) {
      has_start_up_ = true;
      return CloseTo(0, false);
    }
    const uint32_t leaf = PlaceOf(row.key.stack);
    uint32_t common = leaf;
    while (common != 0 && (places_[common].depth > open_.size() ||
                           open_[places_[common].depth - 1].first != common)) {
      common = places_[common].parent;
    }
    CloseTo(places_[common].depth, true);
    open_.resize(places_[leaf].depth);
    for (uint32_t at = leaf; at != common; at = places_[at].parent) {
      open_[places_[at].depth - 1] = {at, {row, process}};
      places_[at].is_on_other_thread |= is_on_other_thread;
    }
    const double ns = IsWorking(row) ? ToNs(row.ps()) : 0;
    for (auto& [place, stay] : open_) {
      stay.end_ps = row.end_ps;
      stay.work_ns += ns;
      stay.samples += ns / std::max<double>(row.period_ns, 1);
      if (ns <= stay.longest_row_ns) continue;
      stay.longest_row_ns = ns;
      stay.longest_row = row.key;
    }
  }

  void CloseTo(size_t depth, bool have_ended) {
    for (; open_.size() > depth; open_.pop_back()) {
      const auto& [id, stay] = open_.back();
      Place& place = places_[id];
      const bool is_long = stay.work_ns >= kMinSlowStayNs;
      place.visits.Add(stay.ps(), budget_);
      place.work_ns += stay.work_ns;
      place.seen = {std::min(place.seen.start_ps, stay.start_ps),
                    std::max(place.seen.end_ps, stay.end_ps)};
      if (std::exchange(place.visitor, stay.process) != stay.process) {
        place.first_visit_end_ps = INT64_MAX;
      }
      place.first_visit_end_ps = std::min(place.first_visit_end_ps, stay.end_ps);
      if (!is_long || long_stays_ == kMaxLongStays) {
        place.short_stays.Add(stay);
      } else if (have_ended) {
        place.long_stays.push_back(stay);
        with_long_stays_.insert(id);
        ++long_stays_;
      }
    }
  }

  // `slow` are stays of one place, the longest first, and `usual` are its others.
  static bool StandOut(std::span<const Stay> slow, const StayTotals& usual, const Place& handler) {
    double slow_ns = 0;
    for (const Stay& stay : slow) slow_ns += stay.work_ns;
    const Stay& middle = slow[slow.size() / 2];
    const auto count = static_cast<int64_t>(slow.size());
    const double other_ns = handler.work_ns - slow_ns;
    // With few samples, calls in a row merge into one visit. The time then has to show that most
    // calls are not slow.
    const bool are_few = 4 * count <= handler.visits.count() || 2 * other_ns >= slow_ns;
    if (handler.visits.count() < count + kMinBriefVisits || !are_few || other_ns <= 0 ||
        2 * handler.visits.PercentileNs(kBriefPercentile) > middle.work_ns) {
      return false;
    }
    const double period_ns = middle.work_ns / middle.samples;
    // How likely a usual stay is to go on for one more sample, by the place's share and by how long
    // its other stays are.
    const double by_share = (usual.work_ns + period_ns) / (other_ns + period_ns);
    const double by_length = usual.samples > 0 ? 1 - usual.count / usual.samples : 0;
    return (usual.count + 1) * std::pow(std::max(by_share, by_length), middle.samples - 1) <
           kMaxChance;
  }

  bool MayHandle(const Place& handler, const Place& place) const {
    if (handler.line != 0 || handler.visits.count() <= kMinBriefVisits) return false;
    // What the main thread calls for a while and then no more is part of setting up.
    if (!handler.is_on_other_thread && 2 * handler.seen.ps() < end_ps_ - handler.seen.start_ps) {
      return false;
    }
    // A loop of the job's own sleeps, or reads its input, when it has nothing to do.
    const bool is_inline = &places_[place.parent] == &handler && place.line != 0;
    return handler.is_dispatched || !is_inline ||
           place.long_stays[0].longest_row.activity != ThreadActivity::kBlocked;
  }

  bool IsWarmUpOrIdle(const Stay& stay, uint32_t handler) {
    // Each process's first request loads and compiles what the rest find ready.
    if (has_start_up_ && stay.start_ps < first_visit_ends_ps_[{handler, stay.process}]) return true;
    // Only what is handed its work is known not to sleep for want of any.
    if (traits_.Sleeps(stay.longest_row) && !places_[handler].is_dispatched) return true;
    return places_[place_of_[stay.longest_row.stack]].wait_depth >= places_[handler].depth;
  }

  std::optional<SlowCalls> Judge(uint32_t id) {
    Place& place = places_[id];
    if (place.long_stays.empty()) return std::nullopt;
    std::ranges::sort(place.long_stays, std::greater(), &Stay::work_ns);
    std::optional<SlowCalls> best;
    Owner best_owner = Owner::kPackage;
    for (uint32_t above = place.parent; above != 0; above = places_[above].parent) {
      const Place& handler = places_[above];
      const Owner owner = traits_.OwnerOf(handler.name);
      if (owner < best_owner || !MayHandle(handler, place)) continue;
      std::vector<Stay> slow = place.long_stays;
      std::erase_if(slow, [&](const Stay& stay) { return IsWarmUpOrIdle(stay, above); });
      StayTotals usual = place.short_stays;
      while (!slow.empty() && !StandOut(slow, usual, handler)) {
        const double too_short_ns = 2 * slow.back().work_ns;
        for (; !slow.empty() && slow.back().work_ns < too_short_ns; slow.pop_back()) {
          usual.Add(slow.back());
        }
      }
      if (slow.empty()) continue;
      best = Describe(slow, id, above);
      best_owner = owner;
    }
    return best;
  }

  SlowCalls Describe(const std::vector<Stay>& slow, uint32_t place, uint32_t handler) const {
    SlowCalls calls{.count = static_cast<int64_t>(slow.size()),
                    .handler_ns = places_[handler].work_ns,
                    .process = slow[0].process,
                    .longest = slow[0],
                    .longest_sample = slow[0].longest_row};
    for (const Stay& stay : slow) calls.slow_ns += stay.work_ns;
    Owner named = Owner::kRuntime;
    for (uint32_t at = place; at != places_[handler].parent; at = places_[at].parent) {
      const Place& one = places_[at];
      if (one.line == 0) calls.stack.push_back(profile_.names[one.name]);
      if (traits_.OwnerOf(one.name) <= named) continue;
      named = traits_.OwnerOf(one.name);
      calls.line = one.line;
    }
    std::reverse(calls.stack.begin(), calls.stack.end());
    return calls;
  }

  StackTraits& traits_;
  const Profile& profile_;
  std::vector<Place> places_ = std::vector<Place>(1);
  absl::flat_hash_map<std::tuple<uint32_t, NameId, int32_t>, uint32_t> children_;
  absl::flat_hash_map<StackId, uint32_t> place_of_;
  std::vector<std::pair<uint32_t, Stay>> open_;    // By depth, on the thread that is being read.
  absl::flat_hash_set<uint32_t> with_long_stays_;  // In the process that is being read.
  absl::flat_hash_map<std::pair<uint32_t, int>, int64_t>
      first_visit_ends_ps_;  // By place and process.
  MemoryBudget budget_;
  size_t long_stays_ = 0;
  bool has_start_up_ = false;
  int64_t end_ps_ = 0;
};

}  // namespace

std::optional<SlowCalls> FindSampledSlowCalls(StackTraits& traits, const Job& job) {
  StayFinder finder(traits);
  for (const int i : job.processes) {
    const ProcessProfile& process = traits.profile().processes[i];
    if (process.role != kLauncherRole && !process.is_summary) finder.AddProcess(i);
  }
  return finder.Finish();
}

}  // namespace planetrace::report::explain
