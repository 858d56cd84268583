// Lists the compilations of one process.
#pragma once

#include <array>
#include <optional>

#include "proto/scan/attribution.h"

namespace planetrace::report {

// Events must come in the order of their starts.
class CompilationList {
 public:
  CompilationList(Profile& profile, ProcessSigns& signs, const Interval& selected, size_t max_kept);

  // For a compilation that planetrace's agent recorded.
  void AddPause(const DecodedEvent& pause);

  // Other profilers show a compilation as scopes of well-known names. This test is for every scope,
  // so it only looks at the range of those names' ids.
  bool MayBeCompilation(const DecodedEvent& scope) const {
    return scope.name - first_name_ <= name_range_;
  }
  // `parent` is the scope around it. Returns whether it is part of a compilation.
  bool AddScope(const DecodedEvent& scope, NodeId parent);

  void Finish();

 private:
  // JAX's stages, in their order. torch.compile shows as the last alone.
  enum class Stage : uint8_t { kTracing, kLowering, kMakingCode };
  struct KnownScope {
    NameId name = kNoName;
    Compilation::Compiler compiler = Compilation::Compiler::kTorch;
    Stage stage = Stage::kMakingCode;
  };

  NameId JittedFunctionAround(NodeId scope);
  void Add(Compilation part, Stage stage, bool is_cut);

  Profile& profile_;
  ProcessSigns& signs_;
  const Interval selected_;
  const size_t max_kept_;
  std::array<KnownScope, 6> known_scopes_;
  NameId first_name_ = kNoName;
  NameId name_range_ = 0;
  std::optional<Compilation> open_;  // The latest, which a further stage may belong to.
  Stage open_stage_ = Stage::kTracing;
  bool open_is_cut_ = false;
};

}  // namespace planetrace::report
