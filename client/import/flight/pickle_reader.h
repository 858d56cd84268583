// Reads Python's pickle format, protocols 2 to 5, as data.
//
// A pickle is a program for a stack machine, and some of its instructions import and call whatever
// they name. This reader has only those that build numbers, texts, bytes, lists, tuples, sets and
// dictionaries. It refuses a file with any other.
#pragma once

#include "client/import/flight/data_tree.h"

namespace planetrace {

bool StartsAsPickle(absl::string_view head);

// An error's message continues the words "FILE is".
absl::StatusOr<DataTree> ReadPickle(absl::string_view bytes);

}  // namespace planetrace
