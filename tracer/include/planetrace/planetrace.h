/* The tracing API of libplanetrace.so. C++ has shorter forms in scope.h.
 *
 * Every function may be called from any thread and from a signal handler. None blocks, allocates
 * from the heap or changes errno, except that a forked child's first call starts the agent: make
 * that one outside a handler. Text is copied; it need not end in a NUL or be UTF-8. */
#ifndef PLANETRACE_PLANETRACE_H_
#define PLANETRACE_PLANETRACE_H_

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#if defined(__has_attribute) && __has_attribute(noplt)
#define PLANETRACE_API __attribute__((visibility("default"), noplt))
#else
#define PLANETRACE_API __attribute__((visibility("default")))
#endif

/* A capture records the levels up to its --level, which is NORMAL unless it says otherwise. */
enum { PLANETRACE_LEVEL_COARSE = 1, PLANETRACE_LEVEL_NORMAL = 2, PLANETRACE_LEVEL_DETAIL = 3 };

enum {
  PLANETRACE_ARG_INT = 1,
  PLANETRACE_ARG_UINT = 2,
  PLANETRACE_ARG_DOUBLE = 3,
  PLANETRACE_ARG_TEXT = 4,
  /* These three ignore their key. */
  PLANETRACE_ARG_STEP = 5,     /* The scope is the training step of that number. */
  PLANETRACE_ARG_FLOW_OUT = 6, /* The scope hands work on under that id... */
  PLANETRACE_ARG_FLOW_IN = 7   /* ...and this one takes it up. */
};

typedef struct planetrace_arg {
  const char* key; /* Ends in a NUL. */
  uint32_t type;
  uint32_t text_size;
  union {
    int64_t as_int;
    uint64_t as_uint;
    double as_double;
    const char* as_text;
  } value;
} planetrace_arg;

/* A name that never changes, sent once a capture. Define one per call site, as a static:
 *   static planetrace_site site = {"load", PLANETRACE_LEVEL_NORMAL, 0}; */
typedef struct planetrace_site {
  const char* name;
  int level;
  uint64_t cache; /* The agent's. */
} planetrace_site;

/* An open scope or range. 0 stands for one that was not recorded, and is safe to end. */
typedef uint64_t planetrace_handle;

/* Read it through planetrace_enabled. */
extern __attribute__((visibility("default"))) int planetrace_active_level;

/* Whether anything listens at that level. Test it to skip the call and the work for its name. */
static inline int planetrace_enabled(int level) {
  return (int)__builtin_expect(__atomic_load_n(&planetrace_active_level, __ATOMIC_RELAXED) >= level,
                               0);
}

/* Scopes nest, and end on the thread that began them. A name may end in "#key=value,...#". */
PLANETRACE_API planetrace_handle planetrace_begin(planetrace_site* site);
PLANETRACE_API planetrace_handle planetrace_begin_with(planetrace_site* site,
                                                       const planetrace_arg* args,
                                                       size_t arg_count);
PLANETRACE_API planetrace_handle planetrace_begin_named(int level, const char* name,
                                                        size_t name_size,
                                                        const planetrace_arg* args,
                                                        size_t arg_count);
/* An operator of an interpreted graph, named "op@node/subgraph". */
PLANETRACE_API planetrace_handle planetrace_begin_operator(int level, const char* op,
                                                           size_t op_size, int64_t node,
                                                           int64_t subgraph);
PLANETRACE_API void planetrace_end(planetrace_handle scope);
/* Adds arguments that were not known at the beginning. */
PLANETRACE_API void planetrace_end_with(planetrace_handle scope, const planetrace_arg* args,
                                        size_t arg_count);

/* Ranges need not nest, and any thread may end one. */
PLANETRACE_API planetrace_handle planetrace_range_start(int level, const char* name,
                                                        size_t name_size,
                                                        const planetrace_arg* args,
                                                        size_t arg_count);
PLANETRACE_API void planetrace_range_end(planetrace_handle range);
/* Turns the calling thread's innermost scope into a range, for when a scope around it must end
 * first. End the handle that it returns with planetrace_range_end. */
PLANETRACE_API planetrace_handle planetrace_scope_to_range(planetrace_handle scope);

PLANETRACE_API void planetrace_instant(int level, const char* name, size_t name_size,
                                       const planetrace_arg* args, size_t arg_count);
PLANETRACE_API void planetrace_counter(int level, const char* name, size_t name_size, double value);

/* An id for PLANETRACE_ARG_FLOW_OUT and _IN that no other call in this process returns. */
PLANETRACE_API uint64_t planetrace_new_flow(void);

/* Names the calling thread in this capture and in later ones. */
PLANETRACE_API void planetrace_name_thread(const char* name, size_t name_size);

/* Starts the agent's threads, once. Including this header calls it, so only a program that loads
 * the library at run time must. It is the one function that a signal handler may not call. */
PLANETRACE_API void planetrace_start(void);

#ifndef PLANETRACE_NO_AUTOMATIC_START
__attribute__((constructor)) static void planetrace_start_on_load(void) { planetrace_start(); }
#endif

#ifdef __cplusplus
}
#endif

#endif /* PLANETRACE_PLANETRACE_H_ */
