// Finds and reaches pods with kubectl, so that every way of logging in to a cluster works.
// session.json records a pod as "k8s://NAMESPACE/POD:PORT@CONTEXT", the context being optional.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/discovery/target.h"

namespace planetrace {

struct PodQuery {
  std::vector<std::string> selectors;  // A pod must match one of them.
  std::string kube_namespace;          // Empty: the context's.
  std::string context;                 // Empty: the current one.
};

// One target for each pod. Where a pod cannot be captured, its tunnel says why.
absl::StatusOr<std::vector<Target>> FindPods(const PodQuery& query, int default_port,
                                             absl::Duration timeout);

// The targets for a session's addresses. Those that name no pod are dialled as they are.
absl::StatusOr<std::vector<Target>> TargetsAt(const std::vector<std::string>& addresses,
                                              absl::Duration timeout);

}  // namespace planetrace
