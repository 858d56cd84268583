#include "client/discovery/port_forward.h"

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "client/discovery/subprocess.h"
#include "proto/base/status.h"
#include "proto/base/text.h"
#include "proto/base/units.h"
#include "proto/clock/client_clock.h"

namespace planetrace {
namespace {

constexpr char kForwardingLine[] = "Forwarding from ";
constexpr int64_t kRestartPauseNs = 1'000'000'000;  // Each start is a request to the API server.
constexpr absl::Duration kKubectlPoll = absl::Milliseconds(10);
// kubectl closes a connection first and says why afterwards.
constexpr absl::Duration kErrorOutputWait = absl::Milliseconds(300);

std::string ForwardedAddress(const BackgroundCommand& kubectl) {
  for (const std::string& line : kubectl.LastLines()) {
    absl::string_view rest = line;
    if (absl::ConsumePrefix(&rest, kForwardingLine)) {
      return std::string(rest.substr(0, rest.find(' ')));
    }
  }
  return "";
}

std::string LastErrorsOf(const BackgroundCommand& kubectl) {
  std::vector<std::string> lines = kubectl.LastLines();
  std::erase_if(lines, [](const std::string& line) {
    return line.empty() || absl::StartsWith(line, kForwardingLine) ||
           absl::StartsWith(line, "Handling connection");
  });
  if (lines.size() > 2) lines.erase(lines.begin(), lines.end() - 2);
  return ValidUtf8(absl::StrJoin(lines, "; "));
}

// kubectl exits with 1 whatever went wrong, and the error from inside the pod reaches it as plain
// text. So its output is the only sign that nothing listens there. If the wording changes, the user
// sees kubectl's own message in place of ours.
bool PodRefusedConnection(const std::string& errors) {
  return absl::StrContains(errors, "error occurred forwarding") &&
         absl::StrContains(errors, "refused");
}

class PortForward final : public Tunnel {
 public:
  explicit PortForward(PortForwardPlan plan) : plan_(std::move(plan)) {}

  absl::StatusOr<std::string> Open() override {
    const absl::MutexLock lock(&mutex_);
    // A kubectl that still runs is replaced too: its link may have died in silence.
    if (ClientNowNs() >= next_start_ns_) {
      address_ = Restart();
      next_start_ns_ = ClientNowNs() + kRestartPauseNs;
    }
    return address_;
  }

  absl::Status last_error() const override {
    const absl::MutexLock lock(&mutex_);
    if (current_ == nullptr) return address_.status();
    for (absl::Duration waited; waited < kErrorOutputWait; waited += kKubectlPoll) {
      if (!current_->IsRunning()) break;
      absl::SleepFor(kKubectlPoll);
    }
    return current_->IsRunning() && LastErrorsOf(*current_).empty() ? absl::OkStatus()
                                                                    : Explain("ended");
  }

  // The way is loopback up to kubectl, and the API server's TLS from there.
  bool is_private() const override { return true; }

 private:
  absl::StatusOr<std::string> Restart() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    // The current kubectl is kept until the next restart. The call that failed may have gone
    // through an older one, and other calls may still be running on this one.
    previous_ = std::move(current_);
    std::vector<std::string> words = plan_.kubectl;
    words.insert(words.end(), {"port-forward", "--address=127.0.0.1", "pod/" + plan_.pod,
                               absl::StrCat(":", plan_.port)});
    ASSIGN_OR_RETURN(current_, BackgroundCommand::Start(words));
    const int64_t deadline_ns = ClientNowNs() + absl::ToInt64Nanoseconds(plan_.timeout);
    for (; ClientNowNs() < deadline_ns; absl::SleepFor(kKubectlPoll)) {
      if (!current_->IsRunning()) return Explain("ended");
      if (std::string address = ForwardedAddress(*current_); !address.empty()) return address;
    }
    return Explain("did not start within " +
                   FormatNanoseconds(absl::ToDoubleNanoseconds(plan_.timeout)));
  }

  absl::Status Explain(const std::string& if_silent) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const std::string errors = LastErrorsOf(*current_);
    if (errors.empty()) return absl::UnavailableError("kubectl port-forward " + if_silent);
    if (PodRefusedConnection(errors)) return NoDaemonInPodError(plan_);
    return absl::UnavailableError("kubectl port-forward: " + errors);
  }

  const PortForwardPlan plan_;
  mutable absl::Mutex mutex_;
  std::unique_ptr<BackgroundCommand> current_ ABSL_GUARDED_BY(mutex_);
  std::unique_ptr<BackgroundCommand> previous_ ABSL_GUARDED_BY(mutex_);
  absl::StatusOr<std::string> address_ ABSL_GUARDED_BY(mutex_);
  int64_t next_start_ns_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace

absl::Status NoDaemonInPodError(const PortForwardPlan& plan) {
  return absl::UnavailableError(absl::StrCat(
      "no daemon listens on port ", plan.port, " of the pod: see why with `",
      absl::StrJoin(plan.kubectl, " "), " logs ", plan.pod, " -c ", plan.container, "`"));
}

std::shared_ptr<Tunnel> NewPortForward(PortForwardPlan plan) {
  return std::make_shared<PortForward>(std::move(plan));
}

}  // namespace planetrace
