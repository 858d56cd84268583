// A source of counters and faults, as the sampler sees it.
#pragma once

#include <sys/types.h>

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "proto/xplane/chunk.h"

namespace planetrace {

using ChunkDelivery = std::function<void(const Chunk& chunk, uint32_t process_id)>;

// What an agent has read of its own process's /proc/PID/io.
struct IoTotals {
  uint32_t time_ms = 0;             // On a clock of its own, which wraps around.
  std::array<uint64_t, 4> bytes{};  // In the order of abi::kIoKeys.
};

struct SampledProcess {
  uint32_t id = 0;
  pid_t pid = 0;  // In the daemon's pid namespace, or 0 if it has none there.
  // Set if the daemon may not read that file itself. Any thread may call it.
  std::function<std::optional<IoTotals>()> io_from_agent;
};

struct Reading {
  std::string name;  // With its unit, like "power (W)". XProf takes a name with a colon for an op.
  double value = 0;
  bool is_total = false;  // It only grows, and what is shown is its growth in a second.
  bool is_rare = false;   // Left out until it is first other than 0.
};

struct Card {
  uint32_t index = 0;
  std::string uuid;
  bool is_held = false;           // A captured process has a context on it.
  std::vector<uint32_t> holders;  // The ids of those processes.
  std::string pci_address;  // As the driver logs it, like "0000:3b:00". Empty if it is not known.
};

// What was read of something that can go wrong. FaultLog decides whether it has.
struct FaultReading {
  enum class Form : uint8_t {
    kErrors,      // `value` errors have happened since the last reading.
    kErrorTotal,  // `value` errors have happened so far.
    kCondition,   // It holds now, unless `value` is 0.
    kOutage,      // The same, but only of what has been seen to work: an unused link is down too.
    kStallTotal,  // `value` nanoseconds have been lost so far.
  };

  absl::string_view name;  // One of proto/xplane/faults.h.
  Form form = Form::kErrors;
  uint64_t value = 0;
  std::string source;        // For a card, only the part of it, if any: "link 7".
  absl::string_view reason;  // Constant text.
  std::optional<Card> card;
  std::optional<uint32_t> xid;
  bool is_from_kernel_log = false;    // Then `card` has only its address.
  std::vector<uint32_t> process_ids;  // Whom it concerns. Empty for the host.
};

// What was read of one process, of one card, or with neither of the host.
struct Readings {
  uint32_t process_id = 0;
  std::optional<Card> card;
  std::vector<Reading> values;
  std::vector<FaultReading> faults;  // Each says for itself what it is of.
};

// Lives on a thread of its own, so it may block for ever. What it cannot read it leaves out.
class Collector {
 public:
  virtual ~Collector() = default;
  virtual std::vector<Readings> Collect(const std::vector<SampledProcess>& processes) = 0;
};

}  // namespace planetrace
