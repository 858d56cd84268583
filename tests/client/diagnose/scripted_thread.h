// Samples a thread whose every moment is known, as the agent would.
#pragma once

#include <random>

#include "tests/client/made_job.h"

namespace planetrace::report {

class ScriptedThread {
 public:
  void Do(int64_t us, const std::string& stack, const Sample& sample = {}) {
    if (us > 0) acts_.push_back({now_us_ += us, stack, sample});
  }
  int64_t now_us() const { return now_us_; }

  // Each sample stands for the time since the one before. The interval is 3 to 8% off the period,
  // and changes every 2 s.
  void SampleInto(MadeJob& job, int64_t period_us, std::mt19937& random,
                  int line = MadeJob::kMainThread, const std::string& name = "") const {
    const Act* open = nullptr;
    int64_t from_us = 0;
    int64_t until_us = 0;
    int64_t interval_us = 0;
    int64_t change_us = 0;
    const auto close = [&] {
      if (open) job.AddSamples(from_us, until_us - from_us, open->stack, open->sample, line, name);
      from_us = until_us;
    };
    for (auto act = acts_.begin();;) {
      if (until_us >= change_us) {
        const int64_t off_us = period_us * (30 + static_cast<int64_t>(random() % 51)) / 1000;
        interval_us = random() % 2 == 0 ? period_us + off_us : period_us - off_us;
        change_us = until_us + 2'000'000;
      }
      const int64_t at_us = until_us + interval_us;
      while (act != acts_.end() && act->end_us < at_us) ++act;
      if (act == acts_.end()) return close();
      if (!open || open->stack != act->stack || open->sample != act->sample) close();
      open = &*act;
      until_us = at_us;
    }
  }

 private:
  struct Act {
    int64_t end_us;
    std::string stack;
    Sample sample;
  };
  std::vector<Act> acts_;
  int64_t now_us_ = 0;
};

// A made job's rows have a sample for each millisecond. This gives them their true period.
inline std::unique_ptr<Profile> ScanSampledAt(MadeJob& job, int64_t period_us) {
  std::unique_ptr<Profile> profile = *job.TryScan();
  for (ProcessProfile& process : profile->processes) {
    for (ThreadTimeline& thread : process.threads) {
      for (SampleRow& row : thread.rows) row.period_ns = static_cast<float>(period_us * 1000);
    }
  }
  return profile;
}

inline constexpr Sample kWithoutCore = {.activity = ThreadActivity::kWaitingForCore};
inline constexpr int64_t kCapturePeriodUs = 10'000;
inline constexpr int64_t kHistoryPeriodUs = 100'000;

}  // namespace planetrace::report
