#pragma once

#include <string>
#include <vector>

#include "client/import/imported_host.h"
#include "client/import/input_file.h"

namespace planetrace {

// One host, from an XSpace and any parts that continue it. With no `name`, it is named as the file
// says. A cut or damaged file gives what can be read, and makes the process partial.
absl::StatusOr<ImportedHost> ConvertXSpace(std::vector<InputFile>& parts, const std::string& name);

// The same as a session of its own. It fails unless all of the XSpace can be read.
absl::StatusOr<Session> ImportXSpace(std::vector<InputFile>& parts, const std::string& name);

}  // namespace planetrace
