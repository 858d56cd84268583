/* What the programs and their libraries use of glibc 2.30 to 2.36, in terms of 2.28. */

#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/random.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* NOLINTBEGIN(readability-*, bugprone-reserved-identifier, cert-*, performance-no-int-to-ptr): the
 * names are libc's, and ELF gives addresses as integers. */

/* A hint that lets the C++ library skip atomic operations. It is always right to say no. */
char __libc_single_threaded = 0;

pid_t gettid(void) { return (pid_t)syscall(SYS_gettid); }

/* It cannot report a failure, so like glibc's it ends the program rather than be predictable. */
void arc4random_buf(void* buffer, size_t size) {
  for (size_t done = 0; done < size;) {
    const ssize_t got = getrandom((char*)buffer + done, size - done, 0);
    if (got < 0 && errno != EINTR) abort();
    if (got > 0) done += (size_t)got;
  }
}

uint32_t arc4random(void) {
  uint32_t number = 0;
  arc4random_buf(&number, sizeof number);
  return number;
}

static int (*libcs_clockwait)(pthread_cond_t*, pthread_mutex_t*, clockid_t, const struct timespec*);

__attribute__((constructor)) static void FindLibcsClockwait(void) {
  libcs_clockwait = dlsym(RTLD_NEXT, "pthread_cond_clockwait");
}

/* Before 2.30 a std::condition_variable can only wait by the wall clock, and oversleeps if that is
 * set back. So libc's own function is used where there is one. */
int pthread_cond_clockwait(pthread_cond_t* condition, pthread_mutex_t* mutex, clockid_t clock,
                           const struct timespec* deadline) {
  if (libcs_clockwait != NULL) return libcs_clockwait(condition, mutex, clock, deadline);
  const long second_ns = 1000000000;
  struct timespec now;
  struct timespec wall;
  clock_gettime(clock, &now);
  clock_gettime(CLOCK_REALTIME, &wall);
  /* One second is borrowed, so that this is not negative. */
  const long ns = wall.tv_nsec + deadline->tv_nsec - now.tv_nsec + second_ns;
  wall.tv_sec += deadline->tv_sec - now.tv_sec - 1 + ns / second_ns;
  wall.tv_nsec = ns % second_ns;
  return pthread_cond_timedwait(condition, mutex, &wall);
}

#if __GLIBC_PREREQ(2, 35)
struct ObjectSearch {
  uintptr_t address;
  void* eh_frame;
};

static int TakeObjectIfItHasAddress(struct dl_phdr_info* object, size_t size, void* pointer) {
  (void)size;
  struct ObjectSearch* search = pointer;
  int has_address = 0;
  search->eh_frame = NULL;
  for (int i = 0; i < object->dlpi_phnum; ++i) {
    const ElfW(Phdr)* segment = &object->dlpi_phdr[i];
    const uintptr_t start = object->dlpi_addr + segment->p_vaddr;
    if (segment->p_type == PT_LOAD && search->address - start < segment->p_memsz) has_address = 1;
    if (segment->p_type == PT_GNU_EH_FRAME) search->eh_frame = (void*)start;
  }
  return has_address;
}

/* libgcc calls it for each frame that an exception leaves, and reads only this one field. */
int _dl_find_object(void* address, struct dl_find_object* result) {
  struct ObjectSearch search = {.address = (uintptr_t)address};
  if (!dl_iterate_phdr(TakeObjectIfItHasAddress, &search)) return -1;
  *result = (struct dl_find_object){.dlfo_eh_frame = search.eh_frame};
  return 0;
}
#endif

/* NOLINTEND(readability-*, bugprone-reserved-identifier, cert-*, performance-no-int-to-ptr) */
