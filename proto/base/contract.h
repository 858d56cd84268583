// Names and numbers that the client and the daemon must agree on.
#pragma once

#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <string>

namespace planetrace {

inline constexpr uint32_t kProtocolVersion = 1;
inline constexpr uint32_t kFormatVersion = 1;
inline constexpr int kDefaultPort = 7431;
inline constexpr int kDefaultPeerPort = 7432;
inline constexpr int kMaxRpcMessageBytes = 16 << 20;
// A process or host that begins to record later than this has lost events that the user asked for.
inline constexpr int64_t kLatenessLimitNs = 1'000'000'000;
inline constexpr int32_t kNoRank = -1;
inline constexpr int64_t kUnknownBound = -1;

inline constexpr char kComplete[] = "complete";
inline constexpr char kPartial[] = "partial";
inline constexpr char kSkipped[] = "skipped";
inline constexpr char kFailed[] = "failed";

// What a process is to its job.
inline constexpr char kRankRole[] = "rank";
inline constexpr char kWorkerRole[] = "worker";
inline constexpr char kLauncherRole[] = "launcher";
inline constexpr char kOtherRole[] = "other";

enum ExitCode { kExitComplete = 0, kExitFailed = 1, kExitUsage = 2, kExitPartial = 3 };

inline constexpr char kRuntimeDirVariable[] = "PLANETRACE_RUNTIME_DIR";
inline constexpr char kSystemRuntimeDir[] = "/run/planetrace";
inline constexpr char kClientSocketName[] = "client.sock";

inline std::string Environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

// Not XDG_RUNTIME_DIR, which a batch job and a login shell of one user do not share.
inline std::string UserRuntimeDir() { return "/tmp/planetrace-" + std::to_string(geteuid()); }

// What a daemon's buffers are called in the memory maps of the processes that it records.
inline std::string SharedMemoryName(pid_t daemon) { return "planetrace-" + std::to_string(daemon); }

}  // namespace planetrace
