// One rank's dump of PyTorch's flight recorder: a ring of its latest collectives and transfers, the
// members of its groups (`pg_config`), and how far it has come in each (`pg_status`).
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "proto/base/contract.h"

namespace planetrace {

inline constexpr int64_t kNotInDump = -1;

// It is trivially copyable, so that it can wait in a file.
struct FlightEntry {
  enum class Kind : uint8_t { kCollective, kSend, kReceive, kEndOfBatch };
  enum class State : uint8_t {
    kOpen,
    kFinished,
    kFailed,
    // PyTorch stopped following it without seeing it finish. Older versions of gloo say only that
    // of a collective that ended, well or not. A backend that reports no ends says it at once.
    kRetired,
  };

  int64_t record = kNotInDump;  // Counts the process's entries from 0.
  int64_t created_ns = 0;
  int64_t timeout_ns = 0;
  int64_t sequence = kNotInDump;           // How many collectives the group has had, this included.
  int64_t transfer_sequence = kNotInDump;  // The same for transfers, with all peers together.
  int64_t bytes = kNotInDump;
  double duration_ms = kNotInDump;
  uint32_t group = 0;  // In FlightDump::groups.
  // These five index FlightDump::texts.
  uint32_t name = 0;
  uint32_t type = 0;
  uint32_t frames = 0;
  uint32_t call_site = 0;
  uint32_t thread = 0;
  int32_t peer = kNotInDump;
  Kind kind = Kind::kCollective;
  State state = State::kOpen;
  bool is_p2p = false;
  bool needs_all = false;  // It cannot finish before all members have entered it.

  bool is_transfer() const { return kind == Kind::kSend || kind == Kind::kReceive; }
};

struct FlightMembers {
  std::vector<int> ranks;
  std::string text;  // For the stat `group_ranks`.
  int highest = 0;
};

// The sends to one peer, or the receives from it.
struct FlightChannel {
  int64_t count = 0;
  int64_t last_ns = 0;
  // When the process issued whatever followed the transfer before the last. 0 if there was none.
  int64_t previous_over_ns = 0;
  int64_t timeout_ns = 0;
  bool may_be_open = false;  // The last is kRetired, and only transfers follow it.
  bool is_open = false;      // Its peer's dump does not show the other half.
};

struct FlightGroup {
  std::string name;
  bool is_default = false;
  std::shared_ptr<const FlightMembers> members;  // Null if they are not known.
  int32_t own_index = kNotInDump;
  int64_t local_id = kNotInDump;  // `pg_id`, which differs between members.
  uint64_t communicator = 0;

  // From its entries, and later from its status too.
  int64_t last_entered = kNotInDump;
  int64_t last_finished = kNotInDump;
  int64_t last_finished_by_all = kNotInDump;  // The last finished one that `needs_all`.
  int64_t retired_deadline_ns = 0;            // When the last kRetired collective would time out.
  int64_t first_failed = INT64_MAX;           // kRetired collectives from this number on failed.
  bool has_transfers = false;
  bool has_unnamed_peer = false;
  // Its collectives' numbers count transfers too, as in old versions, so members' differ.
  bool counts_transfers = false;
  std::map<std::pair<int32_t, FlightEntry::Kind>, FlightChannel> channels;  // By peer.
};

// NCCL gives the number of whichever came last, a collective or a transfer, each by its own count.
// Backends that are recorded through PyTorch's hooks count both together, from 0.
struct FlightStatus {
  int64_t enqueued = 0;
  int64_t completed = 0;
};

struct FlightDump {
  std::filesystem::path path;
  int64_t file_ns = 0;  // When the file was last written. 0 for a pipe.
  int32_t rank = kNoRank;
  std::string backend;
  std::vector<FlightGroup> groups;
  std::map<int64_t, FlightStatus> statuses;  // By FlightGroup::local_id.

  std::vector<FlightEntry> entries;
  std::vector<std::string> texts = {""};

  // The earliest and the latest time in it. Both are 0 if it has no entries.
  int64_t start_ns = 0;
  int64_t stop_ns = 0;
  bool was_written_at_stop = false;
  int64_t deadline_ns = INT64_MAX;  // When the first of its open entries times out.
  bool has_failure = false;
  int64_t usual_pause_ns = 0;  // A time between two entries that the ring shows again and again.

  bool is_whole = false;       // It has every entry since the process began.
  bool shows_nothing = false;  // It has no entry, and no status says that there has been one.
  uint64_t overwritten_entries = 0;
  uint64_t batched_entries = 0;  // They are part of another's event.
  uint64_t broken_entries = 0;
};

}  // namespace planetrace
