#pragma once

#include <deque>
#include <memory>

#include "server/capture/coordinator.h"
#include "tests/fleet/simulated_capture.h"

namespace planetrace::fleet {

// Stands in for all of a daemon that lies behind its gRPC service: agents, recordings and history.
class SimulatedHost final : public Coordinator {
 public:
  explicit SimulatedHost(HostContext context);

  const HostContext& context() const { return context_; }
  // Moves its captures on. Returns the longest time for which one of them has recorded.
  int64_t Advance();

  absl::StatusOr<v1::ListProcessesResponse> ListProcesses(
      const Caller& caller, const v1::ListProcessesRequest& request) override;
  absl::StatusOr<v1::PrepareResponse> Prepare(const Caller& caller,
                                              const v1::PrepareRequest& request,
                                              absl::FunctionRef<bool()> is_cancelled) override;
  absl::StatusOr<std::shared_ptr<Capture>> Find(const Caller& caller,
                                                const std::string& capture_id) override;
  absl::Status Release(const Caller& caller, const v1::ReleaseRequest& request) override;
  std::shared_ptr<Capture> FindAny(absl::FunctionRef<bool(const Capture&)> matches) override;

  void OnAgentEvent(const std::shared_ptr<Agent>& /*agent*/, Agent::Event /*event*/) override {}
  Totals totals() override { return {}; }
  void Shutdown() override {}

 private:
  absl::StatusOr<std::shared_ptr<SimulatedCapture>> FindOwn(const std::string& capture_id);
  std::vector<std::shared_ptr<SimulatedCapture>> Captures();

  const HostContext context_;
  const std::string daemon_id_;
  absl::Mutex mutex_;
  std::deque<std::shared_ptr<SimulatedCapture>> captures_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace planetrace::fleet
