#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "absl/synchronization/mutex.h"
#include "proto/session.pb.h"
#include "server/agents/kernel_exit.h"
#include "server/counters/collector.h"
#include "server/counters/memory_kills.h"
#include "tracer/abi/exit_page.h"

namespace planetrace {

// What the memory maps of a connected process call its exit page.
inline constexpr char kExitPageName[] = "exit-page-of-planetrace";

// What all of a daemon's exit watches share.
struct ExitContext {
  ExitContext(std::function<int64_t()> clock, std::filesystem::path host_root)
      : now_ns(std::move(clock)), memory_kills(std::move(host_root)) {}

  std::function<int64_t()> now_ns;  // The daemon's clock.
  MemoryKills memory_kills;
};

// Learns how one connected process ends: from the kernel, from the process's own exit page and
// from its cgroup. Where they differ, the kernel is right. Any thread may call any method.
class ExitWatch {
 public:
  enum class Fate {
    kDied,
    kLivesOn,
    kUnknown,  // It may have died, or have called exec.
  };

  // Make it while the process lives. `pid` is 0 if it has none in the daemon's namespace.
  ExitWatch(std::shared_ptr<ExitContext> context, pid_t pid, int socket);
  ~ExitWatch();

  // The memfd for the agent. It is not valid if there is none to be had.
  UniqueFd CreatePage();
  // From the page. Nothing before the agent has written them, or while it does.
  std::optional<IoTotals> ReadIoTotals();
  // Call it at least once a second while the process is followed.
  void WatchMemory();

  // Call it once the socket has closed, and again until it has a result. That takes a moment while
  // the kernel ends the process, and under a second at most. Without `may_wait` it has one at once.
  std::optional<Fate> Settle(bool may_wait);
  // Sets `exit` if the process has ended, or has raised the exception that will end it.
  void Describe(v1::Process& process);

 private:
  void TakeException() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::shared_ptr<ExitContext> context_;
  const pid_t pid_;
  const int64_t connected_ns_;

  absl::Mutex mutex_;
  std::optional<KernelExit> kernel_ ABSL_GUARDED_BY(mutex_);  // Until it is settled.
  const abi::ExitPage* untrusted_page_ ABSL_GUARDED_BY(mutex_) = nullptr;
  std::optional<Cgroup> cgroup_ ABSL_GUARDED_BY(mutex_);
  int64_t find_cgroup_at_ns_ ABSL_GUARDED_BY(mutex_) = 0;
  std::optional<int64_t> closed_ns_ ABSL_GUARDED_BY(mutex_);
  std::optional<v1::Exit> exit_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace planetrace
