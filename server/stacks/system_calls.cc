#include "server/stacks/system_calls.h"

#include <sys/syscall.h>

namespace planetrace {

absl::string_view SystemCallName(int number) {
  switch (number) {
    // The build makes a case of each call that <sys/syscall.h> has.
#include "system_call_cases.inc"
    default:
      return "";
  }
}

}  // namespace planetrace
