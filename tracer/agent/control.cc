#include "tracer/agent/control.h"

#include "tracer/abi/stack_records.h"
#include "tracer/agent/captures.h"
#include "tracer/agent/command_line.h"
#include "tracer/agent/connection.h"
#include "tracer/agent/exit_page.h"
#include "tracer/agent/identity.h"
#include "tracer/agent/io_totals.h"
#include "tracer/agent/join_wait.h"
#include "tracer/agent/keeper.h"
#include "tracer/agent/lineage.h"
#include "tracer/agent/system.h"
#include "tracer/agent/tracers.h"
#include "tracer/python/fatal_exception.h"

namespace planetrace::agent {
namespace {

using abi::Message;
using abi::MessageType;

// This thread sleeps on its socket. No other thread can wake it from that, since none shares a
// descriptor with it. So it wakes by itself, to look for a new rank or title to announce, a name
// table to rotate, or an order to end. How often depends on who may be waiting for it.
constexpr int kIdleWakeMs = 200;
constexpr int kRecordingWakeMs = 100;  // Less than an exiting job waits for its rank to be sent.
constexpr int kAlertWakeMs = 20;
// A process that has just announced something is likely to announce more.
constexpr int64_t kAlertAfterHelloMs = 2000;
// While a capture waits for a tracer, the thread sleeps on the tracers instead, and looks at its
// socket this often.
constexpr int kBusyWakeMs = 2;

constexpr int kRefusedRetryMs = 30'000;
constexpr int64_t kDaemonSilenceMs = 30'000;

Connection connection;
bool is_forked_child;

// Every message says who the process is, since it may learn its rank at any time.
Message NewMessage(MessageType type, uint64_t serial) {
  Message message(type, serial);
  AddIdentity(message);
  AddLineage(message);
  AddProgram(message);
  return message;
}

void SendAnswer(MessageType type, uint64_t serial, const char* error) {
  Message answer = NewMessage(type, serial);
  if (error != nullptr) answer.Add(abi::field::kError, error);
  connection.Send(answer);
}

void SendFindings(uint64_t serial) {
  Message answer = NewMessage(MessageType::kFindings, serial);
  Findings findings(answer);
  InspectTracers(findings);
  connection.Send(answer);
}

// `seen` is an earlier value of finished_tracer_steps.
void AwaitTracerStep(uint32_t seen) {
  finished_tracer_steps.WaitUntil([seen](uint32_t now) { return now != seen; },
                                  NowMs() + kBusyWakeMs);
}

// Returns once the buffer has gone, which takes abi::kTracerStopPatienceMs at most.
void EndAllCaptures(Captures& captures, const char* loss, Captures::Ending ending) {
  captures.Abandon(loss, ending, NowMs());
  while (true) {
    const uint32_t steps = finished_tracer_steps.Get();
    if (!captures.Advance(NowMs())) return;
    AwaitTracerStep(steps);
  }
}

// One connection to the daemon, from the first hello until it ends.
class Conversation {
 public:
  explicit Conversation(Captures& captures) : captures_(captures) {}

  // Returns how long to wait before the next connection.
  int Run() {
    SayHello(/*with_command_line=*/true);
    Message message;
    while (!AgentThreadsShouldEnd()) {
      int fd = -1;
      const Connection::Outcome outcome = WorkAndReceive(message, fd);
      if (outcome == Connection::Outcome::kClosed) break;
      if (outcome == Connection::Outcome::kMessage) {
        if (message.head().type == MessageType::kRefuse) return kRefusedRetryMs;
        Obey(message, fd);
        if (fd >= 0) CloseOwnFile(fd);
      }
      const bool has_new_title = CommandLineHasChanged(/*is_urgent=*/is_passed_over_);
      if (has_new_title || !IdentityWasSent()) SayHello(has_new_title);
    }
    return abi::kReconnectMs;
  }

 private:
  void SayHello(bool with_command_line) {
    hello_version_ = IdentityVersion();
    hello_ms_ = NowMs();
    // A daemon that cannot start another capture here has nothing to answer.
    hello_is_answered_ = !captures_.HasRoomForAnother();
    Message hello = NewMessage(MessageType::kHello, ++hello_serial_);
    hello.Add(abi::field::kAccounts, abi::kMaxAccounts);
    hello.Add(abi::field::kHasSampler, 1);
    hello.Add(abi::field::kWantsExitPage, 1);
    hello.Add(abi::field::kOffersIo, CanReadIoTotals());
    if (with_command_line) {
      SendWithCommandLine(hello, connection);
    } else {
      connection.Send(hello);
    }
    MarkIdentitySent(hello_version_);
  }

  // Moves the captures on, and then sleeps unless a message is waiting.
  Connection::Outcome WorkAndReceive(Message& message, int& fd) {
    const uint32_t steps = finished_tracer_steps.Get();
    const bool is_busy = captures_.Advance(NowMs());
    Connection::Outcome outcome = connection.Receive(message, fd, /*timeout_ms=*/0);
    if (outcome != Connection::Outcome::kNothing) return outcome;

    if (hello_is_answered_ && !captures_.AnyIsPreparingOrStarting()) EndJoinWait(hello_version_);
    if (is_busy) {
      AwaitTracerStep(steps);
      return outcome;
    }
    // A capture that has passed this process over may want it under its next rank or title.
    is_passed_over_ = captures_.region() == nullptr && CaptureIsRunning();
    if (daemon_wants_io_ && captures_.region() != nullptr) PublishIoTotals();
    const int sleep_ms = SleepMs();
    outcome = connection.Receive(message, fd, sleep_ms);
    if (outcome == Connection::Outcome::kNothing) {
      StopIfDaemonIsSilent(sleep_ms);
      UnmapLingeringRegions();
      PollForUncaughtException();
    }
    return outcome;
  }

  int SleepMs() const {
    if (captures_.region() == nullptr) return is_passed_over_ ? kAlertWakeMs : kIdleWakeMs;
    return NowMs() - hello_ms_ < kAlertAfterHelloMs ? kAlertWakeMs : kRecordingWakeMs;
  }

  void Obey(const Message& message, int fd) {
    const uint64_t serial = message.head().serial;
    switch (message.head().type) {
      case MessageType::kIdle:
        daemon_numbers_answers_ |= serial != 0;
        hello_is_answered_ |= serial == hello_serial_;
        TakeAsUnnumberedAnswer();
        break;
      case MessageType::kPrepare:
        daemon_numbers_answers_ |= message.Number(abi::field::kAccount, -1) >= 0;
        if (!Prepare(message, fd)) TakeAsUnnumberedAnswer();
        break;
      case MessageType::kStart:
        captures_.Start(serial);
        TakeAsUnnumberedAnswer();
        break;
      case MessageType::kStop:
        captures_.Stop(serial, message.Number(abi::field::kKeepBuffer) != 0, NowMs());
        TakeAsUnnumberedAnswer();
        break;
      case MessageType::kInspect:
        SendFindings(serial);
        break;
      case MessageType::kExitPage:
        if (fd >= 0) MapExitPage(fd);
        daemon_wants_io_ = message.Number(abi::field::kWantsIo) != 0;
        break;
      default:
        break;
    }
  }

  // A daemon that gives out no accounts does not say which hello it answers.
  void TakeAsUnnumberedAnswer() { hello_is_answered_ |= !daemon_numbers_answers_; }

  bool Prepare(const Message& request, int fd) {
    // The old buffer goes first, since the tracers that are stopping still write to it.
    if (fd >= 0 || fd == Connection::kLostFd) {
      EndAllCaptures(captures_, "the daemon began a new recording of it, so its events end early",
                     Captures::Ending::kBroken);
      silent_ms_ = 0;
    }
    if (fd != Connection::kLostFd) return captures_.Prepare(request, fd, NowMs());
    SendAnswer(MessageType::kPrepared, request.head().serial,
               "it has no file descriptor to spare for the buffer: raise its `ulimit -n`");
    return false;
  }

  // A frozen daemon must not leave tracers running for good. This adds up the sleeps that were
  // asked for instead of reading a clock, so that a job which was itself frozen does not blame the
  // daemon.
  void StopIfDaemonIsSilent(int slept_ms) {
    if (captures_.region() == nullptr) return;
    const uint64_t heartbeat = captures_.region()->header().heartbeat;
    silent_ms_ = heartbeat == heartbeat_ ? silent_ms_ + slept_ms : 0;
    heartbeat_ = heartbeat;
    if (silent_ms_ < kDaemonSilenceMs) return;
    EndAllCaptures(
        captures_,
        "the daemon did not run for 30 s, so the process stopped recording: capture again",
        Captures::Ending::kBroken);
  }

  Captures& captures_;
  bool daemon_numbers_answers_ = false;
  bool daemon_wants_io_ = false;
  uint32_t hello_version_ = 0;  // These four are of the latest hello.
  uint64_t hello_serial_ = 0;
  int64_t hello_ms_ = 0;
  bool hello_is_answered_ = false;
  bool is_passed_over_ = false;
  uint64_t heartbeat_ = 0;
  int64_t silent_ms_ = 0;
};

void RunControl() {
  // Many children only go on to exec or to enter a namespace, and need never meet the daemon.
  constexpr int kChildPauseMs = 50;
  ReadLineage();
  RememberFirstCommandLine();
  if (is_forked_child && !JobWaitsToJoin()) PauseControlThread(kChildPauseMs);
  Captures captures(AllTracerRuns(), SendAnswer);
  while (!AgentThreadsShouldEnd()) {
    const int pause_ms = connection.Open() ? Conversation(captures).Run() : abi::kReconnectMs;
    EndJoinWait(IdentityVersion());
    // The captures end without a word to the daemon, which learns more from the closed socket.
    connection.Mute();
    if (AgentThreadsShouldEnd()) {
      EndAllCaptures(
          captures,
          "it changed its namespaces, descriptors or capabilities, which the agent must step aside "
          "for; its later events are another process's, or missing if that could not connect",
          Captures::Ending::kClean);
    } else {
      EndAllCaptures(captures, "it lost its connection to the daemon, so its events end early",
                     Captures::Ending::kBroken);
    }
    AnnounceLivingOn(true);
    connection.Close();
    UnmapLingeringRegions();
    PauseControlThread(pause_ms);
  }
}

}  // namespace

void StartControlThread(int64_t wait_ms) {
  ExpectFirstCapture(wait_ms);
  if (!StartAgentThreads(RunControl)) EndJoinWait(IdentityVersion());
}

void ResetControlAfterFork() {
  is_forked_child = true;
  connection = {};  // The socket was in the table of a thread that the child does not have.
  ResetExitPageAfterFork();
  ResetJoinWaitAfterFork();
  ResetLineageAfterFork();
}

}  // namespace planetrace::agent
