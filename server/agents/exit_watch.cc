#include "server/agents/exit_watch.h"

#include <sys/mman.h>

#include <algorithm>
#include <csignal>

#include "proto/base/text.h"
#include "server/agents/sealed_memory.h"
#include "tracer/abi/ticks.h"

namespace planetrace {
namespace {

// Less than `watch` waits for all of a job's deaths before it names the first.
constexpr int64_t kExitStatusPatienceNs = 750'000'000;
// A process seldom moves to another cgroup, except just after it has started.
constexpr int64_t kFindCgroupPeriodNs = 10'000'000'000;

template <size_t kSize>
std::string CopyTextUntrusted(const char (&text)[kSize]) {
  const std::string copy(text, kSize);
  return ValidUtf8(copy.substr(0, copy.find('\0')));
}

}  // namespace

ExitWatch::ExitWatch(std::shared_ptr<ExitContext> context, pid_t pid, int socket)
    : context_(std::move(context)),
      pid_(pid),
      connected_ns_(context_->now_ns()),
      kernel_(std::in_place, pid, socket, /*may_inspect=*/false) {}

ExitWatch::~ExitWatch() {
  if (untrusted_page_ == nullptr) return;
  munmap(const_cast<abi::ExitPage*>(untrusted_page_), sizeof(abi::ExitPage));
}

UniqueFd ExitWatch::CreatePage() {
  constexpr size_t kBytes = sizeof(abi::ExitPage);
  UniqueFd fd = CreateSealedMemory(kExitPageName, kBytes);
  if (!fd.valid()) return {};
  const void* const memory = mmap(nullptr, kBytes, PROT_READ, MAP_SHARED, fd.get(), 0);
  if (memory == MAP_FAILED) return {};
  const absl::MutexLock lock(&mutex_);
  untrusted_page_ = static_cast<const abi::ExitPage*>(memory);
  return fd;
}

std::optional<IoTotals> ExitWatch::ReadIoTotals() {
  const absl::MutexLock lock(&mutex_);
  if (untrusted_page_ == nullptr) return std::nullopt;
  IoTotals totals{.time_ms = untrusted_page_->io_ms};
  std::ranges::copy(untrusted_page_->io_bytes, totals.bytes.begin());
  if (totals.time_ms == 0 || totals.time_ms != untrusted_page_->io_ms) return std::nullopt;
  return totals;
}

void ExitWatch::WatchMemory() {
  if (pid_ == 0) return;
  const int64_t now_ns = context_->now_ns();
  const absl::MutexLock lock(&mutex_);
  if (closed_ns_) return;
  if (now_ns >= find_cgroup_at_ns_) {
    if (auto found = context_->memory_kills.CgroupOf(pid_)) cgroup_ = std::move(found);
    find_cgroup_at_ns_ = now_ns + std::min((now_ns - connected_ns_) / 2, kFindCgroupPeriodNs);
  }
  if (cgroup_) context_->memory_kills.Watch(*cgroup_, now_ns);
}

void ExitWatch::TakeException() {
  if (untrusted_page_ == nullptr || (exit_ && exit_->exception_time_ns() != 0)) return;
  const abi::ExitPage& page = *untrusted_page_;
  const abi::ExceptionState state = page.exception_state;
  const bool has_that_code = exit_ && exit_->has_code() &&
                             static_cast<uint32_t>(exit_->code()) == page.exception_exit_code;
  if (state != abi::ExceptionState::kUncaught &&
      !(state == abi::ExceptionState::kAwaitsExit && has_that_code)) {
    return;
  }
  const int64_t wall_ns = abi::ReadClockNs(CLOCK_REALTIME);
  const int64_t now_ns = context_->now_ns();
  const int64_t age_ns = wall_ns - std::clamp<int64_t>(page.exception_wall_ns, 0, wall_ns);
  v1::Exit& exit = exit_ ? *exit_ : exit_.emplace();
  exit.set_exception_time_ns(
      std::min(std::max(now_ns - age_ns, connected_ns_), closed_ns_.value_or(now_ns)));
  exit.set_exception(CopyTextUntrusted(page.exception));
  exit.set_traceback(CopyTextUntrusted(page.traceback));
}

std::optional<ExitWatch::Fate> ExitWatch::Settle(bool may_wait) {
  using State = KernelExit::State;
  const int64_t now_ns = context_->now_ns();
  const absl::MutexLock lock(&mutex_);
  if (!kernel_) return Fate::kUnknown;
  const int64_t closed_ns = closed_ns_ ? *closed_ns_ : closed_ns_.emplace(now_ns);
  const KernelExit::Reading reading = kernel_->Read();
  const abi::ExitPage* const page = untrusted_page_;
  const bool has_own_code = page != nullptr && page->has_exit_code != 0;
  const bool lives_on = !has_own_code && (reading.state == State::kRunning ||
                                          (page != nullptr && page->lives_on != 0));
  if (may_wait && reading.may_tell_more && !has_own_code && !lives_on &&
      now_ns - closed_ns < kExitStatusPatienceNs) {
    return std::nullopt;
  }
  kernel_.reset();
  if (lives_on) return Fate::kLivesOn;

  v1::Exit& exit = exit_ ? *exit_ : exit_.emplace();
  exit.set_time_ns(closed_ns);
  if (reading.wait_status) {
    SetWaitStatus(*reading.wait_status, exit);
  } else if (has_own_code) {
    exit.set_code(static_cast<uint8_t>(page->exit_code));
  }
  const bool may_be_sigkill = exit.signal() == SIGKILL || (exit.signal() == 0 && !exit.has_code());
  exit.set_out_of_memory(may_be_sigkill && cgroup_ &&
                         context_->memory_kills.Claim(*cgroup_, now_ns));
  TakeException();
  return reading.state == State::kEnding || has_own_code ? Fate::kDied : Fate::kUnknown;
}

void ExitWatch::Describe(v1::Process& process) {
  const absl::MutexLock lock(&mutex_);
  TakeException();
  if (exit_) *process.mutable_exit() = *exit_;
}

}  // namespace planetrace
