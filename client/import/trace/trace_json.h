// Chrome's trace JSON, as a stream of flat records.
//
// Each record is parsed by itself, so damage costs only the records that it touches, and a cut file
// gives all that it holds. Only a record that fails to parse is looked at a second time.
#pragma once

#include <string>

#include "absl/functional/function_ref.h"
#include "client/import/input_file.h"
#include "client/import/json/json_object.h"
#include "client/import/json/json_repair.h"

namespace planetrace {

enum class TraceSection {
  kEvent,
  kDevice,           // An entry of "deviceProperties".
  kDistributedInfo,  // PyTorch's rank, world size and process groups.
  kValue,            // A top-level number or string, as a record with one field.
  kNextTrace,        // Another document follows in the same file. It has no fields.
};

struct JsonRecord {
  TraceSection section = TraceSection::kEvent;
  JsonFields fields;
  JsonFields args;
  JsonLoss loss = JsonLoss::kNothing;  // With kEvent, the fields are those that could be read.
  bool was_repaired = false;
};

// What was wrong with a file, beyond what its records say.
struct TraceFaults {
  bool is_cut = false;
  uint64_t size = 0;
  // Bytes among the events that belong to none of them, and may once have been any number.
  uint64_t stray_bytes = 0;
  bool skipped_metadata = false;
  bool has_invalid_json = false;  // Among the events. Without it, the faults are of meaning only.
  bool has_event_list = false;    // It has the key "traceEvents", so it was meant to be a trace.
  std::string first;              // "at byte 17: Invalid value."
};

// Reads an object with "traceEvents", an array of events whose closing bracket is optional, events
// on lines of their own, or several of these in a row. Fails only if the file cannot be read or
// `take` fails.
absl::StatusOr<TraceFaults> ReadTraceJson(InputFile& input,
                                          absl::FunctionRef<absl::Status(const JsonRecord&)> take);

}  // namespace planetrace
