#pragma once

#include <optional>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "server/agents/agent.h"
#include "server/agents/shared_buffer.h"
#include "server/convert/process_converter.h"
#include "server/recording/process_outcome.h"
#include "server/recording/subscriber.h"

namespace planetrace {

// One subscriber's part in one recording: its exchange with the agent (see tracer/abi/messages.h),
// and the count of what it got and lost. Only the recording's thread uses it.
class Subscription {
 public:
  using Stage = Subscriber::Stage;

  Subscription(Agent& agent, const SubscriptionRequest& request);

  const SubscriptionRequest& request() const { return request_; }
  Window window() const { return request_.subscriber->window(); }
  // Whether it is given chunks.
  bool is_following() const { return is_following_; }
  uint64_t serial() const { return serial_; }
  std::optional<uint32_t> account_index() const { return account_index_; }
  bool has_sent_start() const { return has_sent_start_; }
  bool has_sent_stop() const { return stop_sent_ns_ != kNeverNs; }
  bool agent_has_stopped() const { return facts_.has_stopped; }
  // When the agent began to record for it, or kNeverNs.
  int64_t StartedNs(const TickScale& scale);

  // Either of these comes first. With no index, the buffer's own header is the account. The memfd
  // goes with the first subscription of a buffer.
  void Refuse(std::string reason);
  void SendPrepare(uint64_t serial, SharedBuffer& buffer, std::optional<uint32_t> account_index,
                   const UniqueFd& memfd, bool has_sized_buffer);

  // Takes the agent's answers, keeps the account's window up to date, and sends kStart when due.
  void Follow(int64_t now_ns, const TickScale& scale);
  bool IsDueToStop(int64_t now_ns) const;
  void SendStop(int64_t now_ns);
  // Takes the agent's answer to kStop, if it has come. True once the agent has written all that it
  // is going to, or is no longer worth waiting for.
  bool PollForEnd(int64_t now_ns);
  // When it next has something to do, if the agent says nothing.
  int64_t NextDueNs(int64_t now_ns) const;

  void Take(SharedChunk& chunk);
  void Count(Irregularity kind, Selection needs, std::optional<Span> span, int64_t now_ns);
  void InheritLosses(const Subscription& earlier);
  // Takes what only a window that has closed can be given.
  void TakeLast(ProcessConverter& converter, int64_t buffer_first_full_ns);

  void ReportProgress(const TickScale& scale);
  // The final report, which the recording hands over once it has let go of the buffer.
  v1::Process Outcome(const TickScale& scale, const std::string& corruption);

 private:
  void Announce(const Chunk& chunk);
  void RememberLines(const Chunk& chunk);
  void RenameLines(const ThreadNames& names);
  void TakeAlone(const ConvertedChunk& converted);
  v1::Process Describe(const TickScale& scale);

  Agent& agent_;
  const SubscriptionRequest request_;
  uint64_t serial_ = 0;
  const SharedBuffer* buffer_ = nullptr;
  std::optional<uint32_t> account_index_;
  abi::Header* account_ = nullptr;  // The job can write to it at any time.

  Stage stage_ = Stage::kPreparing;
  bool is_following_;
  bool has_sent_start_ = false;
  int64_t started_ns_ = kNeverNs;
  int64_t first_sample_ns_ = kNeverNs;  // When a brief one was first seen to have samples.
  int64_t stop_sent_ns_ = kNeverNs;
  int64_t departed_ns_ = kNeverNs;
  ProcessFacts facts_;

  absl::flat_hash_set<std::string> announced_planes_;
  // A hash of the name that each of the host's lines was last stored under.
  absl::flat_hash_map<std::pair<int64_t, LineKind>, size_t> stored_line_names_;
};

}  // namespace planetrace
