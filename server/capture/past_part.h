#pragma once

#include <functional>
#include <map>
#include <vector>

#include "server/capture/process_filter.h"
#include "server/history/history.h"

namespace planetrace {

// The part of a capture that comes from the history: see history.h. Any thread may use it.
class PastPart {
 public:
  // Appends a frame to the capture's spool.
  using Store = std::function<absl::Status(absl::string_view frame)>;

  // `shift_ns` leads from the daemon's clock to the capture's.
  PastPart(History& history, const v1::PrepareRequest& request, const ProcessFilter& filter,
           int64_t now_ns, int64_t shift_ns, Store store);

  // The earliest time of which the history has any of what the capture wants.
  int64_t reach_ns() const { return reach_ns_; }

  // Before the window is set: has the history store the counters that it has read.
  void FlushCounters() { history_.FlushCounters(); }
  // For the thread of the process's recording, just before it first delivers to the capture.
  void Claim(uint32_t process_id, Window window);
  // Stores what has been claimed, which takes a while, so it is for the capture's own thread. Once
  // the capture `is_over`, it also takes the processes that no recording claimed, since they have
  // ended or could not join. False if that must wait for the last events of one.
  bool Advance(Window window, bool is_over);

  // Adds the past to a report of what the capture's own subscriptions got.
  void AddTo(v1::Host& host) const;

 private:
  struct Share {
    Excerpt excerpt;  // Its frames go once they are stored.
    // Set if no recording claimed it. Once it has ended, this counts in place of the capture's own.
    std::optional<v1::Process> report;
    bool has_ended = false;
    uint64_t events = 0;
    uint64_t samples = 0;
    uint64_t unspooled = 0;
    std::string spool_error;
  };

  bool IsWanted(const RememberedProcess& remembered) const;
  bool IsWanted(const KeptFrame& frame) const;
  std::string ReachNote(int64_t now_ns) const;
  void ClaimTheRest(Window window);
  void StoreClaimed(Window window);
  void StoreFrame(uint32_t process_id, KeptFrame frame, Window window);
  static void AddShare(const Share& share, v1::Process& process);

  History& history_;
  const v1::PrepareRequest& request_;
  const ProcessFilter& filter_;
  const int64_t shift_ns_;
  const Store store_;
  const int64_t reach_ns_;
  const std::string reach_note_;  // Empty if it reaches as far as was asked.
  bool has_claimed_host_ = false;

  mutable absl::Mutex mutex_;
  std::map<uint32_t, Share> shares_ ABSL_GUARDED_BY(mutex_);  // By the process's id.
};

}  // namespace planetrace
