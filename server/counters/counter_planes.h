#pragma once

#include <deque>
#include <map>
#include <set>
#include <string>

#include "proto/xplane/chunk_builder.h"
#include "server/counters/collector.h"

namespace planetrace {

// Turns readings into chunks, in bounded memory.
//
// XProf takes any GPU plane for a device of the job's. So only a card with traced work gets one.
// A card that a captured process merely holds goes among the host's counters, and others nowhere.
class CounterPlanes {
 public:
  static constexpr size_t kMaxSeries = 512;  // Shown for each process and card, and for the host.

  // With `cards_go_to_holders`, a held card's counters are among those processes' and not the
  // host's.
  explicit CounterPlanes(ChunkDelivery deliver, bool cards_go_to_holders = false)
      : deliver_(std::move(deliver)), cards_go_to_holders_(cards_go_to_holders) {}

  void Add(int64_t time_ns, const Readings& readings);
  // `busy_uuids` are the cards with traced work. That is delivered late, so the samples of other
  // cards are kept back until they are `patience_ns` old.
  void Flush(int64_t now_ns, const std::set<std::string>& busy_uuids, int64_t patience_ns = 0);
  // How many processes, cards, counters and samples it remembers.
  size_t size() const;

 private:
  struct Sample {
    int64_t time_ns = 0;
    std::string name;
    double value = 0;
  };
  struct Total {
    int64_t time_ns = 0;
    double value = 0;
  };
  struct Subject {
    std::optional<Card> card;
    std::vector<uint32_t> owners = {0};  // Whose counters a held card's go among.
    bool is_announced = false;
    std::optional<int64_t> held_ns;  // When a captured process was last seen to hold the card.
    std::map<std::string, Total> totals;
    std::map<std::string, int64_t> shown;  // With the time of each one's last sample.
    std::deque<Sample> samples;
  };

  static void Write(const std::deque<Sample>& samples, ChunkBuilder& plane);
  void FlushCard(Subject& subject);
  void MoveToHost(Subject& subject, int64_t now_ns, int64_t patience_ns);

  const ChunkDelivery deliver_;
  const bool cards_go_to_holders_;
  std::map<uint32_t, Subject> processes_;  // 0 is the host.
  std::map<uint32_t, Subject> cards_;
};

}  // namespace planetrace
