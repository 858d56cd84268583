#include "client/import/samples/speedscope_import.h"

#include <algorithm>

#include "client/import/samples/sample_import.h"
#include "client/import/samples/speedscope_reader.h"
#include "proto/base/status.h"
#include "proto/base/text.h"
#include "proto/base/units.h"
#include "re2/re2.h"

namespace planetrace {
namespace {

// None for a unit that is no time. With "none", the weights are counts.
std::optional<double> NanosecondsOfUnit(const std::string& unit) {
  static constexpr std::pair<absl::string_view, double> kUnits[] = {
      {"seconds", 1e9},   {"milliseconds", 1e6},      {"microseconds", 1e3},
      {"nanoseconds", 1}, {"none", kAssumedSampleNs}, {"", kAssumedSampleNs}};
  for (const auto& [name, ns] : kUnits) {
    if (unit == name) return ns;
  }
  return std::nullopt;
}

// py-spy names a profile `Thread 42 "MainThread"`, with `Process 41 ` before it if it has several.
SampledThread ThreadOfProfile(const std::string& name, size_t index) {
  static const LazyRE2 kName = {
      R"re((?s)(?:Process (\d{1,9}) )?Thread (0x[[:xdigit:]]{1,15}|\d{1,18}) "(.*)")re",
      RE2::Latin1};
  SampledThread thread;
  std::string pid;
  if (!RE2::FullMatch(name, *kName, &pid, RE2::CRadix(&thread.tid), &thread.name)) {
    return {.tid = static_cast<int64_t>(index + 1), .name = name};
  }
  if (!pid.empty()) thread.pid = std::stoi(pid);
  return thread;
}

class SpeedscopeConverter {
 public:
  SpeedscopeConverter(const std::filesystem::path& path, SpeedscopeFile file)
      : path_(path), file_(std::move(file)), samples_(path) {
    known_frames_.reserve(file_.frames.size());
    for (const SpeedscopeFile::Frame& frame : file_.frames) {
      known_frames_.push_back(SampledFrame(frame.name, frame.file, frame.line));
    }
  }

  absl::StatusOr<std::vector<ImportedHost>> Convert() && {
    std::string refusal;
    for (size_t i = 0; i < file_.profiles.size(); ++i) {
      const SpeedscopeFile::Profile& profile = file_.profiles[i];
      const std::optional<double> unit_ns = NanosecondsOfUnit(profile.unit);
      if (profile.type == "evented") {
        refusal = " has a speedscope profile of calls, and only sampled ones are read";
      } else if (!unit_ns) {
        refusal = absl::StrCat(" has a speedscope profile in ",
                               ValidUtf8(profile.unit.substr(0, 32)), ", which is no time");
      } else {
        RETURN_IF_ERROR(AddProfile(profile, ThreadOfProfile(profile.name, i), *unit_ns));
      }
    }
    if (bad_samples_ > 0) {
      refusal = absl::StrCat(" has ", Plural(bad_samples_, "sample"),
                             " with no weight, or with a frame that it does not list");
    }
    if (samples_.empty()) {
      if (refusal.empty()) {
        refusal =
            " is a speedscope profile with no samples: py-spy needs --idle for threads that wait";
      }
      return absl::DataLossError(path_ + refusal);
    }
    if (!refusal.empty()) samples_.Lose(path_ + refusal);
    if (has_counts_) samples_.Note(kAssumedRateNote);
    return std::move(samples_).Finish();
  }

 private:
  absl::Status AddProfile(const SpeedscopeFile::Profile& profile, const SampledThread& thread,
                          double unit_ns) {
    const bool is_count = unit_ns == kAssumedSampleNs;
    has_counts_ = has_counts_ || is_count;
    const std::vector<uint32_t>& stacks = profile.stacks;
    size_t at = 0;
    for (const SpeedscopeFile::Weights& weights : profile.weights) {
      const size_t end = std::min<size_t>(stacks.size(), at + weights.count);
      const uint64_t each =
          is_count ? static_cast<uint64_t>(std::clamp(weights.each, 1.0, 1e9)) : 1;
      while (at < end) {
        const size_t first = at;
        while (at < end && stacks[at] == stacks[first]) ++at;
        SampledThread owner = thread;
        if (weights.each < 0 || !ReadStack(stacks[first], owner)) {
          bad_samples_ += at - first;
          continue;
        }
        RETURN_IF_ERROR(samples_.Add(owner, frames_, (at - first) * each,
                                     static_cast<double>(at - first) * weights.each * unit_ns));
      }
    }
    bad_samples_ += stacks.size() - at;
    return absl::OkStatus();
  }

  // False if a frame is unknown.
  bool ReadStack(uint32_t stack, SampledThread& thread) {
    frames_.clear();
    bool has_process = false;
    for (; stack != 0; stack = file_.nodes[stack - 1].caller) {
      const uint32_t index = file_.nodes[stack - 1].frame;
      if (index >= known_frames_.size()) return false;
      const SpeedscopeFile::Frame& frame = file_.frames[index];
      SampledThread named;
      if (frame.file.empty() && ReadProcessFrame(frame.name, named)) {
        // The frames further out are its parents'.
        if (std::exchange(has_process, true)) continue;
        thread.pid = named.pid;
        thread.command = std::move(named.command);
      } else if (frame.file.empty() && ReadThreadFrame(frame.name, named)) {
        if (thread.name.empty()) thread.name = std::move(named.name);
      } else {
        frames_.push_back(known_frames_[index]);
      }
    }
    std::reverse(frames_.begin(), frames_.end());
    return true;
  }

  const std::string path_;
  const SpeedscopeFile file_;
  SampleImport samples_;
  std::vector<StackFrame> known_frames_;
  std::vector<StackFrame> frames_;  // Of the stack that was read last.
  uint64_t bad_samples_ = 0;
  bool has_counts_ = false;
};

}  // namespace

absl::StatusOr<std::vector<ImportedHost>> ConvertSpeedscope(InputFile& input) {
  ASSIGN_OR_RETURN(SpeedscopeFile file, ReadSpeedscope(input));
  return SpeedscopeConverter(input.path(), std::move(file)).Convert();
}

}  // namespace planetrace
