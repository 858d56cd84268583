#include "client/commands/deferred_stop.h"

#include <atomic>
#include <csignal>

#include "proto/base/pending_files.h"

namespace planetrace {
namespace {

constexpr int kDeferredSignals[] = {SIGINT, SIGTERM, SIGHUP};

int live_deferrals = 0;
struct sigaction actions_before_deferral[NSIG];
std::atomic<int> deferred_signal = 0;

void EndDeferral() {
  for (const int number : kDeferredSignals) {
    sigaction(number, &actions_before_deferral[number], nullptr);
  }
}

void NoteDeferredSignal(int number) {
  deferred_signal = number;
  EndDeferral();
}

}  // namespace

DeferredStop::DeferredStop() {
  if (live_deferrals++ != 0) return;
  // All are read before any is replaced, since the handler puts all of them back.
  for (const int number : kDeferredSignals) {
    sigaction(number, nullptr, &actions_before_deferral[number]);
  }
  for (const int number : kDeferredSignals) {
    struct sigaction action = actions_before_deferral[number];
    if (action.sa_handler == SIG_IGN) continue;
    action.sa_handler = NoteDeferredSignal;
    action.sa_flags = SA_RESTART;
    sigaction(number, &action, nullptr);
  }
}

DeferredStop::~DeferredStop() {
  if (--live_deferrals != 0) return;
  EndDeferral();
  if (const int number = deferred_signal.exchange(0)) raise(number);
  YieldToFatalSignal();
}

absl::Status DeferredStop::Check() {
  return deferred_signal == 0 ? absl::OkStatus() : absl::CancelledError("interrupted");
}

}  // namespace planetrace
