#include "client/discovery/port_forward.h"

#include <mutex>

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
constexpr absl::Duration kLastWordsWait = absl::Milliseconds(300);

// Limits how many kubectls start at once, or hundreds would all be too slow.
class StartingSlot {
 public:
  StartingSlot() {
    const absl::MutexLock lock(&mutex_, absl::Condition(
                                            +[](int* count) { return *count > 0; }, &free_));
    --free_;
  }
  ~StartingSlot() {
    const absl::MutexLock lock(&mutex_);
    ++free_;
  }

 private:
  static inline absl::Mutex mutex_{absl::kConstInit};
  static inline int free_ = 32;
};

std::string ForwardedAddress(const BackgroundCommand& kubectl) {
  for (const std::string& line : kubectl.LastLines()) {
    absl::string_view rest = line;
    if (absl::ConsumePrefix(&rest, kForwardingLine)) {
      return std::string(rest.substr(0, rest.find(' ')));
    }
  }
  return "";
}

std::string ComplaintsOf(const BackgroundCommand& kubectl) {
  std::vector<std::string> lines = kubectl.LastLines();
  std::erase_if(lines, [](const std::string& line) {
    return line.empty() || absl::StartsWith(line, kForwardingLine) ||
           absl::StartsWith(line, "Handling connection");
  });
  if (lines.size() > 2) lines.erase(lines.begin(), lines.end() - 2);
  return ValidUtf8(absl::StrJoin(lines, "; "));
}

class PortForward final : public Tunnel {
 public:
  explicit PortForward(PortForwardPlan plan) : plan_(std::move(plan)) {}

  absl::StatusOr<std::string> Open() override {
    const std::lock_guard lock(mutex_);
    // A kubectl that still runs is replaced too: its link may have died in silence.
    if (ClientNowNs() >= next_start_ns_) {
      address_ = Restart();
      next_start_ns_ = ClientNowNs() + kRestartPauseNs;
    }
    return address_;
  }

  absl::Status last_error() const override {
    const std::lock_guard lock(mutex_);
    if (current_ == nullptr) return address_.status();
    for (absl::Duration waited; waited < kLastWordsWait; waited += kKubectlPoll) {
      if (!current_->IsRunning()) break;
      absl::SleepFor(kKubectlPoll);
    }
    return current_->IsRunning() && ComplaintsOf(*current_).empty() ? absl::OkStatus()
                                                                    : Explain("ended");
  }

  // From kubectl on it is the API server's TLS.
  bool is_private() const override { return true; }

 private:
  absl::StatusOr<std::string> Restart() {
    // The last one stays for now: the call that failed may have been on the one before.
    previous_ = std::move(current_);
    std::vector<std::string> words = plan_.kubectl;
    words.insert(words.end(), {"port-forward", "--address=127.0.0.1", "pod/" + plan_.pod,
                               absl::StrCat(":", plan_.port)});
    const StartingSlot slot;
    ASSIGN_OR_RETURN(current_, BackgroundCommand::Start(words));
    const int64_t give_up_ns = ClientNowNs() + absl::ToInt64Nanoseconds(plan_.patience);
    for (; ClientNowNs() < give_up_ns; absl::SleepFor(kKubectlPoll)) {
      if (!current_->IsRunning()) return Explain("ended");
      if (std::string address = ForwardedAddress(*current_); !address.empty()) return address;
    }
    return Explain("did not start within " +
                   FormatNanoseconds(absl::ToDoubleNanoseconds(plan_.patience)));
  }

  absl::Status Explain(const std::string& if_silent) const {
    const std::string complaints = ComplaintsOf(*current_);
    if (complaints.empty()) return absl::UnavailableError("kubectl port-forward " + if_silent);
    if (absl::StrContains(complaints, "error occurred forwarding") &&
        absl::StrContains(complaints, "refused")) {
      return absl::UnavailableError(absl::StrCat(
          "no daemon listens on port ", plan_.port, " of the pod: see why with `",
          absl::StrJoin(plan_.kubectl, " "), " logs ", plan_.pod, " -c ", plan_.container, "`"));
    }
    return absl::UnavailableError("kubectl port-forward: " + complaints);
  }

  const PortForwardPlan plan_;
  mutable std::mutex mutex_;
  std::unique_ptr<BackgroundCommand> current_;
  std::unique_ptr<BackgroundCommand> previous_;
  absl::StatusOr<std::string> address_;
  int64_t next_start_ns_ = 0;
};

}  // namespace

std::shared_ptr<Tunnel> NewPortForward(PortForwardPlan plan) {
  return std::make_shared<PortForward>(std::move(plan));
}

}  // namespace planetrace
