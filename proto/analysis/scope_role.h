#pragma once

#include "proto/analysis/decoded_event.h"

namespace planetrace::analysis {

// What a scope or operator on a host thread means to the job's progress.
enum class ScopeRole : uint8_t {
  kPlain,
  kStep,
  kBackendCollective,   // Such as "gloo:all_reduce", which runs on a thread of the backend's.
  kNumberedCollective,  // It has a collective's sequence number.
  kNamedCollective,     // It is only named like one.
};

// A kernel's launch can carry the stats of the scopes around it, which are not its own. So it has
// no role, and is neither a loader's call nor a backward operator.
inline bool IsLaunch(const DecodedEvent& scope) { return scope.Has(kCorrelationField); }

// The scope must be no launch.
inline ScopeRole RoleOfScope(const DecodedEvent& scope, const NameTraits& traits) {
  if (scope.Has(kStepField) && scope.Has(kRootField)) return ScopeRole::kStep;
  if (traits.is_backend_collective) return ScopeRole::kBackendCollective;
  if (scope.Has(kCollectiveSequenceField)) return ScopeRole::kNumberedCollective;
  return traits.is_named_like_collective ? ScopeRole::kNamedCollective : ScopeRole::kPlain;
}

}  // namespace planetrace::analysis
