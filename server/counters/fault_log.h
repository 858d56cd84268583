#pragma once

#include <map>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "server/counters/collector.h"

namespace planetrace {

// Turns readings into the events of proto/xplane/faults.h, in bounded memory.
//
// The first reading of a total is only a baseline, and so is one that is lower than the last. One
// kind of fault from one source gives about one event a second at most: errors that come faster
// add to the last event's count, and a condition that returns within a second is one span.
class FaultLog {
 public:
  static constexpr size_t kMaxWatched = 16384;  // Kinds of fault, times their sources.

  explicit FaultLog(ChunkDelivery deliver) : deliver_(std::move(deliver)) {}

  // `follows_gap` says that the source was not being read until now, so its totals start anew.
  void Add(int64_t time_ns, const Readings& readings, bool follows_gap = false);
  // Delivers the events that are complete, and what there is of each open span that has been kept
  // back for `patience_ns`. `busy_uuids` are the cards with traced work.
  void Flush(int64_t now_ns, const std::set<std::string>& busy_uuids, int64_t patience_ns = 0);
  // How many sources and events it remembers.
  size_t size() const;

 private:
  struct Event {
    int64_t start_ns = 0;
    int64_t end_ns = 0;
    uint64_t amount = 0;  // Errors, or nanoseconds lost.
    bool is_continued = false;
    std::set<uint32_t> process_ids;
  };
  // One kind of fault from one source.
  struct Watch {
    FaultReading last;  // For a total, the reading that the next one is compared with.
    int64_t last_ns = 0;
    bool has_worked = false;
    bool holds = false;   // Whether the condition held at the last reading.
    int64_t line_id = 0;  // 0 until it has a span.
    std::optional<Event> open_span;
    std::vector<Event> events;
  };
  using Key = std::tuple<absl::string_view, std::string, absl::string_view, uint32_t>;

  void Add(int64_t time_ns, FaultReading reading, bool follows_gap);
  static void AddErrors(Watch& watch, int64_t time_ns, uint64_t count, const FaultReading& reading);
  void ExtendSpan(Watch& watch, const Event& part, const FaultReading& reading);
  static void CloseSpan(Watch& watch);
  static void WritePiece(Watch& watch);
  bool IsInUse(const Card& card, int64_t time_ns, const std::set<std::string>& busy_uuids) const;

  const ChunkDelivery deliver_;
  std::map<Key, Watch> watches_;
  // By PCI address, which the instances of a card under MIG share with it.
  std::map<std::string, Card> cards_;
  std::map<std::string, int64_t> held_ns_;
  uint64_t unwatched_ = 0;
  int64_t last_line_id_ = 0;
};

}  // namespace planetrace
