// Chooses and orders a table's rows. Totals are never changed by it.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/report/table.h"

namespace re2 {
class RE2;
}  // namespace re2

namespace planetrace::report {

// Regular expressions, any of which may match any part of a name.
class Patterns {
 public:
  static absl::StatusOr<Patterns> Compile(const std::vector<std::string>& expressions);

  bool empty() const { return expressions_.empty(); }
  bool Match(const std::string& name) const;

 private:
  std::vector<std::shared_ptr<const re2::RE2>> expressions_;
};

struct Arrangement {
  Patterns start;  // Matching rows become the roots.
  Patterns trim;   // Nothing below a matching row is shown.
  Patterns show;   // These two act on single rows, whose children move up.
  Patterns hide;
  int max_depth = 0;  // Levels shown; 0 is all.
  double min_time_ns = 0;
  std::string order_by;    // A column. If the table has none of that name, its own order.
  size_t top = 0;          // The first so many in that order, with their ancestors; 0 is all.
  bool condenses = false;  // For the code view: `top` rows as condense.h chooses them.
};

// A tree comes out depth first, with siblings in order.
void Arrange(const Arrangement& arrangement, Table& table);

}  // namespace planetrace::report
