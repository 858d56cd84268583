/* A program of this machine that becomes qemu, running the AArch64 program OWN_PATH.aarch64. So
 * tests and `planetrace run` can start that program without the kernel's binfmt_misc.
 *
 * It is linked statically, since LD_PRELOAD names an AArch64 library. */

#define _GNU_SOURCE
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int main(int argc, char** argv) {
  static char program[PATH_MAX + sizeof ".aarch64"];
  if (readlink("/proc/self/exe", program, PATH_MAX) < 0) return 127;
  strcat(program, ".aarch64");

  char** words = calloc(argc + 16, sizeof *words);
  if (words == NULL) return 127;
  /* The default processor signs pointers, which is very slow to emulate. */
  char* const options[] = {QEMU, "-L", SYSROOT, "-cpu", "neoverse-n1", "-0", argv[0]};
  char** next = mempcpy(words, options, sizeof options);
  /* It is for the program's loader, not for qemu's. */
  if (getenv("LD_PRELOAD") != NULL) {
    *next++ = "-E";
    if (asprintf(next++, "LD_PRELOAD=%s", getenv("LD_PRELOAD")) < 0) return 127;
    unsetenv("LD_PRELOAD");
  }
  *next++ = program;
  memcpy(next, argv + 1, argc * sizeof *argv);
  execv(QEMU, words);
  perror(QEMU);
  return 127;
}
