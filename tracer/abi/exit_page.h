// The memory in which a process says how it ends.
//
// A process that is ending cannot rely on its agent's threads, and may be in a signal handler. A
// store to shared memory works there, and outlives the process. So the daemon answers a hello that
// has kWantsExitPage with a kExitPage, whose memfd holds one of these. Only the agent writes it,
// and the daemon trusts none of it. Nothing here may change: new fields go where zeros were.
//
// It also holds the totals of /proc/PID/io, which a daemon without capabilities cannot read of
// another user's process. If the hello has kOffersIo and the kExitPage has kWantsIo, the agent
// copies them here about ten times a second while it has a buffer.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace planetrace::abi {

namespace field {
inline constexpr std::string_view kWantsExitPage = "wants_exit_page";
inline constexpr std::string_view kOffersIo = "offers_io";
inline constexpr std::string_view kWantsIo = "wants_io";
}  // namespace field

// The lines of /proc/PID/io that `io_bytes` has, in its order.
inline constexpr std::string_view kIoKeys[] = {"rchar:", "wchar:", "read_bytes:", "write_bytes:"};

enum class ExceptionState : uint32_t {
  kNone = 0,
  kUncaught = 1,
  // The job called sys.exit while it handled the exception. It may yet catch the SystemExit, so the
  // exception counts only once the process has exited with `exception_exit_code`.
  kAwaitsExit = 2,
};

struct ExitPage {
  std::atomic<uint32_t> has_exit_code;  // Written after the code.
  std::atomic<uint32_t> exit_code;
  // The socket is about to close though the process goes on, as in exec.
  std::atomic<uint32_t> lives_on;
  std::atomic<ExceptionState> exception_state;  // Written after the rest of the exception.
  std::atomic<uint32_t> exception_exit_code;
  // When `io_bytes` were read, in milliseconds that wrap around. It is 0 while they are written.
  std::atomic<uint32_t> io_ms;
  std::atomic<int64_t> exception_wall_ns;  // By CLOCK_REALTIME, which no namespace shifts.
  std::atomic<uint64_t> io_bytes[std::size(kIoKeys)];
  // Each ends in a NUL.
  alignas(64) char exception[1984];
  char traceback[14336];
};
static_assert(sizeof(ExitPage) == 16384 && offsetof(ExitPage, exception_state) == 12 &&
              offsetof(ExitPage, exception_wall_ns) == 24 && offsetof(ExitPage, exception) == 64 &&
              offsetof(ExitPage, traceback) == 2048);
static_assert(offsetof(ExitPage, io_ms) == 20 && offsetof(ExitPage, io_bytes) == 32);

}  // namespace planetrace::abi
