// Fuzz targets for the files that a user names as inputs, and what their tests share.
#pragma once

#include <map>
#include <ostream>
#include <string>
#include <tuple>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "proto/session.pb.h"

namespace planetrace {

struct ImportOutcome {
  struct Event {
    std::string name;
    int64_t duration_ps = 0;

    bool operator==(const Event&) const = default;
    bool operator<(const Event& other) const {
      return std::tie(name, duration_ps) < std::tie(other.name, other.duration_ps);
    }
    friend std::ostream& operator<<(std::ostream& out, const Event& event) {
      return out << event.name << " " << event.duration_ps;
    }
  };

  v1::Manifest manifest;
  std::vector<Event> events;   // Sorted.
  std::vector<Event> samples;  // Their rows.
  // Samples by their stack, as "function|file|line;" for each frame.
  std::map<std::string, uint64_t> stacks;
  uint64_t dropped = 0;
  bool is_complete = false;
};

// Imports a file with that content and reads all its events. Aborts if the session contradicts
// itself, as when its account differs from what is read.
absl::StatusOr<ImportOutcome> ImportBytes(absl::string_view content);
// The same for several files, whose names end in 0, 1 and so on.
absl::StatusOr<ImportOutcome> ImportFiles(const std::vector<std::string>& contents);

// Returns how much of `text` PlainJsonParser takes. Aborts if JsonObjectParser reads that
// otherwise.
size_t ParsePlainAndGeneralJson(absl::string_view text);

inline constexpr absl::string_view kNsightTablesSql = R"(
  CREATE TABLE StringIds (id INTEGER PRIMARY KEY, value);
  CREATE TABLE CUPTI_ACTIVITY_KIND_KERNEL (
    start, end, globalPid, deviceId, streamId, correlationId, demangledName);
  CREATE TABLE CUPTI_ACTIVITY_KIND_RUNTIME (start, end, globalTid, correlationId, nameId);
  CREATE TABLE NVTX_EVENTS (start, end, globalTid, eventType, text, textId, binaryData);)";
// The file that those statements make, up to the first that fails, with pages of 512 bytes.
std::string DatabaseFromSql(const std::string& sql);

void FuzzPlainJson(absl::string_view input);
void FuzzNsightRows(absl::string_view input);
void FuzzDatabases(absl::string_view input);
void FuzzSpeedscope(absl::string_view input);
void FuzzFoldedStacks(absl::string_view input);
void FuzzTraces(absl::string_view input);
void FuzzXSpaces(absl::string_view input);
void FuzzManifests(absl::string_view input);
void FuzzFlightDumps(absl::string_view input);

}  // namespace planetrace
