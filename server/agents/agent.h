#pragma once

#include <sys/socket.h>

#include <memory>
#include <optional>
#include <string>

#include "absl/synchronization/mutex.h"
#include "proto/base/file.h"
#include "proto/session.pb.h"
#include "server/agents/exit_watch.h"
#include "server/agents/passed_files.h"
#include "server/agents/process_tree.h"
#include "tracer/abi/messages.h"

namespace planetrace {

// One connected process. The connection is its identity, since pids repeat across containers.
// Any thread may call any method.
class Agent {
 public:
  enum class Departure {
    kNone,
    kDied,         // The process was ending when its socket closed.
    kLivesOn,      // It was not: it called exec, or paused its agent.
    kUnknown,      // It is in a pid namespace that the daemon cannot see into.
    kSentGarbage,  // The daemon hung up on it.
  };

  enum class Event {
    kHello,  // The first, or one with a new rank or title.
    kAnswer,
    kDeparture,
  };

  Agent(UniqueFd socket, const ucred& peer, uint32_t id, std::shared_ptr<ProcessTree> tree,
        std::shared_ptr<PassedFiles> files = std::make_shared<PassedFiles>());

  // In the daemon's pid namespace, or 0 if it has none there.
  pid_t host_pid() const { return peer_.pid; }
  uid_t uid() const { return peer_.uid; }
  uint32_t id() const { return id_; }
  int socket() const { return socket_.get(); }
  // Where the files arrive that it passes for its native frames.
  const std::shared_ptr<PassedFiles>& files() const { return files_; }

  // Its identity, and its exit as far as that is known. The status is `failed` if it speaks a
  // protocol that this daemon does not. The command is only the program and its script, unless
  // `with_arguments`.
  v1::Process Describe(bool with_arguments = false) const;
  std::string release() const;
  // See abi::field::kAccounts. 0 if the agent does not say.
  uint32_t accounts() const;
  bool has_sampler() const;
  // Of its latest hello. 0 if the agent does not number them.
  uint64_t hello_serial() const;
  bool IsStoppedBySignal() const;
  // Empty if only the `job` of Describe can tell: see slurm_job.h.
  std::string slurm_job() const;

  // Never blocks. A process that does not read its socket only misses the message.
  void Send(const abi::Message& message, int fd = -1) const;
  // Nothing until a kPrepared or kStopped with that serial has come. Then its error, which is empty
  // as a rule, and only once.
  std::optional<std::string> TakeAnswer(abi::MessageType type, uint64_t serial);
  // Those of that inspection or a later one. Null if `deadline` or the departure comes first.
  std::shared_ptr<const abi::Message> AwaitFindings(uint64_t serial, absl::Time deadline) const;
  Departure departure() const;

  // Call these two at the first hello, before anything else is sent. Only then is its exit known.
  void FindSlurmJob(const std::filesystem::path& proc);
  void WatchForExit(std::shared_ptr<ExitContext> context);
  // What its counters are read by.
  SampledProcess Sampled() const;
  // Like "no I/O counters, since...", or empty.
  std::string WhyCountersAreMissing() const;
  // See ExitWatch::WatchMemory.
  void WatchMemory() const;

  // For the hub. Receive is false for what no agent would send.
  bool Receive(const abi::Message& message);
  bool has_said_hello() const;
  // Once its socket has closed. False while the kernel has yet to say how it ended: call it again
  // soon. With `may_wait` false, it makes do with what is known.
  bool Depart(bool sent_garbage, bool may_wait = false);

 private:
  struct Answer {
    abi::MessageType type;
    uint64_t serial;
    std::string error;
  };

  std::shared_ptr<ExitWatch> exit_watch() const;
  void ReadIdentity(const abi::Message& message) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void AddArguments(std::string_view part) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const UniqueFd socket_;
  const ucred peer_;
  const uint32_t id_;
  const std::shared_ptr<ProcessTree> tree_;
  const std::shared_ptr<PassedFiles> files_;
  mutable absl::Mutex mutex_;
  uint32_t version_ ABSL_GUARDED_BY(mutex_) = 0;
  v1::Process process_ ABSL_GUARDED_BY(mutex_);
  // Null for an agent that does not say who it descends from. Its role is then unknown.
  std::shared_ptr<ProcessTree::Node> node_ ABSL_GUARDED_BY(mutex_);
  std::string command_line_ ABSL_GUARDED_BY(mutex_);  // With abi::kArgumentSeparator.
  std::string slurm_job_ ABSL_GUARDED_BY(mutex_);
  std::string release_ ABSL_GUARDED_BY(mutex_);
  uint32_t accounts_ ABSL_GUARDED_BY(mutex_) = 0;
  bool has_sampler_ ABSL_GUARDED_BY(mutex_) = false;
  uint64_t hello_serial_ ABSL_GUARDED_BY(mutex_) = 0;
  std::vector<Answer> answers_ ABSL_GUARDED_BY(mutex_);  // In the order in which they came.
  std::shared_ptr<const abi::Message> findings_ ABSL_GUARDED_BY(mutex_);
  bool wants_exit_page_ ABSL_GUARDED_BY(mutex_) = false;
  bool offers_io_ ABSL_GUARDED_BY(mutex_) = false;
  bool is_io_hidden_ ABSL_GUARDED_BY(mutex_) = false;  // From the daemon, by the kernel.
  std::shared_ptr<ExitWatch> exit_watch_ ABSL_GUARDED_BY(mutex_);
  Departure departure_ ABSL_GUARDED_BY(mutex_) = Departure::kNone;
};

}  // namespace planetrace
