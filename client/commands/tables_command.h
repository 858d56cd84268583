#pragma once

#include "client/commands/command.h"

namespace planetrace {

// Unlike the other commands, it is for the Python package to run, and not for people.
void AddTablesCommand(Program& program);

}  // namespace planetrace
