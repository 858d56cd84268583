#include "tracer/agent/control.h"

#include <algorithm>
#include <cstdio>

#include "tracer/agent/command_line.h"
#include "tracer/agent/connection.h"
#include "tracer/agent/events.h"
#include "tracer/agent/identity.h"
#include "tracer/agent/keeper.h"
#include "tracer/agent/lifecycle.h"
#include "tracer/agent/lineage.h"
#include "tracer/agent/names.h"
#include "tracer/agent/system.h"
#include "tracer/agent/tracers.h"

namespace planetrace::agent {
namespace {

using abi::Message;
using abi::MessageType;

// The job's threads cannot wake this one, since they share no descriptor with it. So it looks this
// often for a new rank to announce, or an order to end.
constexpr int kIdleWakeMs = 200;
constexpr int kCapturingWakeMs = 20;
// How long a process that starts in mid-capture waits to join it. A few milliseconds is usual.
constexpr int64_t kJoinPatienceMs = 1000;
constexpr int kRefusedRetryMs = 30'000;
constexpr int64_t kDaemonSilenceMs = 30'000;

struct Capture {
  Region* region = nullptr;
  uint64_t serial = 0;
  int level = 0;
  uint64_t heartbeat = 0;
  int64_t silent_wakes = 0;
};

Connection connection;
Capture capture;
uint32_t last_generation;
Watched<uint32_t> first_capture_is_settled;
std::atomic<int64_t> first_capture_deadline_ms;
std::atomic<bool> job_gave_up_waiting;
bool is_forked_child;

Message Introduction(MessageType type, uint64_t serial) {
  Message message(type, serial);
  AddIdentity(message);
  AddLineage(message);
  AddProgram(message);
  return message;
}

void SayHello(bool with_command_line) {
  const uint32_t version = IdentityVersion();
  Message hello = Introduction(MessageType::kHello, 0);
  if (with_command_line) {
    SendWithCommandLine(hello, connection);
  } else {
    connection.Send(hello);
  }
  MarkIdentitySent(version);
}

void Answer(MessageType type, const Message& request, const char* error = nullptr) {
  Message answer = Introduction(type, request.head().serial);
  if (error != nullptr) answer.Add(abi::field::kError, error);
  if (type == MessageType::kFindings) {
    Findings findings(answer);
    InspectTracers(findings);
  }
  connection.Send(answer);
}

enum class Ending { kAsOrdered, kBroken };

void StopCapture(Ending ending = Ending::kBroken) {
  if (capture.region == nullptr) return;
  SetCaptureLevel(0);
  StopTracers();
  WriteAllNames();
  // Nothing is missing now, even if the process exits before it can answer the daemon.
  if (ending == Ending::kAsOrdered) capture.region->header().exited = 1;
  CloseRegion(*capture.region);
  capture = {};
}

void PrepareCapture(const Message& request, int memfd) {
  constexpr uint32_t kGenerations = (1 << 24) - 1;
  StopCapture();
  if (memfd < 0) {
    return Answer(MessageType::kPrepared, request,
                  "it has no file descriptor to spare for the buffer: raise its `ulimit -n`");
  }
  last_generation = last_generation % kGenerations + 1;
  Region* region =
      Region::Map(memfd, last_generation, request.Number(abi::field::kPopulate, 1) != 0);
  const int error = errno;
  CloseOwnFile(memfd);
  if (region == nullptr) {
    char text[160];
    errno = error;
    snprintf(text, sizeof text, "it cannot map the buffer (%m): try a smaller --buffer-size");
    return Answer(MessageType::kPrepared, request, text);
  }
  capture = {region, request.head().serial, static_cast<int>(request.Number(abi::field::kLevel))};
  OpenRegion(*region);
  WriteAllNames();
  PrepareTracers(request, NowMs() + request.Number(abi::field::kTimeoutMs));
  Answer(MessageType::kPrepared, request);
}

// False if the daemon will not have this agent.
bool Obey(const Message& message, int fd, bool follows_latest_hello) {
  const MessageType type = message.head().type;
  const bool is_current = capture.region != nullptr && message.head().serial == capture.serial;
  if (type != MessageType::kPrepare && fd >= 0) CloseOwnFile(fd);
  if (type == MessageType::kPrepare) {
    PrepareCapture(message, fd);
  } else if (type == MessageType::kStart && is_current) {
    capture.region->header().started_ticks = Ticks();
    SetCaptureLevel(capture.level);
    StartTracers();
    capture.region->header().tracers_started = 1;
    if (first_capture_is_settled.Get() == 0 && job_gave_up_waiting) {
      ReportLoss(
          "it started in mid-capture and was slow to join, so its first events are missing: give "
          "the daemon more CPU");
    }
  } else if (type == MessageType::kStop) {
    if (is_current) StopCapture(Ending::kAsOrdered);
    Answer(MessageType::kStopped, message);
  } else if (type == MessageType::kInspect) {
    Answer(MessageType::kFindings, message);
  }
  // A kIdle that answers an earlier hello says nothing of the rank that the job is waiting with.
  if (type == MessageType::kIdle && !follows_latest_hello) return true;
  if (type != MessageType::kPrepare || capture.region == nullptr) first_capture_is_settled.Set(1);
  return type != MessageType::kRefuse;
}

// A frozen daemon must not leave tracers running for good. Wakes are counted rather than time, so
// that a job which was itself frozen does not blame the daemon.
void StopIfDaemonIsSilent() {
  if (capture.region == nullptr) return;
  const uint64_t heartbeat = capture.region->header().heartbeat;
  capture.silent_wakes = heartbeat == capture.heartbeat ? capture.silent_wakes + 1 : 0;
  capture.heartbeat = heartbeat;
  if (capture.silent_wakes * kCapturingWakeMs < kDaemonSilenceMs) return;
  ReportLoss("the daemon did not run for 30 s, so the process stopped recording: capture again");
  StopCapture();
}

// Returns how long to wait before the next connection.
int ServeDaemon() {
  SayHello(/*with_command_line=*/true);
  Message message;
  while (!AgentThreadsShouldEnd()) {
    int fd = -1;
    // A capture that has passed this process over may want it under its next rank or title.
    const bool is_watched = capture.region != nullptr || CaptureIsRunning();
    const int wake_ms = is_watched ? kCapturingWakeMs : kIdleWakeMs;
    const Connection::Outcome outcome = connection.Receive(message, fd, wake_ms);
    if (outcome == Connection::Outcome::kClosed) break;
    const bool has_new_title = CommandLineHasChanged(is_watched && capture.region == nullptr);
    const bool has_news = has_new_title || !IdentityWasSent();
    if (has_news) SayHello(has_new_title);
    if (outcome == Connection::Outcome::kNothing) {
      StopIfDaemonIsSilent();
      UnmapLingeringRegions();
    } else if (!Obey(message, fd, !has_news)) {
      return kRefusedRetryMs;
    }
  }
  return abi::kReconnectMs;
}

void RunControl() {
  // Many children only go on to exec or to enter a namespace, and need never meet the daemon.
  constexpr int kChildPauseMs = 50;
  ReadLineage();
  RememberFirstCommandLine();
  if (is_forked_child && first_capture_deadline_ms == 0) PauseControlThread(kChildPauseMs);
  while (!AgentThreadsShouldEnd()) {
    const int pause_ms = connection.Open() ? ServeDaemon() : abi::kReconnectMs;
    first_capture_is_settled.Set(1);
    if (AgentThreadsShouldEnd()) {
      ReportLoss(
          "it changed its namespaces, descriptors or capabilities, which the agent must step aside "
          "for; its later events are another process's, or missing if that could not connect");
      StopCapture(Ending::kAsOrdered);
    } else {
      ReportLoss("it lost its connection to the daemon, so its events end early");
      StopCapture();
    }
    connection.Close();
    UnmapLingeringRegions();
    PauseControlThread(pause_ms);
  }
}

}  // namespace

void StartControlThread(int64_t wait_ms) {
  constexpr int64_t kLongestWaitMs = 60'000;
  if (wait_ms <= 0 && CaptureIsRunning()) wait_ms = kJoinPatienceMs;
  first_capture_is_settled.Set(0);
  job_gave_up_waiting = false;
  first_capture_deadline_ms = wait_ms <= 0 ? 0 : NowMs() + std::min(wait_ms, kLongestWaitMs);
  if (!StartAgentThreads(RunControl)) first_capture_is_settled.Set(1);
}

bool ExpectCaptureOfNewRank() {
  const KeepErrno keep_errno;
  if (!TakeRankChange() || active.generation != 0 || IdentityWasSent() || !CaptureIsRunning()) {
    return false;
  }
  first_capture_is_settled.Set(0);
  job_gave_up_waiting = false;
  first_capture_deadline_ms = NowMs() + kJoinPatienceMs;
  return true;
}

void AwaitFirstCapture() {
  const int64_t deadline_ms = first_capture_deadline_ms;
  const auto is_settled = [](uint32_t settled) { return settled != 0; };
  if (deadline_ms != 0 && !first_capture_is_settled.WaitUntil(is_settled, deadline_ms)) {
    job_gave_up_waiting = true;
  }
}

void ResetControlAfterFork() {
  is_forked_child = true;
  connection = {};  // The socket was in the table of a thread that the child does not have.
  capture = {};
  first_capture_deadline_ms = 0;
  ResetLineageAfterFork();
}

}  // namespace planetrace::agent
