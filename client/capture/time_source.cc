#include "client/capture/time_source.h"

#include "absl/time/clock.h"
#include "proto/clock/client_clock.h"

namespace planetrace {
namespace {

class RealTime final : public TimeSource {
 public:
  int64_t NowNs() const override { return ClientNowNs(); }
  void SleepFor(absl::Duration duration) override { absl::SleepFor(duration); }

  void Await(absl::Mutex& mutex, absl::CondVar& changed, absl::FunctionRef<bool()> is_done,
             int64_t deadline_ns) override {
    while (!is_done() && NowNs() < deadline_ns) {
      changed.WaitWithTimeout(&mutex, absl::Nanoseconds(deadline_ns - NowNs()));
    }
  }

  std::thread StartThread(std::function<void()> body) override {
    return std::thread(std::move(body));
  }
  void Join(std::thread& thread) override { thread.join(); }
};

}  // namespace

TimeSource& TimeSource::Real() {
  static RealTime time;
  return time;
}

}  // namespace planetrace
