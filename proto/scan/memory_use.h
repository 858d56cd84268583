// Keeps the counters that show how much memory is in use, at a resolution that fits a fixed size.
#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "proto/scan/profile.h"
#include "proto/stream/event_stream.h"

namespace planetrace::report {

// For the stream of one process, or of one host.
class MemoryUse {
 public:
  static constexpr size_t kMaxPoints = 128;

  explicit MemoryUse(const Interval& selected) : selected_(selected) {}

  // For a chunk of a device's plane, which may say what card it is and how much memory that has.
  void AddCard(const Chunk& chunk);
  // For an event of a line of counters. They must come in the order of time.
  void AddCounter(const Event& sample);
  std::vector<MemorySeries> Finish();

 private:
  static constexpr size_t kMaxSeries = 64;

  struct Thinned : MemorySeries {
    void Add(const Point& point);
  };

  Thinned* SeriesOf(const std::string& gpu, const std::string& uuid);

  const Interval selected_;
  std::map<std::string, Thinned> series_;  // By the card's UUID, or else by its name.
};

// A card's counters are mostly in its host's stream. This gives them to the processes that use the
// card. `of_hosts` has an entry for each of Profile::hosts.
void ShareOutCardMemory(std::span<const std::vector<MemorySeries>> of_hosts, Profile& profile);

}  // namespace planetrace::report
