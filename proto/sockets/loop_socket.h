#pragma once

#include <functional>
#include <string>

#include "absl/strings/string_view.h"
#include "proto/base/address.h"
#include "proto/sockets/socket_loop.h"

namespace planetrace {

// A stream socket that never blocks. It belongs to its loop's thread.
//
// Each call has one answer, and nothing is read unasked. So a copier that asks for the next piece
// only when the last has been written holds one piece at most, and a slow reader slows its own
// writer alone. Destroying the socket cancels its callbacks, and any of them may do so.
class LoopSocket {
 public:
  LoopSocket(SocketLoop& loop, UniqueFd fd);

  // `done` gets 0 or an errno. It may be called before this returns.
  void Connect(const SocketAddress& address, absl::Duration timeout,
               std::function<void(int error)> done);

  // `done` gets up to 64 KiB, which last until it returns, or nothing if the connection has ended.
  void Read(std::function<void(absl::string_view data)> done);

  // Sends `data` after all that was written before. `done`, which replaces any earlier one unless
  // it is null, is called when nothing is left to send, perhaps before this returns. Bytes for a
  // peer that has gone are dropped: Read reports its end, after all that it had sent.
  void Write(absl::string_view data, std::function<void()> done);

 private:
  void Flush();

  const UniqueFd fd_;
  SocketWait readable_;
  SocketWait writable_;
  std::string unsent_;
  std::function<void()> on_sent_;
};

}  // namespace planetrace
