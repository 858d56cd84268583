#pragma once

#include <string>
#include <vector>

#include "server/outside/open_process.h"

namespace planetrace {

// What samples that this thread took of the process would lack, each with its cure.
std::vector<std::string> CheckSamplingFromOutside(const OpenProcess& process, pid_t pid);

}  // namespace planetrace
