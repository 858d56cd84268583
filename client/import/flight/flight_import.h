// Imports the dumps of PyTorch's flight recorder, as pickles or as JSON.
#pragma once

#include <deque>

#include "absl/functional/function_ref.h"
#include "client/import/flight/flight_reader.h"
#include "client/import/imported_host.h"
#include "client/import/input_file.h"

namespace planetrace {

// What a dump means depends on the others of its run, so all are added before any is converted.
// Meanwhile their entries wait in a scratch file.
class FlightImport {
 public:
  // `origin` is any number of the caller's.
  absl::Status Add(InputFile& input, size_t origin);

  // Gives a host for each dump.
  void Convert(absl::FunctionRef<void(size_t origin, absl::StatusOr<ImportedHost>)> take);

 private:
  struct Staged : FlightDump {
    size_t origin = 0;
    uint64_t offset = 0;  // In the scratch file: its entries, and then its texts.
    size_t entry_count = 0;
    size_t text_bytes = 0;
  };

  absl::Status Stash(Staged& dump);
  absl::StatusOr<FlightDump> Restore(const Staged& staged) const;

  FlightMemberLists lists_;
  std::deque<Staged> dumps_;
  File scratch_;
};

}  // namespace planetrace
