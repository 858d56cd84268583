// planetraced on a machine whose clock is wrong by $SKEW_OFFSET_NS, gains $SKEW_DRIFT_PPB, and is
// set an hour forward by each SIGUSR1.

#include <atomic>
#include <csignal>
#include <cstdlib>

#include "proto/base/contract.h"
#include "server/daemon/daemon.h"

namespace planetrace {
namespace {

std::atomic<int64_t> steps_ns = 0;

int64_t SkewSetting(const char* name) { return std::atoll(Environment(name).c_str()); }

class SkewedClock final : public MachineClock {
 public:
  int64_t WallNs() const override {
    return MachineClock::WallNs() + GainNs(MachineClock::SteadyNs()) + offset_ns_ + steps_ns;
  }
  int64_t SteadyNs() const override {
    const int64_t now_ns = MachineClock::SteadyNs();
    return now_ns + GainNs(now_ns);
  }

 private:
  int64_t GainNs(int64_t steady_ns) const {
    return static_cast<int64_t>(drift_ * static_cast<double>(steady_ns - born_ns_));
  }

  const int64_t born_ns_ = MachineClock::SteadyNs();
  const int64_t offset_ns_ = SkewSetting("SKEW_OFFSET_NS");
  const double drift_ = static_cast<double>(SkewSetting("SKEW_DRIFT_PPB")) * 1e-9;
};

}  // namespace
}  // namespace planetrace

int main(int argc, char** argv) {
  signal(SIGUSR1, [](int) { planetrace::steps_ns += 3'600'000'000'000; });
  return planetrace::RunDaemon(argc, argv, planetrace::SkewedClock());
}
