// A job with no Python, whose stacks are known. test_native_stacks.py compiles it in several ways.
// Each line of its input starts a thread, and `refuse-perf COMMAND...` runs another program.
#include <dlfcn.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <ctime>

#define FRAME __attribute__((noinline))

namespace job {

volatile bool goes_on = true;
volatile int calls;  // Counting after each call keeps it from becoming a jump.
char argument[4096];

FRAME void Litter(int depth) {
  if (depth > 0) Litter(depth - 1);
  calls = calls + 1;
}

FRAME void Spin() {
  while (goes_on) calls = calls + 1;
}

FRAME void Wait() {
  // It is left unset, and so holds the return addresses of Litter.
  char unused[600];
  int ends[2];
  if (pipe(ends) == 0) calls = calls + static_cast<int>(read(ends[0], unused, 1));
}

FRAME void AskTheTime() {
  for (timespec now{}; goes_on;) clock_gettime(CLOCK_MONOTONIC, &now);
}

FRAME void ReadZeros() {
  static char bytes[16 << 10];
  const int fd = open("/dev/zero", O_RDONLY);
  while (goes_on) calls = calls + static_cast<int>(read(fd, bytes, sizeof bytes) > 0);
}

FRAME void RunGeneratedCode() {
#ifdef __aarch64__
  const uint32_t endless_loop = 0x14000000;
#else
  const uint32_t endless_loop = 0xfeeb;
#endif
  void* code = mmap(nullptr, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  memcpy(code, &endless_loop, sizeof endless_loop);
  mprotect(code, 4096, PROT_READ | PROT_EXEC);
  reinterpret_cast<void (*)()>(code)();
  calls = calls + 1;
}

FRAME void RunPlugin() {
  void* library = dlopen(argument, RTLD_NOW);
  reinterpret_cast<void (*)(volatile bool*)>(dlsym(library, "run"))(&goes_on);
  dlclose(library);
}

template <typename Leaf>
struct Stage {
  // Its frame's size is not fixed, so it has a frame pointer however it is compiled.
  FRAME static void Inner(Leaf leaf, int bytes) {
    auto* scratch = static_cast<volatile char*>(__builtin_alloca(bytes));
    scratch[0] = 0;
    Litter(40);
    leaf();
    calls = calls + scratch[0];
  }
};

FRAME void Outer(void (*leaf)()) {
  Litter(80);
  Stage<void (*)()>::Inner(leaf, 300 + (calls & 1));
  calls = calls + 1;
}

FRAME void* Begin(void* leaf) {
  Outer(reinterpret_cast<void (*)()>(leaf));
  calls = calls + 1;
  return nullptr;
}

void RefusePerf() {
  sock_filter filter[] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
                          BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_perf_event_open, 0, 1),
                          BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
                          BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)};
  const sock_fprog program{sizeof filter / sizeof filter[0], filter};
  prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
  if (prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) != 0) exit(1);
}

}  // namespace job

int main(int count, char** arguments) {
  if (count > 2) {
    job::RefusePerf();
    return execv(arguments[2], arguments + 2);
  }
  reinterpret_cast<void (*)()>(dlsym(RTLD_DEFAULT, "planetrace_start"))();
  const struct {
    const char* name;
    void (*run)();
  } leaves[] = {{"spin", job::Spin},        {"wait", job::Wait},
                {"time", job::AskTheTime},  {"zeros", job::ReadZeros},
                {"plugin", job::RunPlugin}, {"generated", job::RunGeneratedCode}};
  pthread_t thread{};
  for (char line[sizeof job::argument]; fgets(line, sizeof line, stdin) != nullptr;) {
    char command[32] = "";
    sscanf(line, "%31s %4095s", command, job::argument);
    if (strcmp(command, "join") == 0) {
      job::goes_on = false;
      pthread_join(thread, nullptr);
      job::goes_on = true;
    }
    for (const auto& leaf : leaves) {
      if (strcmp(command, leaf.name) != 0) continue;
      pthread_create(&thread, nullptr, job::Begin, reinterpret_cast<void*>(leaf.run));
      pthread_setname_np(thread, leaf.name);
    }
    puts("ok");
    fflush(stdout);
  }
  _exit(0);
}
