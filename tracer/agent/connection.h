#pragma once

#include "tracer/abi/messages.h"

namespace planetrace::agent {

// Where the daemon is and who may run it. Call it only where the job cannot be in setenv.
void ReadDaemonSettingsFromEnvironment();

// Whether a daemon says that it is running a capture. Takes no descriptor.
bool CaptureIsRunning();

// The socket to the daemon. Only the control thread may use it, in its own table of descriptors.
class Connection {
 public:
  enum class Outcome { kMessage, kNothing, kClosed };

  // Stands for a descriptor that was sent, but for which the process's limit left no room.
  static constexpr int kLostFd = -2;

  // False if no daemon that this process trusts is listening.
  bool Open();
  // Sends nothing more until the next Open.
  void Mute() { is_muted_ = true; }
  void Close();

  // False if the daemon has not made room for it within a second.
  bool Send(const abi::Message& message) const;
  // `fd` is the descriptor that came with the message, kLostFd, or -1 if none was sent.
  Outcome Receive(abi::Message& message, int& fd, int timeout_ms) const;

  // Sends a message and `fd` to the daemon of the last Open, over a connection of their own. It
  // never waits, and is for any thread that does not share the job's table of descriptors.
  static bool SendAside(const abi::Message& message, int fd);

 private:
  bool Connect(const char* folder);
  bool Await(short event, int timeout_ms) const;

  int fd_ = -1;
  bool is_muted_ = false;
};

}  // namespace planetrace::agent
