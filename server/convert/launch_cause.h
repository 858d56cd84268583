#pragma once

#include <deque>
#include <string>
#include <vector>

#include "server/convert/scope_history.h"

namespace planetrace {

// What a device event inherits from the moment of its launch. Scopes that `selection` does not
// cover are passed over, as if they had not been recorded.
class LaunchCause {
 public:
  LaunchCause(ScopeHistory& history, Selection selection)
      : history_(history), selection_(selection) {}

  // False if the history no longer reaches that far back. `nccl_kernel` is the kernel's name if
  // NCCL may have reported its collective, and otherwise empty.
  bool Find(uint32_t thread_id, int64_t time_ns, absl::string_view nccl_kernel = {});

  // `level N`, the scopes' metadata with the innermost winning, the step, and the collective.
  // Valid until the next Find.
  const std::vector<NamedStat>& stats() const { return stats_; }
  // The operator in XProf's form, or empty.
  const std::string& op() const { return op_; }
  // Whether the innermost scope is a whole compiled graph of PyTorch's, and so no operator.
  bool is_compiled_region() const { return is_compiled_region_; }
  bool has_collective() const;
  // Changes when those do.
  uint64_t version() const { return version_; }

 private:
  void Describe();
  void Inherit(const NamedStat& stat);
  void FindOp();
  bool FindXlaOp();
  bool LoadPart(int part, ScopeHistory::Context wanted);

  ScopeHistory& history_;
  const Selection selection_;
  ScopeHistory::Context contexts_[3] = {};  // Scopes, step, collective.
  ScopeHistory::Stack stacks_[3];
  bool is_known_[3] = {true, true, true};
  std::vector<NamedStat> stats_;
  std::string op_;
  bool is_compiled_region_ = false;
  std::deque<std::string> level_keys_;
  uint64_t version_ = 1;
};

}  // namespace planetrace
