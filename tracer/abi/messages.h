// What agent and daemon say over their SOCK_SEQPACKET socket.
//
//   agent                       daemon
//   kHello             ->
//   kMoreArguments     ->       for the rest of a long command line
//                      <-       kExitPage, with a memfd: see exit_page.h
//                      <-       kIdle once the captures that want it have joined, or kRefuse
//
//                      <-       kPrepare, with the memfd of a new buffer, or none to share the old
//   kPrepared          ->       once this capture's tracers have attached, or at its timeout
//                      <-       kStart
//   kStarted           ->       only to wake the daemon, which reads `tracers_started`
//                      <-       kStop
//   kStopped           ->       once all its events are written, or the agent has stopped by itself
//
//                      <-       kInspect
//   kFindings          ->
//
// Each capture has that exchange under a serial of its own, and the exchanges may interleave in any
// way. The agent runs the union of what its captures ask for. A new buffer ends them all, and so
// does a kStop without kKeepBuffer, after which the agent lets go of the buffer. A daemon that
// gives out accounts keeps the buffer at each capture's kStop, and sends one more, of serial 0,
// when no capture is left.
//
// A job that has just started or learned its rank waits for its hello to be answered. Hellos are
// numbered from 1, by their serial. A daemon that gives out accounts answers each, even of a
// process that it records already: with the kPrepare of all the captures that now want it, the
// kStart of those that are due, and then a kIdle of that serial, which answers the earlier hellos
// too. From any other daemon, each kIdle, kStart or kStop answers the latest hello.
//
// While a daemon asks for samples, the agent also passes it the files that the sampled code is in.
// Each goes over a new connection, whose one message is a kMappedFile with the descriptor. Its
// serial is the file's ticket: see native_stack.h.
//
// A message is a MessageHead and then fields, each "key=value" and a NUL. Both ends pass over types
// and keys that they do not know, which is how this grows.
#pragma once

#include <charconv>
#include <cstdint>
#include <cstring>
#include <string_view>

#include "tracer/abi/shared_memory.h"

namespace planetrace::abi {

inline constexpr char kAgentSocketName[] = "agent.sock";
inline constexpr size_t kMaxMessageBytes = 8192;
inline constexpr int kReconnectMs = 200;
// How long an agent waits for a tracer to stop, and a daemon for kStopped. The difference is for a
// capture that had yet to start, and for a busy machine.
inline constexpr int64_t kTracerStopPatienceMs = 4000;
inline constexpr int64_t kStoppedPatienceMs = kTracerStopPatienceMs + 2000;
// A file beside the socket, which the daemon touches every second while it runs a capture. A
// process that starts meanwhile waits to join. An older file is from a dead or frozen daemon.
inline constexpr char kCaptureSignName[] = "capturing";
inline constexpr int kCaptureSignLifeMs = 4000;
// Between the arguments of a command line. An agent sends no more than the limit.
inline constexpr char kArgumentSeparator = '\x1f';
inline constexpr size_t kMaxCommandLineBytes = 1 << 20;

enum class MessageType : uint32_t {
  kHello = 1,
  kIdle = 2,
  kRefuse = 3,
  kPrepare = 4,
  kPrepared = 5,
  kStart = 6,
  kStop = 7,
  kStopped = 8,
  kInspect = 9,
  kFindings = 10,
  kMoreArguments = 11,
  kStarted = 12,
  kMappedFile = 13,
  kExitPage = 14,
};

struct MessageHead {
  MessageType type;
  uint32_t version;
  uint64_t serial;  // Names the capture, the inspection or the hello. An answer repeats it.
};
static_assert(sizeof(MessageHead) == 16);

namespace field {
// kHello. A process may learn its rank late, so each answer has them too, and kHello may repeat.
inline constexpr std::string_view kPid = "pid";
inline constexpr std::string_view kRank = "rank";
inline constexpr std::string_view kLocalRank = "local_rank";
inline constexpr std::string_view kWorldSize = "world_size";
inline constexpr std::string_view kRelease = "release";
// The program. An agent that sends no kArguments has the arguments here too, between spaces.
inline constexpr std::string_view kCommand = "command";
// 1 if the rank is the framework's own, and not a variable that a helper would inherit.
inline constexpr std::string_view kRankIsOwn = "rank_is_own";
// What launchers have told it, each as "VARIABLE,RANK,LOCAL_RANK,WORLD_SIZE", between spaces: the
// one that counts, and then all that it has or was started with, which a child may inherit.
inline constexpr std::string_view kLaunch = "launch";
inline constexpr std::string_view kAllLaunches = "all_launches";
// 1 if the process has set its variable to one rank after another, as for its children.
inline constexpr std::string_view kHandsOutRanks = "hands_out_ranks";
inline constexpr std::string_view kJob = "job";
// The process, its parent and so on, between spaces. Each is a text that no other process has.
inline constexpr std::string_view kLineage = "lineage";
// kHello, when the command line is new, and kMoreArguments.
inline constexpr std::string_view kArguments = "arguments";
// With kArguments, for a title: where the first of the process's original arguments shows in it.
inline constexpr std::string_view kFirstArgumentAt = "first_argument_at";
// kHello: how many captures the agent serves at once. One that does not say serves one, takes no
// memory beyond the buffer, never rings the doorbell and sends no kStarted.
inline constexpr std::string_view kAccounts = "accounts";
// kPrepare. Without the first, the buffer is all of the memfd and its Header is the account.
inline constexpr std::string_view kBufferBytes = "buffer_bytes";
inline constexpr std::string_view kAccount = "account";  // Zeroed but for its window.
inline constexpr std::string_view kTagLevels = "tag_levels";
inline constexpr std::string_view kPopulate = "populate";  // 0: map pages only as they are used.
inline constexpr std::string_view kLevel = "level";
inline constexpr std::string_view kTimeoutMs = "timeout_ms";
inline constexpr std::string_view kGpu = "gpu";
inline constexpr std::string_view kNccl = "nccl";  // The same as kGpu where it is absent.
inline constexpr std::string_view kCuptiTeardown = "cupti_teardown";
inline constexpr std::string_view kPython = "python";
inline constexpr std::string_view kTorch = "torch";
inline constexpr std::string_view kTorchShapes = "torch_shapes";
inline constexpr std::string_view kSampleHz = "sample_hz";  // 0 or absent for no samples.
inline constexpr std::string_view kTraining = "training";
inline constexpr std::string_view kDistributed = "distributed";
inline constexpr std::string_view kNvtx = "nvtx";  // 1 where it is absent.
// kStop: 1 if the buffer stays, for the captures that go on or come next.
inline constexpr std::string_view kKeepBuffer = "keep_buffer";
// kPrepared, if the agent cannot take part.
inline constexpr std::string_view kError = "error";
// kFindings. Each may repeat, and reads "subject: text".
inline constexpr std::string_view kInfo = "info";
inline constexpr std::string_view kWarning = "warning";
inline constexpr std::string_view kProblem = "problem";
}  // namespace field

class Message {
 public:
  Message() = default;
  Message(MessageType type, uint64_t serial) : head_{type, kAbiVersion, serial} {}

  const MessageHead& head() const { return head_; }

  // A field that does not fit is left out.
  void Add(std::string_view key, std::string_view value) {
    if (key.size() + value.size() + 2 > sizeof fields_ - used_) return;
    for (const std::string_view part : {key, std::string_view("="), value}) {
      for (const char c : part) fields_[used_++] = c == '\0' ? ' ' : c;
    }
    fields_[used_++] = '\0';
  }
  void Add(std::string_view key, int64_t value) {
    char digits[24];
    Add(key, {digits, std::to_chars(digits, digits + sizeof digits, value).ptr});
  }

  // Calls `visit(key, value)`.
  template <typename Visitor>
  void ForEach(Visitor&& visit) const {
    for (size_t at = 0; at < used_;) {
      const std::string_view field(fields_ + at, strnlen(fields_ + at, used_ - at));
      at += field.size() + 1;
      if (const size_t equals = field.find('='); equals != std::string_view::npos) {
        visit(std::string_view(field.data(), equals),
              std::string_view(field.data() + equals + 1, field.size() - equals - 1));
      }
    }
  }
  std::string_view Text(std::string_view wanted) const {
    std::string_view found = "";
    ForEach([&](std::string_view key, std::string_view value) {
      if (key == wanted) found = value;
    });
    return found;
  }
  int64_t Number(std::string_view key, int64_t absent = 0) const {
    const std::string_view text = Text(key);
    std::from_chars(text.begin(), text.end(), absent);
    return absent;
  }

  // The bytes to send, or the room to receive kMaxMessageBytes into.
  void* data() { return &head_; }
  const void* data() const { return &head_; }
  size_t size() const { return sizeof head_ + used_; }
  // False if that many bytes are no message.
  bool SetReceivedSize(size_t size) {
    const bool fits = size >= sizeof head_ && size <= kMaxMessageBytes;
    used_ = fits ? size - sizeof head_ : 0;
    return fits;
  }

 private:
  MessageHead head_{};
  char fields_[kMaxMessageBytes - sizeof(MessageHead)]{};
  size_t used_ = 0;
};

}  // namespace planetrace::abi
