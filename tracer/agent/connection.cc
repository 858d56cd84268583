#include "tracer/agent/connection.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>

#include "tracer/agent/daemon_trust.h"
#include "tracer/agent/system.h"

namespace planetrace::agent {
namespace {

constexpr size_t kMaxSocketPath = sizeof(sockaddr_un::sun_path);

char runtime_folders[2][kMaxSocketPath];
std::atomic<const char*> connected_folder;
DaemonSettings daemon_settings;

bool PathIn(const char* folder, const char* name, char (&path)[kMaxSocketPath]) {
  return folder[0] != '\0' &&
         snprintf(path, kMaxSocketPath, "%s/%s", folder, name) < static_cast<int>(kMaxSocketPath);
}

}  // namespace

void ReadDaemonSettingsFromEnvironment() {
  const char* folder = secure_getenv("PLANETRACE_RUNTIME_DIR");
  daemon_settings.is_folder_named = folder != nullptr && folder[0] != '\0';
  if (daemon_settings.is_folder_named) {
    // The job may change its working directory later.
    char here[kMaxSocketPath] = "";
    const bool is_relative = folder[0] != '/' && getcwd(here, sizeof here) != nullptr;
    if (snprintf(runtime_folders[0], kMaxSocketPath, "%s%s%s", is_relative ? here : "",
                 is_relative ? "/" : "", folder) >= static_cast<int>(kMaxSocketPath)) {
      runtime_folders[0][0] = '\0';
    }
    runtime_folders[1][0] = '\0';
  } else {
    snprintf(runtime_folders[0], kMaxSocketPath, "/tmp/planetrace-%u", geteuid());
    snprintf(runtime_folders[1], kMaxSocketPath, "%s", kSystemRuntimeFolder);
  }
  const char* uid = secure_getenv("PLANETRACE_DAEMON_UID");
  daemon_settings.named_uid = uid == nullptr ? 0 : static_cast<uid_t>(strtoul(uid, nullptr, 10));
}

bool CaptureIsRunning() {
  const int64_t now_ms = abi::ReadClockNs(CLOCK_REALTIME) / 1'000'000;
  return std::ranges::any_of(runtime_folders, [now_ms](const char* folder) {
    char path[kMaxSocketPath];
    struct stat sign {};
    return PathIn(folder, abi::kCaptureSignName, path) && stat(path, &sign) == 0 &&
           llabs(now_ms - sign.st_mtime * 1000) < abi::kCaptureSignLifeMs;
  });
}

bool Connection::Connect(const char* folder) {
  sockaddr_un address{.sun_family = AF_UNIX};
  if (!PathIn(folder, abi::kAgentSocketName, address.sun_path) ||
      access(address.sun_path, W_OK) != 0) {
    return false;
  }
  fd_ = static_cast<int>(syscall(SYS_socket, AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK, 0));
  if (fd_ >= 0 && (syscall(SYS_connect, fd_, &address, sizeof address) != 0 ||
                   !IsTrustedDaemon(fd_, folder, daemon_settings))) {
    Close();
  }
  return fd_ >= 0;
}

bool Connection::Open() {
  is_muted_ = false;
  for (const char* folder : runtime_folders) {
    if (!Connect(folder)) continue;
    connected_folder = folder;
    return true;
  }
  return false;
}

bool Connection::SendAside(const abi::Message& message, int fd) {
  const char* folder = connected_folder;
  Connection aside;
  if (folder == nullptr || !aside.Connect(folder)) return false;
  iovec bytes{const_cast<void*>(message.data()), message.size()};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof fd)] = {};
  msghdr packet{
      .msg_iov = &bytes, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
  cmsghdr* rights = CMSG_FIRSTHDR(&packet);
  rights->cmsg_len = CMSG_LEN(sizeof fd);
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  memcpy(CMSG_DATA(rights), &fd, sizeof fd);
  const bool was_sent = syscall(SYS_sendmsg, aside.fd_, &packet, MSG_NOSIGNAL) > 0;
  aside.Close();
  return was_sent;
}

void Connection::Close() {
  if (fd_ >= 0) CloseOwnFile(fd_);
  fd_ = -1;
}

bool Connection::Await(short event, int timeout_ms) const {
  pollfd wanted{fd_, event, 0};
  timespec patience{timeout_ms / 1000, timeout_ms % 1000 * 1'000'000L};
  const long ready = syscall(SYS_ppoll, &wanted, 1, &patience, nullptr, 0);
  // It fails under `ulimit -n 0`, and the caller must not spin then.
  if (ready < 0 && errno != EINTR) usleep(timeout_ms * 1000);
  return ready != 0;
}

bool Connection::Send(const abi::Message& message) const {
  constexpr int kPatienceMs = 1000;
  return !is_muted_ && Await(POLLOUT, kPatienceMs) &&
         syscall(SYS_sendto, fd_, message.data(), message.size(), MSG_NOSIGNAL, nullptr, 0) > 0;
}

Connection::Outcome Connection::Receive(abi::Message& message, int& fd, int timeout_ms) const {
  fd = -1;
  if (!Await(POLLIN, timeout_ms)) return Outcome::kNothing;

  iovec bytes{message.data(), abi::kMaxMessageBytes};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof fd)];
  msghdr received{
      .msg_iov = &bytes, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
  const long size = syscall(SYS_recvmsg, fd_, &received, 0);
  if (size < 0 && (errno == EINTR || errno == EAGAIN)) return Outcome::kNothing;
  if (size <= 0 || !message.SetReceivedSize(static_cast<size_t>(size))) return Outcome::kClosed;
  const cmsghdr* rights = CMSG_FIRSTHDR(&received);
  if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS &&
      rights->cmsg_len >= CMSG_LEN(sizeof fd)) {
    memcpy(&fd, CMSG_DATA(rights), sizeof fd);
  } else if ((received.msg_flags & MSG_CTRUNC) != 0) {
    fd = kLostFd;
  }
  return Outcome::kMessage;
}

}  // namespace planetrace::agent
