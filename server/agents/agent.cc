#include "server/agents/agent.h"

#include <cstring>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "proto/base/command_line.h"
#include "proto/base/outcome.h"
#include "proto/base/text.h"
#include "server/agents/slurm_job.h"
#include "server/counters/kernel_files.h"
#include "tracer/abi/stack_records.h"

namespace planetrace {
namespace {

std::string TextOf(const abi::Message& message, std::string_view key) {
  return ValidUtf8(std::string(message.Text(key)));
}

std::vector<std::string> WordsIn(const abi::Message& message, std::string_view key) {
  return absl::StrSplit(TextOf(message, key), ' ', absl::SkipEmpty());
}

int32_t NumberOf(const abi::Message& message, std::string_view key, int absent) {
  return static_cast<int32_t>(std::clamp<int64_t>(message.Number(key, absent), absent, INT32_MAX));
}

RankClaim ClaimOf(const abi::Message& message) {
  namespace field = abi::field;
  return {.rank = NumberOf(message, field::kRank, kNoRank),
          .local_rank = NumberOf(message, field::kLocalRank, kNoRank),
          .world_size = NumberOf(message, field::kWorldSize, 0),
          .rank_is_own = message.Number(field::kRankIsOwn) != 0,
          .launch = TextOf(message, field::kLaunch),
          .hands_out_ranks = message.Number(field::kHandsOutRanks) != 0,
          .job = TextOf(message, field::kJob)};
}

// The last argument ends in a separator, and a title is padded with them.
std::vector<absl::string_view> ArgumentsOf(absl::string_view command_line) {
  command_line = command_line.substr(0, command_line.find_last_not_of(abi::kArgumentSeparator) + 1);
  return absl::StrSplit(command_line, abi::kArgumentSeparator);
}

}  // namespace

Agent::Agent(UniqueFd socket, const ucred& peer, uint32_t id, std::shared_ptr<ProcessTree> tree,
             std::shared_ptr<PassedFiles> files)
    : socket_(std::move(socket)),
      peer_(peer),
      id_(id),
      tree_(std::move(tree)),
      files_(std::move(files)) {
  process_.set_id(id);
  process_.set_uid(peer.uid);
  process_.set_status(kComplete);
}

v1::Process Agent::Describe(bool with_arguments) const {
  const absl::MutexLock lock(&mutex_);
  v1::Process process = process_;
  if (node_ != nullptr) tree_->Describe(*node_, process);
  if (exit_watch_ != nullptr) exit_watch_->Describe(process);
  if (with_arguments) {
    process.set_command(ValidUtf8(absl::StrJoin(ArgumentsOf(command_line_), " ")));
  }
  return process;
}

std::string Agent::release() const {
  const absl::MutexLock lock(&mutex_);
  return release_;
}

bool Agent::IsStoppedBySignal() const {
  return host_pid() != 0 && IsProcessStopped(absl::StrCat("/proc/", host_pid()));
}

std::string Agent::slurm_job() const {
  const absl::MutexLock lock(&mutex_);
  return slurm_job_;
}

void Agent::FindSlurmJob(const std::filesystem::path& proc) {
  std::string job = SlurmJobAround(proc, host_pid());
  // An agent of the first release names no job.
  if (job.empty() && Describe().job().empty()) job = SlurmJobInEnvironment(proc, host_pid());
  const absl::MutexLock lock(&mutex_);
  slurm_job_ = std::move(job);
}

void Agent::Send(const abi::Message& message, int fd) const {
  iovec bytes{const_cast<void*>(message.data()), message.size()};
  msghdr packet{.msg_iov = &bytes, .msg_iovlen = 1};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof fd)] = {};
  if (fd >= 0) {
    packet.msg_control = control;
    packet.msg_controllen = sizeof control;
    cmsghdr* rights = CMSG_FIRSTHDR(&packet);
    *rights = {CMSG_LEN(sizeof fd), SOL_SOCKET, SCM_RIGHTS};
    memcpy(CMSG_DATA(rights), &fd, sizeof fd);
  }
  sendmsg(socket_.get(), &packet, MSG_NOSIGNAL | MSG_DONTWAIT);
}

std::optional<std::string> Agent::TakeAnswer(abi::MessageType type, uint64_t serial) {
  const absl::MutexLock lock(&mutex_);
  const auto found = std::ranges::find_if(
      answers_, [&](const Answer& one) { return one.type == type && one.serial == serial; });
  if (found == answers_.end()) return std::nullopt;
  std::string error = std::move(found->error);
  answers_.erase(found);
  return error;
}

std::shared_ptr<const abi::Message> Agent::AwaitFindings(uint64_t serial,
                                                         absl::Time deadline) const {
  const auto has_come = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    return findings_ != nullptr && findings_->head().serial >= serial;
  };
  const auto is_settled = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    return has_come() || departure_ != Departure::kNone;
  };
  const absl::MutexLock lock(&mutex_);
  mutex_.AwaitWithDeadline(absl::Condition(&is_settled), deadline);
  return has_come() ? findings_ : nullptr;
}

uint32_t Agent::accounts() const {
  const absl::MutexLock lock(&mutex_);
  return accounts_;
}

bool Agent::has_sampler() const {
  const absl::MutexLock lock(&mutex_);
  return has_sampler_;
}

uint64_t Agent::hello_serial() const {
  const absl::MutexLock lock(&mutex_);
  return hello_serial_;
}

bool Agent::has_said_hello() const {
  const absl::MutexLock lock(&mutex_);
  return version_ != 0;
}

Agent::Departure Agent::departure() const {
  const absl::MutexLock lock(&mutex_);
  return departure_;
}

void Agent::ReadIdentity(const abi::Message& message) {
  process_.set_pid(NumberOf(message, abi::field::kPid, 0));
  release_ = TextOf(message, abi::field::kRelease);
  const RankClaim claim = ClaimOf(message);
  process_.set_rank(claim.rank);
  process_.set_local_rank(claim.local_rank);
  process_.set_world_size(claim.world_size);
  if (node_ == nullptr && !message.Text(abi::field::kRankIsOwn).empty()) {
    node_ = tree_->Place(uid(), WordsIn(message, abi::field::kLineage));
  }
  if (node_ != nullptr) {
    tree_->SetClaim(*node_, claim, WordsIn(message, abi::field::kAllLaunches),
                    NameOfLoneProcess(process_.pid()));
  }

  if (const std::string_view part = message.Text(abi::field::kArguments); !part.empty()) {
    command_line_.clear();
    AddArguments(part);
    const size_t shown = NumberOf(message, abi::field::kFirstArgumentAt, -1);
    process_.set_command(ValidUtf8(ProgramAndScript(ArgumentsOf(command_line_.substr(0, shown)))));
  } else if (command_line_.empty() || node_ == nullptr) {
    command_line_ = message.Text(abi::field::kCommand);
    process_.set_command(ValidUtf8(ProgramAndScriptOfText(command_line_)));
  }
}

void Agent::AddArguments(std::string_view part) {
  command_line_ += part.substr(0, abi::kMaxCommandLineBytes - command_line_.size());
}

bool Agent::Receive(const abi::Message& message) {
  constexpr uint32_t kImplausibleVersion = 1000;
  const abi::MessageHead& head = message.head();
  const absl::MutexLock lock(&mutex_);
  if (head.type == abi::MessageType::kHello) hello_serial_ = head.serial;
  if (version_ == 0) {
    if (head.type != abi::MessageType::kHello || head.version == 0 ||
        head.version >= kImplausibleVersion) {
      return false;
    }
    version_ = head.version;
    accounts_ = std::min<uint32_t>(NumberOf(message, abi::field::kAccounts, 0), abi::kMaxAccounts);
    wants_exit_page_ = message.Number(abi::field::kWantsExitPage) != 0;
    offers_io_ = message.Number(abi::field::kOffersIo) != 0;
    has_sampler_ = message.Number(abi::field::kHasSampler) != 0;
    ReadIdentity(message);
    if (version_ > abi::kAbiVersion) {
      Degrade(process_, kFailed,
              absl::StrCat("its agent, release ", release_,
                           ", is newer than this daemon: upgrade planetraced"));
    }
    return true;
  }
  if (head.version != version_) return false;
  if (head.type == abi::MessageType::kHello) ReadIdentity(message);
  if (head.type == abi::MessageType::kMoreArguments) {
    AddArguments(message.Text(abi::field::kArguments));
  }
  if (head.type == abi::MessageType::kFindings) {
    ReadIdentity(message);
    findings_ = std::make_shared<abi::Message>(message);
  }
  if (head.type == abi::MessageType::kPrepared || head.type == abi::MessageType::kStopped) {
    ReadIdentity(message);
    // Nobody takes an answer that comes too late, so the oldest make room.
    if (answers_.size() > 2 * abi::kMaxAccounts) answers_.erase(answers_.begin());
    answers_.push_back({head.type, head.serial, TextOf(message, abi::field::kError)});
  }
  return true;
}

std::shared_ptr<ExitWatch> Agent::exit_watch() const {
  const absl::MutexLock lock(&mutex_);
  return exit_watch_;
}

void Agent::WatchForExit(std::shared_ptr<ExitContext> context) {
  const auto watch = std::make_shared<ExitWatch>(std::move(context), host_pid(), socket());
  watch->WatchMemory();
  const std::string io_file = absl::StrCat("/proc/", host_pid(), "/io");
  const bool is_io_hidden =
      host_pid() == 0 || (access(io_file.c_str(), F_OK) == 0 && KernelText(io_file).empty());
  const absl::MutexLock lock(&mutex_);
  is_io_hidden_ = is_io_hidden;
  exit_watch_ = watch;
  if (!wants_exit_page_) return;
  if (const UniqueFd page = watch->CreatePage(); page.valid()) {
    abi::Message message(abi::MessageType::kExitPage, 0);
    message.Add(abi::field::kWantsIo, is_io_hidden_);
    Send(message, page.get());
  }
}

SampledProcess Agent::Sampled() const {
  SampledProcess sampled{id_, host_pid()};
  const absl::MutexLock lock(&mutex_);
  if (!is_io_hidden_ || !offers_io_) return sampled;
  sampled.io_from_agent = [weak = std::weak_ptr(exit_watch_)] {
    const std::shared_ptr<ExitWatch> watch = weak.lock();
    return watch != nullptr ? watch->ReadIoTotals() : std::nullopt;
  };
  return sampled;
}

std::string Agent::WhyCountersAreMissing() const {
  if (host_pid() == 0) {
    return "no CPU or memory counters, since the daemon cannot see into that pid namespace: share "
           "it (shareProcessNamespace or hostPID in a pod)";
  }
  const absl::MutexLock lock(&mutex_);
  if (!is_io_hidden_ || offers_io_) return "";
  return "no I/O counters, since the daemon may not read /proc/PID/io and the agent does not "
         "send it: upgrade the agent, or give the daemon the drop-in read-processes.conf";
}

void Agent::WatchMemory() const {
  if (const auto watch = exit_watch()) watch->WatchMemory();
}

bool Agent::Depart(bool sent_garbage, bool may_wait) {
  Departure departure = sent_garbage ? Departure::kSentGarbage : Departure::kUnknown;
  if (const auto watch = exit_watch(); watch != nullptr && !sent_garbage) {
    const std::optional<ExitWatch::Fate> fate = watch->Settle(may_wait);
    if (!fate) return false;
    if (fate == ExitWatch::Fate::kDied) departure = Departure::kDied;
    if (fate == ExitWatch::Fate::kLivesOn) departure = Departure::kLivesOn;
  }
  if (sent_garbage) Send(abi::Message(abi::MessageType::kRefuse, 0));
  shutdown(socket_.get(), SHUT_RDWR);
  const absl::MutexLock lock(&mutex_);
  departure_ = departure;
  return true;
}

}  // namespace planetrace
