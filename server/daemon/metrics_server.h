#pragma once

#include <functional>
#include <memory>

#include "absl/status/statusor.h"
#include "proto/base/address.h"
#include "server/capture/coordinator.h"

namespace planetrace {

// Answers GET /metrics in Prometheus's text format, on a thread of its own, until it is destroyed.
class MetricsServer {
 public:
  struct Scraper {
    Caller caller;
    bool sees_jobs = true;  // Else it gets only the totals, which name no job.
  };
  // Says who is asking, given their connection and the value of their Authorization header.
  using Identify = std::function<absl::StatusOr<Scraper>(int, absl::string_view)>;

  static absl::StatusOr<std::unique_ptr<MetricsServer>> Start(const Address& address,
                                                              const CoordinatorOptions& options,
                                                              Coordinator& coordinator,
                                                              Identify identify);
  virtual ~MetricsServer() = default;

  virtual Address address() const = 0;
};

}  // namespace planetrace
