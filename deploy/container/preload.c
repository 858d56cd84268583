// Usage: planetrace-preload AGENT OUTPUT
//
// Runs once in the job's own image, and writes the file that the job then gets as
// /etc/ld.so.preload: what the image has there, and the agent if the image can load it. glibc reads
// that file as well as LD_PRELOAD, so the variable stays as the image set it, or unset.
//
// It is linked statically, since the image may have any libc or none. It never fails, since an init
// container that fails keeps the job from starting.
#include <stdbool.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#if defined(__x86_64__)
static const char kLoader[] = "/lib64/ld-linux-x86-64.so.2";
#elif defined(__aarch64__)
static const char kLoader[] = "/lib/ld-linux-aarch64.so.1";
#endif

// A glibc that is too old would refuse to start any program. Asked only to list the agent's
// libraries, its loader complains of each version that it lacks, and may still exit with 0.
static bool CanLoad(const char* agent) {
  int complaints[2];
  if (pipe(complaints) != 0) return false;
  const pid_t child = fork();
  if (child == 0) {
    dup2(complaints[1], STDERR_FILENO);
    char* const no_variables[] = {NULL};
    execle(kLoader, kLoader, "--list", agent, NULL, no_variables);
    _exit(127);
  }
  close(complaints[1]);
  bool has_complained = false;
  char text[4096];
  for (ssize_t size; (size = read(complaints[0], text, sizeof text)) > 0;) {
    fwrite(text, 1, size, stderr);
    has_complained = true;
  }
  int status = -1;
  return child > 0 && waitpid(child, &status, 0) == child && status == 0 && !has_complained;
}

int main(int argc, char** argv) {
  umask(022);
  FILE* output = argc == 3 ? fopen(argv[2], "w") : NULL;
  if (output == NULL) {
    fputs("planetrace-preload: cannot write its output, so the job runs without the agent\n",
          stderr);
    return 0;
  }
  FILE* images_own = fopen("/etc/ld.so.preload", "r");
  if (images_own != NULL) {
    for (int c; (c = getc(images_own)) != EOF;) putc(c, output);
    fclose(images_own);
  }
  if (CanLoad(argv[1])) {
    fprintf(output, "\n%s\n", argv[1]);
  } else {
    fputs("planetrace-preload: the job runs without the agent, which needs glibc 2.28\n", stderr);
  }
  fclose(output);
  return 0;
}
