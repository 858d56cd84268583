// Decides which processes a trace holds, and which events are whose.
//
// A trace from PyTorch has one process, under several pids: its own, one for each device, 0 for the
// frames of threads that ran no operator, and headings such as "Spans". A merged trace has all of
// these for each rank. A pid is a process if it runs operators. Every other pid goes to the process
// with the same rank in its name; else to the one that launched its correlation ids; else to the
// one before it in the file.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "client/import/trace/staged_trace.h"

namespace planetrace {

struct PlacedGroup {
  size_t index = 0;  // Into StagedTrace::groups.
  std::string plane_name;
  int64_t plane_id = 0;
  bool is_on_device = false;
  bool is_from_xla = false;  // It is an XPlane that JAX or TensorFlow wrote as JSON.
};

// One process, as far as one trace shows it.
struct TraceWindow {
  std::shared_ptr<StagedTrace> trace;
  int main_pid = 0;  // An index into StagedTrace::pids.
  std::vector<PlacedGroup> groups;

  int32_t pid = 0;
  std::string command;
  int32_t rank = -1;
  bool has_rank_from_name = false;
  bool is_worker = false;
  bool is_from_xla = false;
  bool shares_trace = false;
  bool is_first_in_trace = false;  // It accounts for the events that the trace lost.

  uint64_t events = 0;
  bool has_device = false;
  IntegerRange time_ns;  // In the trace's time.
  IntegerRange correlations;
  IntegerRange sequence_numbers;
  IntegerRange steps;
};

// Never empty.
std::vector<TraceWindow> FindTraceProcesses(const std::shared_ptr<StagedTrace>& trace);

// For a trace whose events, those of devices too, all have the pid of their process.
std::vector<TraceWindow> WindowOfEachPid(const std::shared_ptr<StagedTrace>& trace);

// Gives the traces that state no rank the one that RanksFromNames finds.
void TakeRanksFromNames(std::vector<TraceWindow>& windows);

}  // namespace planetrace
