// Parts of a name that change from one process or run to the next, though the code is the same.
#pragma once

#include <string>

namespace planetrace::analysis {

// "<Loader object>" for "<Loader object at 0x7f3a10>".
std::string WithoutAddresses(std::string name);

// Blanks out the names that Python's tempfile makes up, and the pid in a Jupyter kernel's folder.
std::string WithoutTemporaryNames(std::string name);

// Blanks out those, and the hashes and counters of notebook cells and of generated code. Different
// code can have one stable name, so it only serves to pair rows whose own names found no partner.
std::string StableName(std::string name);

}  // namespace planetrace::analysis
