#include "client/commands/progress_view.h"

#include <algorithm>
#include <atomic>
#include <csignal>

#include "absl/strings/str_format.h"
#include "client/commands/deferred_stop.h"
#include "client/commands/progress_line.h"
#include "client/commands/terminal.h"
#include "client/session/fold_hosts.h"
#include "client/session/fold_lines.h"
#include "proto/base/contract.h"
#include "proto/base/text.h"
#include "proto/base/units.h"
#include "proto/clock/client_clock.h"

namespace planetrace {
namespace {

using CapturePhase = CaptureObserver::Phase;

constexpr int64_t kDrawPeriodNs = 100'000'000;
// In a log, so that hosts which fail together share a line.
constexpr int64_t kLogPeriodOfManyNs = 1'000'000'000;
constexpr size_t kMaxHostLines = 12;
constexpr int kStopSignals[] = {SIGINT, SIGTERM, SIGHUP};

std::atomic<int> stop_signals_caught = 0;

void CountStopSignal(int /*signal*/) { ++stop_signals_caught; }

std::string Headline(const CaptureObserver::State& state, const HostProgress& total) {
  if (state.phase == CapturePhase::kWaiting) return "Waiting";
  if (state.phase == CapturePhase::kPreparing) return "Preparing";
  if (state.phase == CapturePhase::kDownloading) {
    if (total.bytes_waiting == 0) return "Waiting for the hosts to finish";
    return "Downloading: " + FormatBytes(total.bytes_waiting) + " to go";
  }
  if (state.steps_wanted != 0) {
    return absl::StrCat(state.steps_so_far, " of ", Plural(state.steps_wanted, "step"));
  }
  constexpr int kBarWidth = 30;
  const int64_t start_ns = std::max(state.window.start_ns, state.history_until_ns);
  if (start_ns == state.window.stop_ns) return "Reading the history";
  const double done = static_cast<double>(ClientNowNs() - start_ns) / 1e9;
  const double all = static_cast<double>(state.window.stop_ns - start_ns) / 1e9;
  const int filled = std::clamp(static_cast<int>(kBarWidth * done / all), 0, kBarWidth);
  return absl::StrFormat("[%-*s] %.1f of %.1f s", kBarWidth, std::string(filled, '#'), done, all);
}

std::string HostLine(const HostProgress& host) {
  if (!host.error.empty()) return absl::StrFormat("  %-20s %s", host.name, host.error);
  return absl::StrFormat("  %-20s %13s %18s %10s%s%s", host.name,
                         Plural(host.processes, "process", "processes"),
                         Plural(host.events, "event"), FormatBytes(host.bytes),
                         host.dropped > 0 ? "  " + FormatCount(host.dropped) + " dropped" : "",
                         host.is_done ? "  done" : "");
}

HostProgress TotalOf(const std::vector<HostProgress>& hosts) {
  HostProgress total;
  for (const HostProgress& host : hosts) {
    total.processes += host.processes;
    total.events += host.events;
    total.dropped += host.dropped;
    total.bytes += host.bytes;
    total.bytes_waiting += host.bytes_waiting;
  }
  return total;
}

bool HasAnswered(const HostProgress& host) { return host.processes > 0 || host.is_done; }

// A line for each error, and one each for the hosts that have not answered, are busy, or are done.
std::vector<std::string> FoldedHostLines(const std::vector<HostProgress>& hosts) {
  std::vector<std::string> errors;
  std::map<std::pair<bool, bool>, std::vector<HostProgress>> by_state;
  for (const HostProgress& host : hosts) {
    if (host.error.empty()) {
      by_state[{HasAnswered(host), host.is_done}].push_back(host);
    } else {
      errors.push_back(absl::StrCat(host.name, ": ", host.error));
    }
  }
  std::vector<std::string> lines;
  for (const auto& [state, alike] : by_state) {
    std::vector<std::string> names;
    for (const HostProgress& host : alike) names.push_back(host.name);
    HostProgress total = TotalOf(alike);
    total.is_done = state.second;
    total.name = Plural(alike.size(), "host");
    // The names come last, since a line is cut to the terminal's width.
    lines.push_back(absl::StrCat(HostLine(total), "  ", BriefHosts(std::move(names))));
  }
  for (const std::string& error : FoldLines(errors)) {
    if (lines.size() < kMaxHostLines) lines.push_back("  " + error);
  }
  return lines;
}

}  // namespace

ProgressView::ProgressView(int64_t not_before_ns, bool is_kept)
    : not_before_ns_(not_before_ns), is_kept_(is_kept), is_live_(IsTerminalLive()) {
  for (const int number : kStopSignals) {
    struct sigaction action {};
    sigaction(number, nullptr, &action);
    if (number == SIGHUP && action.sa_handler == SIG_IGN) continue;  // Under nohup.
    earlier_actions_[number] = action;
    action.sa_handler = CountStopSignal;
    action.sa_flags = SA_RESTART;
    sigaction(number, &action, nullptr);
  }
  SurviveSignal(SIGPIPE);  // Losing the terminal must not lose the capture.
  ShowProgress(false);
}

ProgressView::~ProgressView() {
  Erase();
  ShowProgress(true);
  for (const auto& [number, action] : earlier_actions_) sigaction(number, &action, nullptr);
}

CaptureObserver::Action ProgressView::OnTick(const State& state) {
  if (announced_.insert(state.phase).second) Announce(state);
  const int caught = stop_signals_caught;
  if (std::exchange(signals_seen_, caught) == 0 && caught == 1 && state.window.start_ns != 0) {
    Say(is_kept_
            ? "Stopping, and keeping what was captured. Ctrl-C again leaves the rest to `fetch`."
            : "Stopping, to judge what was seen. Ctrl-C again gives up.");
  }
  if (ClientNowNs() >= next_draw_ns_ && !IsStderrBehind()) Draw(state);
  if (caught == 0) return Action::kContinue;
  return caught == 1 ? Action::kStop : Action::kAbandon;
}

void ProgressView::Announce(const State& state) {
  if (state.phase == Phase::kWaiting) {
    Say(absl::FormatTime("Waiting until %Y-%m-%d %H:%M:%S %Z", absl::FromUnixNanos(not_before_ns_),
                         absl::LocalTimeZone()));
  }
  if (state.phase != Phase::kRecording) return;
  std::vector<HostProgress> hosts = state.hosts();
  const size_t missing =
      std::erase_if(hosts, [](const HostProgress& host) { return !host.error.empty(); });
  if (missing > 0) Say(Plural(missing, "host") + " did not start; the summary will say why.");
  if (not_before_ns_ != 0 && state.window.start_ns > not_before_ns_) {
    Say(absl::StrCat("The window opened ",
                     FormatNanoseconds(state.window.start_ns - not_before_ns_),
                     " later than asked, since the hosts were not ready."));
  }
  const int64_t start_ns = std::max(state.window.start_ns, state.history_until_ns);
  if (start_ns == state.window.stop_ns) return;
  const uint64_t processes = TotalOf(hosts).processes;
  const std::string whole = FormatNanoseconds(state.window.stop_ns - start_ns);
  const std::string steps = Plural(state.steps_wanted, "step");
  const std::string length =
      state.least_ns != 0
          ? absl::StrCat(FormatNanoseconds(state.least_ns), ", or up to ", whole, " to see ", steps)
      : state.steps_wanted != 0 ? steps
                                : whole;
  Say(absl::StrCat("Recording ", Plural(processes, "process", "processes"), " on ",
                   Plural(hosts.size(), "host"), " for ", length, "; Ctrl-C stops early"));
  if (processes == 0) Say("A job that starts now under `planetrace run` will join the capture.");
}

void ProgressView::ReportNewErrors(const std::vector<HostProgress>& hosts) {
  std::vector<std::string> lines;
  for (const HostProgress& host : hosts) {
    // The error of a host that has ended is left to the summary.
    if (host.error.empty() || host.is_done || !reported_hosts_.insert(host.name).second) continue;
    lines.push_back(absl::StrCat(host.name, ": ", host.error, "; trying again"));
  }
  PrintFolded(lines);
}

void ProgressView::Draw(const State& state) {
  const std::vector<HostProgress> hosts = state.hosts();
  const bool are_many = hosts.size() > kMaxHostLines;
  next_draw_ns_ = ClientNowNs() + (are_many && !is_live_ ? kLogPeriodOfManyNs : kDrawPeriodNs);
  if (!is_live_) return ReportNewErrors(hosts);
  std::vector<std::string> lines;
  if (are_many) {
    lines = FoldedHostLines(hosts);
  } else {
    std::ranges::transform(hosts, std::back_inserter(lines), HostLine);
  }
  std::string text = FitToTerminal(Headline(state, TotalOf(hosts))) + "\n";
  for (const std::string& line : lines) text += FitToTerminal(line) + "\n";
  Erase();
  WriteStderr(text);
  lines_drawn_ = static_cast<int>(lines.size()) + 1;
}

void ProgressView::Say(const std::string& line) {
  Erase();
  PrintDiagnostic(line);
}

void ProgressView::Erase() {
  if (lines_drawn_ > 0)
    WriteStderr(absl::StrFormat("\r\033[%dA\033[J", std::exchange(lines_drawn_, 0)));
}

CaptureObserver::Action BriefProgress::OnTick(const State& state) {
  if (!DeferredStop::Check().ok()) return Action::kAbandon;
  if (!is_live_ || ClientNowNs() < next_count_ns_) return Action::kContinue;
  next_count_ns_ = ClientNowNs() + kDrawPeriodNs;
  const std::vector<HostProgress> hosts = state.hosts();
  const bool has_begun = state.phase > Phase::kPreparing;
  if (std::exchange(has_begun_, has_begun) != has_begun || !progress_) {
    progress_.emplace(has_begun ? activity_ : "Preparing", hosts.size(), "host");
  }
  progress_->AdvanceTo(std::ranges::count_if(hosts, [&](const HostProgress& host) {
    return has_begun ? host.is_done : HasAnswered(host);
  }));
  return Action::kContinue;
}

}  // namespace planetrace
