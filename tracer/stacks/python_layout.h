// Which CPython a process runs, and where that version keeps what the readers need. All of it is
// learnt from exported data, so no code of the interpreter runs, and it need not have started.
#pragma once

#include <pthread.h>

#include <cstdint>
#include <cstring>

#include "tracer/stacks/process_memory.h"

namespace planetrace::stacks {

// Finds what the process's interpreter exports.
class SymbolSource {
 public:
  // In that process. 0 if there is no such symbol.
  virtual uintptr_t AddressOf(const char* name) const = 0;

 protected:
  ~SymbolSource() = default;
};

// A field of a structure that has been copied out of the process.
template <typename Value = uintptr_t>
Value FieldIn(const char* copy, int offset) {
  Value value;
  memcpy(&value, copy + offset, sizeof value);
  return value;
}

// These are the same in every supported version.
inline constexpr int kObjectTypeAt = 8;   // PyObject::ob_type
inline constexpr int kObjectSizeAt = 16;  // PyVarObject::ob_size, and a string's length
inline constexpr int kBytesDataAt = 32;   // PyBytesObject::ob_sval

// struct _gil_runtime_state (internal/pycore_gil.h).
struct GilState {
  uint64_t interval_us;
  uintptr_t last_holder;
  int locked;
  uint64_t switches;
  pthread_cond_t released;
  pthread_mutex_t mutex;
  pthread_cond_t switched;
  pthread_mutex_t switch_mutex;
};

// Offsets into the structures that change between versions. The comments give CPython's names. A
// field that a version lacks is 0.
struct PythonLayout {
  // Every offset below into one of these structures leaves room for a word within this many bytes.
  static constexpr int kMostStateBytes = 512;
  static constexpr int kMostFrameBytes = 128;
  static constexpr int kMostCodeBytes = 256;

  int minor;

  // _PyRuntimeState (internal/pycore_runtime.h).
  struct Runtime {
    int is_initialized;  // initialized. Only for versions whose layout has to be confirmed.
    int interpreters;    // interpreters.head, which interpreters.main follows
    int gil;             // ceval.gil, until 3.11
  } runtime;

  // PyInterpreterState (internal/pycore_interp.h).
  struct Interpreter {
    int next;
    int threads;  // threads.head. 3.10: tstate_head.
    int runtime;  // Only for versions whose layout has to be confirmed.
    int modules;  // imports.modules. Until 3.11: modules.
    int gil;      // ceval.gil, a pointer, from 3.12
  } interpreter;

  // PyThreadState (cpython/pystate.h).
  struct Thread {
    int c_frame;  // cframe, where that holds the top frame
    // current_frame, in the C frame if there is one and else in the thread's state. 3.10: frame.
    int top_frame;
    int pthread;     // thread_id
    int native_id;   // native_thread_id
    int serial;      // id
    int data_stack;  // datastack_chunk, which datastack_top and datastack_limit follow
  } thread;

  // _PyInterpreterFrame (internal/pycore_frame.h; from 3.14, pycore_interpframe_structs.h), or
  // 3.10's PyFrameObject (cpython/frameobject.h).
  struct Frame {
    int caller;       // previous. 3.10: f_back.
    int code;         // f_code, or from 3.13 f_executable
    int instruction;  // prev_instr, or from 3.13 instr_ptr. 3.10: f_lasti, an index.
    int stack_top;    // stacktop, from 3.11 to 3.13
    int is_entry;     // Only in 3.11.
    int owner;        // 3.10: f_state.
    int locals;       // localsplus. 3.10: f_localsplus.
  } frame;

  // PyCodeObject (cpython/code.h).
  struct Code {
    int file;          // co_filename
    int name;          // co_qualname. 3.10: co_name.
    int line_table;    // co_linetable
    int first_line;    // co_firstlineno
    int stack_size;    // co_stacksize, from 3.11
    int local_count;   // co_nlocalsplus, from 3.11
    int version;       // co_version, from 3.12
    int instructions;  // co_code_adaptive, from 3.11
  } code;

  struct Objects {
    // The characters of a compact string follow one of these two (cpython/unicodeobject.h).
    int ascii_text;   // sizeof(PyASCIIObject)
    int wide_text;    // sizeof(PyCompactUnicodeObject)
    int shared_keys;  // PyHeapTypeObject::ht_cached_keys (cpython/object.h)
  } objects;
};

enum class PythonSupport { kAbsent, kUnsupported, kSupported };
inline constexpr char kSupportedPythons[] = "CPython 3.10 to 3.15, built with the GIL";

struct PythonRuntime {
  PythonLayout layout;
  char version[24];   // Like "3.12.1".
  const char* build;  // What is unusual about it, like " (free-threaded)", or "".
  // Addresses in the process.
  uintptr_t state;  // _PyRuntime
  struct Types {
    uintptr_t code;
    uintptr_t string;
    uintptr_t bytes;
    uintptr_t dict;
  } types;
};

// 0 before the interpreter has started, and after it has ended.
inline uintptr_t MainInterpreterOf(ProcessMemory memory, const PythonRuntime& runtime) {
  return memory.Get(runtime.state + runtime.layout.runtime.interpreters + sizeof(uintptr_t));
}

// Fills in `runtime`; with kUnsupported, only its `version` and `build`.
PythonSupport DescribePython(ProcessMemory memory, const SymbolSource& symbols,
                             PythonRuntime& runtime);

// Before 3.13 an interpreter does not publish its layout, so ours is checked against pointers whose
// values are known. They are set only between the interpreter's start and its finalization.
enum class LayoutCheck { kNotNow, kRight, kWrong };
LayoutCheck CheckPythonLayout(ProcessMemory memory, const PythonRuntime& runtime);

}  // namespace planetrace::stacks
