/* Waits until the daemon's history records it, takes five steps, and is killed. */

#include <gnu/libc-version.h>
#include <planetrace/planetrace.h>
#include <signal.h>
#include <string.h>
#include <unistd.h>

int main(void) {
  while (!planetrace_enabled(PLANETRACE_LEVEL_COARSE)) usleep(10000);
  const char* const version = gnu_get_libc_version();
  for (int step = 0; step < 5; ++step) {
    const planetrace_arg number = {.key = "", .type = PLANETRACE_ARG_STEP, .value.as_int = step};
    const planetrace_handle scope =
        planetrace_begin_named(PLANETRACE_LEVEL_COARSE, version, strlen(version), &number, 1);
    usleep(20000);
    planetrace_end(scope);
  }
  raise(SIGKILL);
}
