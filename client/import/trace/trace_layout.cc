#include "client/import/trace/trace_layout.h"

#include <algorithm>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "client/import/rank_names.h"
#include "client/import/trace/torch_event.h"
#include "proto/base/contract.h"
#include "proto/base/text.h"
#include "proto/xplane/vocabulary.h"
#include "re2/re2.h"

namespace planetrace {
namespace {

constexpr char kAscendDeviceName[] = "Ascend Hardware";

// Text that the pids of one rank share in a merged trace. Empty if the pid has none.
std::string RankLabelOf(const TracePid& pid) {
  if (!pid.prefix.empty()) return pid.prefix;
  for (const std::string* text : {&pid.text, &pid.labels, &pid.name}) {
    if (const std::optional<int32_t> rank = RankInText(*text)) return absl::StrCat("rank ", *rank);
  }
  return "";
}

PlacedGroup PlaceGroup(const StagedTrace& trace, size_t index) {
  static const LazyRE2 kXlaDevice = {R"((/device:[A-Z_]+:(\d{1,6}))(?:$| \())"};
  static const LazyRE2 kDevice = {R"((?:^|\] )(?:GPU|XPU|HPU|NPU|MLU|MTIA) ?(\d{1,3})$)"};
  const EventGroup& group = trace.groups[index];
  const TracePid& pid = trace.pids[group.pid];
  const auto on_gpu = [&](int64_t id) {
    return PlacedGroup{index, absl::StrCat(kGpuPlanePrefix, id), id, true};
  };
  if (group.side == EventGroup::Side::kHost) return {index, kHostPlane};
  if (group.side != EventGroup::Side::kUnknown) return on_gpu(group.device);
  std::string plane;
  int64_t id = 0;
  if (RE2::PartialMatch(pid.name, *kXlaDevice, &plane, &id)) return {index, plane, id, true, true};
  if (absl::EndsWith(pid.name, kHostPlane)) return {index, kHostPlane, 0, false, true};
  if (pid.name == kAscendDeviceName) return on_gpu(0);
  for (const std::string* text : {&pid.labels, &pid.name, &pid.text}) {
    if (RE2::PartialMatch(*text, *kDevice, &id)) return on_gpu(id);
  }
  return {index, kHostPlane};
}

void GiveGroup(const PlacedGroup& placed, TraceWindow& window) {
  const EventGroup& group = window.trace->groups[placed.index];
  window.groups.push_back(placed);
  window.events += group.events;
  window.has_device = window.has_device || placed.is_on_device;
  window.is_from_xla = window.is_from_xla || placed.is_from_xla;
  window.time_ns.Add(group.time_ns);
  window.correlations.Add(group.correlations);
  window.sequence_numbers.Add(group.sequence_numbers);
  window.steps.Add(group.steps);
}

class TraceLayout {
 public:
  explicit TraceLayout(const std::shared_ptr<StagedTrace>& trace)
      : trace_(trace), uses_(trace->pids.size()) {
    for (size_t i = 0; i < trace->groups.size(); ++i) {
      const EventGroup& group = trace->groups[i];
      if (group.is_dropped) continue;
      const PlacedGroup& placed = placed_.emplace_back(PlaceGroup(*trace, i));
      PidUse& use = uses_[group.pid];
      if (use.events == 0) use.label = RankLabelOf(trace->pids[group.pid]);
      use.events += group.events;
      use.has_device = use.has_device || placed.is_on_device;
      if (placed.is_on_device) continue;
      use.is_from_xla = use.is_from_xla || placed.is_from_xla;
      use.operators += group.operators;
      use.calls += group.calls + (trace->pids[group.pid].number == 0 ? 0 : group.frames);
      use.spans += group.spans - std::min(group.spans, group.frames);
      use.correlations.Add(group.correlations);
    }
  }

  std::vector<TraceWindow> Find() && {
    ChooseProcesses();
    for (const PlacedGroup& placed : placed_) GiveGroup(placed, windows_[OwnerOf(placed)]);
    AssignRanks();
    for (TraceWindow& window : windows_) window.shares_trace = windows_.size() > 1;
    windows_[0].is_first_in_trace = true;
    return std::move(windows_);
  }

 private:
  struct PidUse {
    std::string label;
    uint64_t events = 0;
    // These count host events only.
    uint64_t operators = 0;
    uint64_t calls = 0;
    uint64_t spans = 0;
    IntegerRange correlations;
    bool has_device = false;
    bool is_from_xla = false;
    std::optional<size_t> window;  // The one whose main pid it is.
  };

  void AddProcess(int index) {
    const TracePid& pid = trace_->pids[index];
    PidUse& use = uses_[index];
    use.window = windows_.size();
    TraceWindow& window = windows_.emplace_back(TraceWindow{trace_, index});
    // XLA numbers its host 701, and a device's pid is no process's.
    if (use.is_from_xla || (use.has_device && use.operators + use.calls == 0)) return;
    const int64_t number = pid.number.value_or(0);
    window.pid = number > 0 && number <= INT32_MAX ? static_cast<int32_t>(number) : 0;
    window.command = pid.name.empty() && !pid.number ? ValidUtf8(pid.text) : pid.name;
  }

  void ChooseProcesses() {
    const auto is_certain = [](const PidUse& use) {
      return use.operators > 0 || use.is_from_xla || (use.calls > 0 && !use.has_device);
    };
    const bool has_certain = std::any_of(uses_.begin(), uses_.end(), is_certain);
    // Ascend's profiler files each layer of its software under a made-up pid.
    const bool has_layers = std::any_of(trace_->pids.begin(), trace_->pids.end(),
                                        [](auto& pid) { return pid.name == kAscendDeviceName; });
    for (int i = 0; i < std::ssize(uses_); ++i) {
      const std::optional<int64_t> number = trace_->pids[i].number;
      const bool is_likely = uses_[i].spans > 0 && !uses_[i].has_device && !has_layers &&
                             (has_certain ? number.value_or(0) > 0 : number.value_or(0) >= 0);
      if (is_certain(uses_[i]) || is_likely) AddProcess(i);
    }
    // A rank of which only the device was traced is a process too.
    std::set<std::string> labels;
    for (const TraceWindow& window : windows_) labels.insert(uses_[window.main_pid].label);
    for (int i = 0; i < std::ssize(uses_) && !labels.contains(""); ++i) {
      const PidUse& use = uses_[i];
      if (use.has_device && !use.label.empty() && labels.insert(use.label).second) AddProcess(i);
    }
    if (!windows_.empty()) return;
    AddProcess(static_cast<int>(std::max_element(uses_.begin(), uses_.end(),
                                                 [](const PidUse& a, const PidUse& b) {
                                                   return std::pair(a.calls, a.events) <
                                                          std::pair(b.calls, b.events);
                                                 }) -
                                uses_.begin()));
  }

  size_t OwnerOf(const PlacedGroup& placed) {
    const EventGroup& group = trace_->groups[placed.index];
    const PidUse& use = uses_[group.pid];
    if (windows_.size() == 1) return 0;
    // In a container, a process and a device can both have the pid 1.
    if (use.window && (!placed.is_on_device || use.operators + use.calls == 0)) return *use.window;
    std::vector<int> candidates;
    candidates.reserve(windows_.size());
    for (const TraceWindow& window : windows_) candidates.push_back(window.main_pid);
    const auto narrow = [&](absl::FunctionRef<bool(int)> fits) {
      if (std::any_of(candidates.begin(), candidates.end(), fits)) {
        std::erase_if(candidates, [&](int pid) { return !fits(pid); });
      }
    };
    narrow([&](int pid) { return uses_[pid].label == use.label; });
    narrow([&](int pid) { return uses_[pid].correlations.Overlaps(group.correlations); });
    if (trace_->is_concatenated) {
      narrow([&](int pid) { return pid == group.preceding_pid; });
      return *uses_[candidates[0]].window;
    }
    // The events were sorted by time. Ranks usually take their devices in the order of their pids.
    const auto by_number = [&](int a, int b) {
      return trace_->pids[a].number < trace_->pids[b].number;
    };
    std::sort(candidates.begin(), candidates.end(), by_number);
    size_t earlier_devices = 0;
    for (int pid = 0; pid < std::ssize(uses_) && placed.is_on_device; ++pid) {
      earlier_devices += uses_[pid].has_device && by_number(pid, group.pid) ? 1 : 0;
    }
    return *uses_[candidates[earlier_devices % candidates.size()]].window;
  }

  void AssignRanks() {
    if (windows_.size() == 1) {
      const std::optional<int32_t> rank = RankInText(uses_[windows_[0].main_pid].label);
      windows_[0].rank = trace_->rank != kNoRank ? trace_->rank : rank.value_or(kNoRank);
      return;
    }
    // Labels such as "TP01-PP00" hold no global rank, so they are numbered in their order.
    std::set<std::string> labels;
    for (const TraceWindow& window : windows_) labels.insert(uses_[window.main_pid].label);
    labels.erase("");
    const bool have_ranks = std::all_of(labels.begin(), labels.end(), RankInText);
    for (TraceWindow& window : windows_) {
      const std::string& label = uses_[window.main_pid].label;
      window.rank = label.empty() ? trace_->rank
                    : have_ranks  ? RankInText(label).value_or(kNoRank)
                                  : std::distance(labels.begin(), labels.find(label));
    }
    TellWorkersFromRanks();
  }

  // Of processes that share a rank, one that neither steps nor uses a device only helps the
  // busiest.
  void TellWorkersFromRanks() {
    const auto works = [](const TraceWindow& window) {
      return window.has_device || !window.steps.empty();
    };
    std::map<int32_t, const TraceWindow*> leaders;
    for (const TraceWindow& window : windows_) {
      const TraceWindow*& leader = leaders[window.rank];
      if (leader == nullptr ||
          (!works(*leader) && (works(window) || window.events > leader->events))) {
        leader = &window;
      }
    }
    for (TraceWindow& window : windows_) {
      if (window.rank == kNoRank || leaders[window.rank] == &window) continue;
      window.is_worker = !works(window);
      // A merged trace keeps the "distributedInfo" of only its first part.
      if (!window.is_worker && uses_[window.main_pid].label.empty()) window.rank = kNoRank;
    }
  }

  std::shared_ptr<StagedTrace> trace_;
  std::vector<PidUse> uses_;  // By pid.
  std::vector<PlacedGroup> placed_;
  std::vector<TraceWindow> windows_;
};

}  // namespace

void TakeRanksFromNames(std::vector<TraceWindow>& windows) {
  std::vector<std::filesystem::path> paths;
  paths.reserve(windows.size());
  for (const TraceWindow& window : windows) {
    paths.push_back(window.shares_trace ? "" : window.trace->path);
  }
  const std::vector<std::optional<int32_t>> ranks = RanksFromNames(paths);
  for (size_t i = 0; i < windows.size(); ++i) {
    if (!ranks[i] || windows[i].rank != kNoRank) continue;
    windows[i].rank = ranks[i].value_or(kNoRank);
    windows[i].has_rank_from_name = true;
  }
}

std::vector<TraceWindow> WindowOfEachPid(const std::shared_ptr<StagedTrace>& trace) {
  std::vector<TraceWindow> windows;
  windows.reserve(trace->pids.size());
  for (const TracePid& pid : trace->pids) {
    windows.push_back({.trace = trace,
                       .main_pid = static_cast<int>(windows.size()),
                       .pid = static_cast<int32_t>(pid.number.value_or(0)),
                       .command = pid.name});
  }
  for (size_t i = 0; i < trace->groups.size(); ++i) {
    const EventGroup& group = trace->groups[i];
    if (!group.is_dropped) GiveGroup(PlaceGroup(*trace, i), windows[group.pid]);
  }
  std::erase_if(windows, [](const TraceWindow& window) { return window.groups.empty(); });
  if (!windows.empty()) windows[0].is_first_in_trace = true;
  return windows;
}

std::vector<TraceWindow> FindTraceProcesses(const std::shared_ptr<StagedTrace>& trace) {
  return TraceLayout(trace).Find();
}

}  // namespace planetrace
