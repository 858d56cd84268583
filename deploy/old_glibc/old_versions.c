/* Functions that got a new version in the library that always had them. Each is defined here as a
 * call to its first version, which every later glibc keeps. */

#ifdef __aarch64__
#define FIRST_VERSION "GLIBC_2.17"
#else
#define FIRST_VERSION "GLIBC_2.2.5"
#endif

/* NOLINTBEGIN(readability-*, bugprone-*, cert-*): the names are libc's and the linker's. */

/* Declares first_NAME. */
#define DECLARE_FIRST(result, name, ...) \
  result first_##name(__VA_ARGS__);      \
  __asm__(".symver first_" #name "," #name "@" FIRST_VERSION)

/* The versions of 2.29 only leave out the error handling of SVID, which is off by default. */
DECLARE_FIRST(double, exp, double);
DECLARE_FIRST(double, exp2, double);
DECLARE_FIRST(double, log, double);
DECLARE_FIRST(double, log2, double);
DECLARE_FIRST(double, pow, double, double);
double exp(double x) { return first_exp(x); }
double exp2(double x) { return first_exp2(x); }
double log(double x) { return first_log(x); }
double log2(double x) { return first_log2(x); }
double pow(double x, double y) { return first_pow(x, y); }

/* From 2.34, libc finds a program's constructors itself, and the start-up code passes it no
 * function to run them. An earlier libc needs one, and a later one uses it instead if it is given.
 */
typedef void Constructor(int argc, char** argv, char** environment);
extern Constructor* __init_array_start[];
extern Constructor* __init_array_end[];

static void RunConstructors(int argc, char** argv, char** environment) {
  for (Constructor** next = __init_array_start; next != __init_array_end; ++next) {
    (*next)(argc, argv, environment);
  }
}

DECLARE_FIRST(int, __libc_start_main, void*, int, char**, Constructor*, void*, void*, void*);
int __libc_start_main(void* main, int argc, char** argv, Constructor* none, void* fini,
                      void* loader_fini, void* stack_end) {
  (void)none;
  return first___libc_start_main(main, argc, argv, RunConstructors, fini, loader_fini, stack_end);
}

/* NOLINTEND(readability-*, bugprone-*, cert-*) */
