#pragma once

#include <unistd.h>

#include <string>

#include "proto/base/text.h"

namespace planetrace {

// This machine's host name, as valid UTF-8.
inline std::string MachineName() {
  char name[256] = "";  // POSIX allows 255 bytes, and does not terminate a name that it cuts.
  gethostname(name, sizeof name - 1);
  return ValidUtf8(name);
}

}  // namespace planetrace
