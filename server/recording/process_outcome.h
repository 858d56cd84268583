// Says what became of a process in a capture, in words that a user can act on.
#pragma once

#include <map>
#include <string>

#include "proto/session.pb.h"
#include "server/agents/agent.h"
#include "server/convert/plane_output.h"
#include "tracer/abi/shared_memory.h"

namespace planetrace {

// What the daemon knows, beside what the agent has put in the capture's account.
struct ProcessFacts {
  bool is_latecomer = false;
  bool is_brief = false;
  bool is_standing = false;
  bool opens_in_past = false;
  bool is_final = false;
  uint32_t buffer_bytes = 0;
  bool shares_buffer = false;    // An earlier capture set it up.
  bool has_other_size = false;   // Than the user asked for.
  bool was_full_before = false;  // The buffer was, before the window opened.
  std::string failure;           // Why it could not take part.
  std::string corruption;        // What was wrong in its shared memory.
  bool has_begun = false;
  int64_t late_ns = 0;  // From the start of the window to when it began.
  bool traces_gpu = false;
  bool has_stopped = false;
  bool is_frozen = false;
  Agent::Departure departure = Agent::Departure::kNone;
  bool left_in_window = false;
  uint64_t events = 0;
  uint64_t unspooled = 0;
  uint64_t samples = 0;
  uint64_t unspooled_samples = 0;
  std::string spool_error;
  std::map<Irregularity, uint64_t> irregular;
  int64_t unseen_gpu_ns = 0;  // How long a GPU ran work that was launched before CUPTI attached.
};

// The part of DescribeOutcome that also holds for a process that is read from outside.
void DescribeSamples(const ProcessFacts& facts, v1::Process& process);
// Fills in the status, reason, notes and counts. `account` is null if the process never had one.
void DescribeOutcome(const ProcessFacts& facts, const abi::Header* account, v1::Process& process);

}  // namespace planetrace
