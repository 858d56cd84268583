#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "proto/base/contract.h"

namespace planetrace {

enum class IncidentKind { kSlowStep, kHang, kDeath };  // The least grave first.

struct Incident {
  uint64_t id = 0;
  IncidentKind kind = IncidentKind::kSlowStep;
  int64_t time_ns = 0;  // When it began, by the client's clock.
  std::string job;
  std::string summary;
  std::optional<int64_t> step;
  // The process that died first. A hang or a slow step shows in every rank, so it names none: who
  // is at fault is for the report to say.
  std::string host;
  int32_t pid = 0;
  int32_t rank = kNoRank;
  uint64_t repeats = 0;  // Later events that belong to it, or are just like it.
  // From the report on its session.
  std::string session;
  std::string finding;
};

// "slow_step", "hang" or "death".
std::string NameOf(IncidentKind kind);
// One line, without its end.
std::string IncidentAsJson(const Incident& incident);
// Each is "PLANETRACE_NAME=value".
std::vector<std::string> IncidentAsVariables(const Incident& incident);

}  // namespace planetrace
