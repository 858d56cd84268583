// Turns some processes of one host into the rows of all six tables.
#pragma once

#include <array>
#include <set>
#include <span>
#include <string>

#include "client/tables/chunk_tables.h"
#include "client/tables/outline_tables.h"

namespace planetrace::tables {

class TableSet {
 public:
  explicit TableSet(Channel& channel);

  std::array<ProcessTable*, 6> all() {
    return {&events_, &samples_, &steps_, &collectives_, &counters_, &processes_};
  }

  // Sends the rows of the tables with those names. What is missing becomes a warning of `host`.
  void Convert(HostSession& host, std::span<const v1::Process> processes,
               const std::set<std::string>& names);

 private:
  void AddProcess(HostSession& host, const ProcessOutline& process,
                  const std::set<std::string>& names);

  EventsTable events_;
  SamplesTable samples_;
  StepsTable steps_;
  CollectivesTable collectives_;
  CountersTable counters_;
  ProcessesTable processes_;
};

}  // namespace planetrace::tables
