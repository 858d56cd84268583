// Says in which of a process's steps something began.
#pragma once

#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "proto/analysis/step.h"

namespace planetrace::tables {

class StepIndex {
 public:
  // Goes through the steps of one thread. It is fastest if times do not decrease.
  class Cursor {
   public:
    explicit Cursor(const std::vector<analysis::Step>& steps) : steps_(steps) {}

    // The number of the last step that began by then, unless that has ended.
    std::optional<int64_t> At(int64_t time_ps) {
      if (time_ps < valid_.start_ps || time_ps >= valid_.end_ps) Seek(time_ps);
      return number_;
    }

   private:
    void Seek(int64_t time_ps);

    const std::vector<analysis::Step>& steps_;
    analysis::Interval valid_;  // While `number_` is the answer.
    std::optional<int64_t> number_;
  };

  // `steps` are in the order of their starts.
  explicit StepIndex(std::vector<analysis::Step> steps = {});

  Cursor OfProcess() const { return Cursor(all_); }
  // Where several threads run steps at once, as a server's do, each goes by its own.
  Cursor OfThread(uint64_t thread) const;

 private:
  std::vector<analysis::Step> all_;
  absl::flat_hash_map<uint64_t, std::vector<analysis::Step>>
      by_thread_;  // Empty unless steps overlap.
};

}  // namespace planetrace::tables
