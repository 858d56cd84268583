// Stores each name of an event once, and works out what the name says about its events.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/string_view.h"
#include "proto/analysis/kernel_kinds.h"

namespace planetrace::analysis {

using NameId = uint32_t;
inline constexpr NameId kNoName = 0;
inline constexpr NameId kOtherNames = 1;  // Stands for all that came after the table was full.

inline constexpr char kProfilerStepPrefix[] = "ProfilerStep#";
inline constexpr char kAllToAll[] = "all_to_all";

// What can be told about an event from its name alone.
struct NameTraits {
  NameId label = kNoName;          // The name as it is shown.
  NameId op_type = kNoName;        // It is set if the name has the form of a framework's operator.
  bool is_known = false;           // The other members have been worked out.
  bool is_imported_frame = false;  // TensorFlow and JAX write Python frames as "$file:line f".
  bool is_backend_collective = false;  // "gloo:all_reduce".
  bool is_named_like_collective = false;
  bool issues_collective = false;  // "c10d::allreduce_".
  bool loads_batch = false;        // "enumerate(DataLoader)#...", or TensorFlow's IteratorGetNext.
  bool is_loader_op = false;       // That op, which the step waits for on whichever thread it runs.
  bool launches_graph = false;     // "cudaGraphLaunch".
  bool is_point_to_point = false;  // Sends and receives, whose two ends need not meet.
  bool is_generic_kernel = false;  // NCCL's or RCCL's one kernel for every kind of collective.
  bool numbers_step = false;       // "step 12": see StepNumberIn.
  // The kind of collective whose kernels a scope of this name launches.
  NameId collective = kNoName;
  std::vector<NameId> path;  // For "a/b/c:Type" it is a, b and c. It is empty for other names.
};

// Its memory is bounded: once it is full, every new name becomes kOtherNames. It is not
// thread-safe.
class Names {
 public:
  Names();
  Names(const Names&) = delete;
  Names& operator=(const Names&) = delete;

  NameId Intern(absl::string_view text);
  const std::string& operator[](NameId id) const { return texts_[id]; }
  bool overflowed() const { return overflowed_; }

  // Adds the names of `other`, and returns their ids here. A label becomes the one that it would
  // have been, had its name come after all of these.
  std::vector<NameId> Merge(const Names& other);

  // The references stay valid.
  const NameTraits& TraitsOf(NameId id) {
    return traits_[id].is_known ? traits_[id] : Interpret(id);
  }
  // Names that differ only in what differs between ranks, such as an address, share one label.
  NameId LabelOf(NameId id) { return labels_[id] != kNoName ? labels_[id] : FindLabel(id); }
  // For the name of a kernel or a copy.
  DeviceWorkKind DeviceWorkKindOf(NameId id);
  // "fusion" for XLA's "fusion.12".
  NameId HloTypeOf(NameId hlo_op);
  // The parts of a name between slashes.
  const std::vector<NameId>& PartsOf(NameId id);

 private:
  static constexpr size_t kMaxNames = 200'000;
  static constexpr size_t kMaxBytes = 32 << 20;

  const NameTraits& Interpret(NameId id);
  NameId FindLabel(NameId id);
  std::vector<NameId> Split(absl::string_view path);

  std::deque<std::string> texts_;
  std::vector<NameTraits> traits_;  // Reserved in full, so that it never moves.
  std::vector<NameId> labels_;
  absl::flat_hash_map<absl::string_view, NameId> ids_;
  absl::flat_hash_map<std::string, NameId> labels_by_stable_name_;
  absl::flat_hash_map<NameId, DeviceWorkKind> device_work_kinds_;
  absl::flat_hash_map<NameId, NameId> hlo_types_;
  absl::flat_hash_map<NameId, std::vector<NameId>> parts_;
  size_t bytes_ = 0;
  bool overflowed_ = false;
};

// Whether a collective of this name is a send or a receive.
bool IsPointToPoint(const std::string& name);

// The 12 of "step 12", "train_step_12" or "Iteration#12". Empty for other names.
std::optional<int64_t> StepNumberIn(const std::string& name);

// A Python frame's name, taken apart. A C function has no file.
struct FrameName {
  std::string file;
  int line = 0;
  std::string function;
};
FrameName ParseFrameName(const std::string& name);

// "train.py:12 step" for "/home/me/job/train.py:12 step". Other names stay as they are.
std::string ShortFrameName(const std::string& name);

}  // namespace planetrace::analysis
